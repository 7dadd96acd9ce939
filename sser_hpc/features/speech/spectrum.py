"""Spectral statistics that separate speech from the tones, hum and melodies that the network can take for it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sser_hpc.features.audio import SAMPLE_RATE

_WINDOW = np.hanning(1024).astype(np.float32)  # 64 ms, which resolves the harmonics of a low voice
_BAND_EDGES = np.round(np.geomspace(150, 6000, 11) * len(_WINDOW) / SAMPLE_RATE).astype(int)  # bin indices
_ACTIVE_POWER_RATIO = 10**-2.5  # frames over 25 dB below the loudest are ignored
_LOUD_POWER_RATIO = 0.1
_MIN_REPETITION_LAG = 6  # frames: 0.2 s
_FLOOR_POWER_RATIO = 1e-3  # detail over 30 dB down within a frame is ignored


class SpectralStatistics(NamedTuple):
    """How the spectrum of a waveform's loud frames varies."""

    envelope_deviation_db: float  # of each band's fraction of the power, over time; near 0 for any steady sound
    peak_count: float  # the 90th percentile among frames; low for a tone, a sweep or a siren
    similarity: float  # the upper quartile of the cosine between consecutive spectra; near 1 for held notes
    repetition: float  # the median cosine between a spectrum and its best match elsewhere; near 1 for beeps


def _compute_repetition(fractions: np.ndarray, frame_powers: np.ndarray) -> float:
    indices = np.flatnonzero(frame_powers >= _LOUD_POWER_RATIO * frame_powers.max())
    unit_spectra = np.sqrt(fractions[indices])
    is_distant = np.abs(indices[:, None] - indices) >= _MIN_REPETITION_LAG
    return float(np.median((unit_spectra @ unit_spectra.T * is_distant).max(axis=1)))


def compute_spectral_statistics(wave: np.ndarray) -> SpectralStatistics:
    """Return the statistics of the 16 kHz `wave`."""
    padded = np.pad(wave, (0, max(2 * len(_WINDOW) - len(wave), 0)))
    frames = sliding_window_view(padded, len(_WINDOW))[:: len(_WINDOW) // 2] * _WINDOW
    powers = np.abs(np.fft.rfft(frames)[:, _BAND_EDGES[0] : _BAND_EDGES[-1]]) ** 2
    frame_powers = powers.sum(axis=1) + 1e-12
    is_active = frame_powers >= _ACTIVE_POWER_RATIO * frame_powers.max()
    fractions = powers / frame_powers[:, None]

    similarities = np.sqrt(fractions[1:] * fractions[:-1]).sum(axis=1)[is_active[1:] & is_active[:-1]]
    active = fractions[is_active]
    bands_db = 10 * np.log10(np.add.reduceat(active, _BAND_EDGES[:-1] - _BAND_EDGES[0], axis=1) + _FLOOR_POWER_RATIO)
    floors = _FLOOR_POWER_RATIO * active.max(axis=1, keepdims=True)
    is_peak = active[:, 1:-1] > np.maximum(np.maximum(active[:, :-2], active[:, 2:]), floors)
    return SpectralStatistics(
        envelope_deviation_db=float(np.sqrt(bands_db.var(axis=0).mean())),
        peak_count=float(np.percentile(is_peak.sum(axis=1), 90)),
        similarity=float(np.percentile(similarities, 75)) if len(similarities) else 1.0,
        repetition=_compute_repetition(fractions, frame_powers),
    )
