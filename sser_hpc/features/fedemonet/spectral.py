"""The input of the CNN branch: log-mel, MFCC, chroma and spectral contrast, as librosa defines them."""

from functools import cache
from itertools import pairwise

import numpy as np

from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.fedemonet_layout import CHROMA, CONTRAST, MEL, MFCC
from sser_hpc.features.spectra import N_FFT, compute_log_mel

BIN_FREQUENCIES = np.fft.rfftfreq(N_FFT, 1 / SAMPLE_RATE).astype(np.float32)
_CONTRAST_QUANTILE = 0.02
_CONTRAST_FIRST_EDGE = 200.0
_MAGNITUDE_FLOOR = 1e-6  # reached only by digital silence and pure tones


def compute_spectral_rows(power: np.ndarray) -> np.ndarray:
    """Return (frame_count, 96) features of the spectrogram `power`. Each row depends only on its own frame."""
    rows = np.empty((len(power), CONTRAST.stop), np.float32)
    rows[:, MEL] = compute_log_mel(power, MEL.stop)
    rows[:, MFCC] = rows[:, MEL] @ _get_dct_matrix()
    chroma = power @ _get_chroma_filters()
    rows[:, CHROMA] = chroma / np.maximum(chroma.max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
    rows[:, CONTRAST] = _compute_contrast(power)
    return rows


@cache
def _get_dct_matrix() -> np.ndarray:
    """Return the first columns of the orthonormal DCT-II, as (64, 13)."""
    band_count = MEL.stop
    basis = np.cos(np.outer(np.arange(band_count) + 0.5, np.arange(MFCC.stop - MFCC.start)) * np.pi / band_count)
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)


@cache
def _get_chroma_filters() -> np.ndarray:
    """Return (bin_count, 12) filters from C upwards, at concert pitch: speech has no tuning to estimate."""
    semitones = 12 * np.log2(np.arange(1, len(BIN_FREQUENCIES) + 1) * SAMPLE_RATE / N_FFT / 27.5)  # above A0
    semitones = np.r_[semitones[0] - 18, semitones]  # the 0 Hz bin has no pitch: put it 1.5 octaves below the next
    width = np.maximum(np.diff(semitones), 1)[:, None]
    semitones = semitones[:-1, None]
    distance = (semitones - (np.arange(12) + 3) + 6) % 12 - 6
    gaussians = np.exp(-2 * (distance / width) ** 2)
    octave_weight = np.exp(-0.5 * ((semitones / 12 - 5) / 2) ** 2)
    return (gaussians / np.linalg.norm(gaussians, axis=1, keepdims=True) * octave_weight).astype(np.float32)


@cache
def _get_octave_bands() -> tuple[tuple[slice, int], ...]:
    """Return each band's bins, and the number of bins that are averaged for its peak and for its valley."""
    edges = np.r_[0, _CONTRAST_FIRST_EDGE * 2.0 ** np.arange(CONTRAST.stop - CONTRAST.start)]
    bands = []
    for low, high in pairwise(edges):
        bin_indices = np.flatnonzero((low <= BIN_FREQUENCIES) & (high >= BIN_FREQUENCIES))
        first_bin = max(bin_indices[0] - 1, 0)
        last_bin = bin_indices[-1]
        bin_count = max(round(_CONTRAST_QUANTILE * (last_bin + 1 - first_bin)), 1)
        bands.append((slice(first_bin, last_bin if high < SAMPLE_RATE / 2 else None), bin_count))
    return tuple(bands)


def _compute_contrast(power: np.ndarray) -> np.ndarray:
    """Return (frame_count, 7): 10 log10 of each octave's peak magnitude over its valley's."""
    magnitude = np.sqrt(power.T, order="C")
    bands = _get_octave_bands()
    peak, valley = np.empty((2, len(bands), len(power)), np.float32)
    for band, (bins, bin_count) in enumerate(bands):
        if bin_count == 1:
            valley[band] = magnitude[bins].min(axis=0)
            peak[band] = magnitude[bins].max(axis=0)
            continue
        sorted_magnitude = np.sqrt(np.sort(power[:, bins], axis=1)).T
        valley[band] = sum(sorted_magnitude[:bin_count]) / bin_count
        peak[band] = sum(sorted_magnitude[-bin_count:]) / bin_count
    return 10 * np.log10(np.maximum(peak, _MAGNITUDE_FLOOR) / np.maximum(valley, _MAGNITUDE_FLOOR)).T
