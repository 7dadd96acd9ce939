"""Pitch and voicing every 10 ms, from the window-corrected autocorrelation (Boersma, 1993).

pYIN is slow because of its Viterbi search. Three vectorised steps replace it here: candidates are scored over
neighbouring frames, a second pass prefers those near the surrounding pitch, and voicing has hysteresis.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.fedemonet.series import compute_moving_mean, find_true_runs
from sser_hpc.features.spectra import HOP_LENGTH, compute_short_time_power

MIN_PITCH_HERTZ = 60.0
MAX_PITCH_HERTZ = 600.0
_DECIMATION = 4  # harmonics below 2 kHz are enough
_WINDOW_LENGTH = 208  # 52 ms: three periods of the lowest pitch
_N_FFT = 288  # holds the window and the longest lag
_CANDIDATES_PER_OCTAVE = 48
_OCTAVE_COUNT = np.log2(MAX_PITCH_HERTZ / MIN_PITCH_HERTZ)
# In octaves above MIN_PITCH_HERTZ.
_CANDIDATE_OCTAVES = (np.arange(-1, _CANDIDATES_PER_OCTAVE * _OCTAVE_COUNT + 1) / _CANDIDATES_PER_OCTAVE).astype(
    np.float32
)
_OCTAVE_BONUS = 0.06  # per octave: a periodic wave also repeats at twice its period
_JUMP_COST = 0.3  # per octave, beyond _JUMP_TOLERANCE from the surrounding pitch
_JUMP_TOLERANCE = 0.3
_CONTEXT_FRAME_COUNT = 41
_HIGH_VOICING_THRESHOLD = 0.85
_LOW_VOICING_THRESHOLD = 0.4
_MAX_STEP_OCTAVES = 0.2  # between consecutive frames of a voiced segment
_MIN_VOICED_FRAME_COUNT = 4
_SILENCE_FRACTION = 1e-4  # of the loudest frame's energy


@dataclass(frozen=True)
class PitchTrack:
    """Pitch estimates, with one value for each frame of the spectrogram."""

    hertz: np.ndarray  # the best candidate, meaningless where not voiced
    voiced: np.ndarray
    periodicity: np.ndarray  # the autocorrelation at that candidate, from 0 to 1


def track_pitch(wave: np.ndarray) -> PitchTrack:
    """Estimate the pitch and voicing of each 10 ms frame of the 16 kHz `wave`."""
    correlation = _compute_autocorrelation(wave)
    frame_indices = np.arange(len(correlation))
    score = 0.5 * correlation + _OCTAVE_BONUS * _CANDIDATE_OCTAVES
    score[1:] += 0.25 * correlation[:-1]
    score[:-1] += 0.25 * correlation[1:]
    interior = correlation[:, 1:-1]
    is_peak = (interior > correlation[:, :-2]) & (interior >= correlation[:, 2:])
    score = score[:, 1:-1] + np.float32(10) * is_peak

    initial_indices = score.argmax(axis=1) + 1
    confidence = correlation[frame_indices, initial_indices].clip(0.01, 1) ** 4
    mean_confidence = compute_moving_mean(confidence, _CONTEXT_FRAME_COUNT).clip(min=1e-8)
    context_octaves = (
        compute_moving_mean(confidence * _CANDIDATE_OCTAVES[initial_indices], _CONTEXT_FRAME_COUNT) / mean_confidence
    )
    score -= _JUMP_COST * np.maximum(np.abs(_CANDIDATE_OCTAVES[1:-1] - context_octaves[:, None]), _JUMP_TOLERANCE)
    best_indices = score.argmax(axis=1) + 1

    left, center, right = (correlation[frame_indices, best_indices + offset] for offset in (-1, 0, 1))
    vertex = (right - left) / np.maximum(2 * (2 * center - left - right), 1e-6)
    octaves = _CANDIDATE_OCTAVES[best_indices] + vertex.clip(-0.5, 0.5) / _CANDIDATES_PER_OCTAVE
    periodicity = center.clip(0, 1) * is_peak[frame_indices, best_indices - 1]
    return PitchTrack(MIN_PITCH_HERTZ * 2**octaves, _detect_voicing(periodicity, octaves), periodicity)


def _detect_voicing(periodicity: np.ndarray, octaves: np.ndarray) -> np.ndarray:
    """Mark each segment with continuous pitch that stays above the low threshold and exceeds the high one."""
    is_candidate = periodicity > _LOW_VOICING_THRESHOLD
    is_continuous = is_candidate[1:] & is_candidate[:-1] & (np.abs(np.diff(octaves)) < _MAX_STEP_OCTAVES)
    voiced = np.zeros(len(is_candidate), bool)
    for start, end in zip(*find_true_runs(is_continuous), strict=True):
        segment = slice(start, end + 1)
        voiced[segment] = (
            end + 1 - start >= _MIN_VOICED_FRAME_COUNT and periodicity[segment].max() > _HIGH_VOICING_THRESHOLD
        )
    return voiced


def _compute_autocorrelation(wave: np.ndarray) -> np.ndarray:
    """Return (frame_count, candidate_count), near 1 where a frame repeats at a candidate's period."""
    window, lag_matrix = _get_lag_transform()
    power = compute_short_time_power(_decimate_wave(wave), window, HOP_LENGTH // _DECIMATION)
    lags = power[: 1 + len(wave) // HOP_LENGTH] @ lag_matrix
    energy = lags[:, :1]
    return lags[:, 1:] / (energy + _SILENCE_FRACTION * energy.max() + 1e-12)


def _decimate_wave(wave: np.ndarray) -> np.ndarray:
    """Low-pass filter and downsample `wave`, computing only the samples that are kept."""
    taps = _get_low_pass_filter()
    padded = np.zeros((len(wave) // _DECIMATION + len(taps)) * _DECIMATION, np.float32)
    padded[taps.size // 2 : taps.size // 2 + len(wave)] = wave
    products = taps @ padded.reshape(-1, _DECIMATION).T
    # Output t is the sum of products[k, t + k]. Rows that are one value longer put those terms in a column.
    skewed = np.lib.stride_tricks.sliding_window_view(products.ravel(), len(wave) // _DECIMATION + 1)
    return skewed[:: products.shape[1] + 1].sum(axis=0)


@cache
def _get_low_pass_filter() -> np.ndarray:
    """Return a windowed sinc that passes up to 1.2 kHz, with one column for each phase of the decimation."""
    tap_count = 10 * _DECIMATION
    taps = np.sinc(2 * 1200 / SAMPLE_RATE * (np.arange(tap_count) - tap_count // 2)) * np.hanning(tap_count + 1)[:-1]
    return (taps / taps.sum()).reshape(-1, _DECIMATION).astype(np.float32)


@cache
def _get_lag_transform() -> tuple[np.ndarray, np.ndarray]:
    """Return the window, and a matrix from a power spectrum to lag 0 and the candidates' fractional lags."""
    window = np.pad(np.hanning(_WINDOW_LENGTH + 2)[1:-1], (_N_FFT - _WINDOW_LENGTH) // 2)
    frequencies = np.fft.rfftfreq(_N_FFT, _DECIMATION / SAMPLE_RATE)[:, None]
    cosines = np.cos(2 * np.pi * frequencies * np.r_[0, 1 / (MIN_PITCH_HERTZ * 2.0**_CANDIDATE_OCTAVES)])
    cosines[[0, -1]] /= 2
    window_autocorrelation = np.abs(np.fft.rfft(window)) ** 2 @ cosines
    high_pass_mask = frequencies > 40
    return window.astype(np.float32), (cosines * high_pass_mask / window_autocorrelation).astype(np.float32)
