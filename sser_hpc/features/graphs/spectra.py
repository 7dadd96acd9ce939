"""Log-mel spectrograms as a graph."""

from typing import Any

import numpy as np

from sser_hpc.features.spectra import HOP_LENGTH, N_FFT, POWER_FLOOR, WINDOW_LENGTH, get_mel_filters
from sser_hpc.graphs.array import GraphArray
from sser_hpc.spec.features import FeaturesConfig


def build_log10_mel(wave: Any, fft_size: int, band_count: int, padding_mode: Any, power_floor: float) -> Any:
    """Return the (1 + sample_count // HOP_LENGTH, `band_count`) decimal logarithm of the mel power of `wave`.

    The transform is a convolution, which every runtime has and which takes any `fft_size`.
    """
    phases = -2j * np.pi * np.outer(np.arange(fft_size // 2 + 1), np.arange(WINDOW_LENGTH)) / fft_size
    basis = np.exp(phases) * np.hanning(WINDOW_LENGTH + 1)[:-1]
    kernels = np.concatenate([basis.real, basis.imag]).astype(np.float32)[:, None]
    padded = np.pad(wave, (WINDOW_LENGTH // 2, WINDOW_LENGTH // 2), padding_mode)
    parts = wave.graph.add_node("Conv", padded.reshape(1, 1, -1), kernels, strides=[HOP_LENGTH])[0]
    filters = np.tile(get_mel_filters(band_count, fft_size), (2, 1))  # sums the real and imaginary parts
    mel = wave.graph.add_node("Gemm", parts * parts, filters, transA=1)
    return np.log(np.maximum(mel, power_floor)) / np.log(10)


def build_logmel_arrays(wave: GraphArray, features: FeaturesConfig) -> dict[str, GraphArray]:
    """Return the arrays of the `logmel` set of `features` for the trimmed `wave`."""
    return {"frames": 10 * build_log10_mel(wave, N_FFT, features.mel_bands, "constant", POWER_FLOOR)}
