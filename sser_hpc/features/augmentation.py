"""Emotion-aware augmentation of training clips: pitch shift, time stretch and Gaussian noise.

The paper names the three steps but gives no ranges. These ranges follow each emotion's typical effect on prosody, so
that a copy keeps its label: an angry clip may become higher and faster, but barely lower or slower.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from sser_hpc.errors import UserError
from sser_hpc.features.audio import MIN_SECONDS, SAMPLE_RATE

_N_FFT = 512
_HOP_LENGTH = 128
# The resampling filter's size grows with the ratio's terms. This limit changes a shift by under 0.15 semitones.
_MAX_DENOMINATOR = 64


@dataclass(frozen=True)
class AugmentationRanges:
    """The bounds of the three uniformly distributed augmentation parameters."""

    semitones: tuple[float, float] = (-0.5, 0.5)
    speed: tuple[float, float] = (0.95, 1.05)  # above 1 is faster
    snr_db: tuple[float, float] = (25.0, 40.0)


DEFAULT_RANGES = AugmentationRanges()
RANGES_BY_EMOTION = {
    "anger": AugmentationRanges((-0.5, 2.0), (0.98, 1.15)),
    "boredom": AugmentationRanges((-1.5, 0.5), (0.88, 1.02)),
    "calm": AugmentationRanges((-1.5, 0.5), (0.9, 1.02)),
    "disgust": AugmentationRanges((-1.0, 1.0), (0.9, 1.05)),
    "fear": AugmentationRanges((0.0, 2.0), (1.0, 1.15)),
    "happiness": AugmentationRanges((0.0, 2.0), (0.98, 1.1)),
    "neutral": DEFAULT_RANGES,
    "sadness": AugmentationRanges((-2.0, 0.0), (0.85, 1.0)),
    "surprise": AugmentationRanges((0.0, 2.5), (0.95, 1.1)),
}


def augment_waveform(wave: np.ndarray, label: str, rng: np.random.Generator) -> np.ndarray:
    """Return an augmented float32 copy of the 16 kHz `wave`, with peak 1.

    The parameters are sampled with `rng` from the ranges of the emotion `label`, or else from `DEFAULT_RANGES`.
    """
    ranges = RANGES_BY_EMOTION.get(label.lower(), DEFAULT_RANGES)
    shifted = shift_and_stretch(wave, semitones=rng.uniform(*ranges.semitones), speed=rng.uniform(*ranges.speed))
    noise_level = math.sqrt(np.square(shifted).mean()) * 10 ** (-rng.uniform(*ranges.snr_db) / 20)
    noisy = shifted + noise_level * rng.standard_normal(len(shifted), np.float32)
    return noisy / max(float(np.abs(noisy).max()), 1e-12)


def shift_and_stretch(wave: np.ndarray, *, semitones: float, speed: float) -> np.ndarray:
    """Raise the pitch of `wave` by `semitones` and divide its duration by `speed`, to no less than `MIN_SECONDS`."""
    import torch

    try:
        from torchaudio import functional
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"augmentation needs torchaudio, which failed to import ({error}). PyPI's torchaudio needs PyPI's default "
            "torch, not a CPU-only build: install both from the same index, or turn augmentation off"
        ) from error

    length = max(round(len(wave) / speed), math.ceil(MIN_SECONDS * SAMPLE_RATE))
    ratio = Fraction(2 ** (semitones / 12)).limit_denominator(_MAX_DENOMINATOR)
    # Resampling raises the pitch and shortens the clip by `ratio`, so one vocoder pass compensates for both changes.
    stretched_length = math.ceil(length * ratio)
    window = torch.hann_window(_N_FFT)
    spectrum = torch.stft(
        torch.tensor(wave, dtype=torch.float32), _N_FFT, _HOP_LENGTH, window=window, return_complex=True
    )
    # The vocoder accumulates phase over the entire clip. float32 is too imprecise for a long clip.
    phase_advance = torch.linspace(0, math.pi * _HOP_LENGTH, len(spectrum), dtype=torch.float64)[:, None]
    spectrum = functional.phase_vocoder(spectrum.to(torch.complex128), len(wave) / stretched_length, phase_advance)
    stretched = torch.istft(spectrum.to(torch.complex64), _N_FFT, _HOP_LENGTH, window=window, length=stretched_length)
    return functional.resample(stretched, ratio.numerator, ratio.denominator)[:length].numpy()
