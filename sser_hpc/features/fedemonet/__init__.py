"""FedEmoNet's three inputs. Each depends only on its clip: nothing is fitted to a corpus."""

import numpy as np

from sser_hpc.features.fedemonet.handcrafted import compute_handcrafted_features
from sser_hpc.features.fedemonet.phase_space import compute_phase_densities
from sser_hpc.features.fedemonet.pitch import track_pitch
from sser_hpc.features.fedemonet.spectral import compute_spectral_rows
from sser_hpc.features.fedemonet_layout import HANDCRAFTED_NAMES
from sser_hpc.features.spectra import compute_power_spectrogram

__all__ = ["HANDCRAFTED_NAMES", "extract_fedemonet_features"]


def extract_fedemonet_features(wave: np.ndarray, *, delay: int) -> dict[str, np.ndarray]:
    """Return the unscaled float32 features of the 16 kHz `wave` with peak 1. `delay` is the embedding's τ in samples.

    "spectral" is (frames, 96), "handcrafted" is (1, 150) in the order of `HANDCRAFTED_NAMES`, and "phase" is (1, 3, 16,
    16, 16).
    """
    power = compute_power_spectrogram(wave)
    spectral_rows = compute_spectral_rows(power)
    handcrafted = compute_handcrafted_features(wave, power, spectral_rows, track_pitch(wave))
    return {
        "spectral": spectral_rows,
        "handcrafted": np.array([[handcrafted[name] for name in HANDCRAFTED_NAMES]], np.float32),
        "phase": compute_phase_densities(wave, delay)[None],
    }
