"""The 150 named features of an entire clip: the input of the dense branch, and the candidates of PSO.

Pitch is in semitones above 55 Hz, levels in decibels and times in seconds. `voiced` and `unvoiced` in a name say which
frames it covers. Where a clip has no such frames, spectral features cover all frames and pitch features are neutral.
Jitter and shimmer are measured from frame to frame, not from cycle to cycle.
"""

import math
from collections.abc import Iterable
from functools import cache
from itertools import pairwise

import numpy as np

from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.fedemonet.pitch import PitchTrack
from sser_hpc.features.fedemonet.series import compute_moving_mean, find_true_runs
from sser_hpc.features.fedemonet.spectral import BIN_FREQUENCIES
from sser_hpc.features.fedemonet_layout import CONTRAST, MEL, MFCC
from sser_hpc.features.spectra import HOP_LENGTH, N_FFT, POWER_FLOOR

NamedFeatures = dict[str, float]

_FRAME_RATE = SAMPLE_RATE / HOP_LENGTH
_NEUTRAL_SEMITONES = 19.0  # 165 Hz, between men's and women's voices
_PAUSE_DB = 25  # below the loud frames
_BAND_EDGES = (0, 150, 300, 500, 1000, 2000, 3000, 5000, 8000)
_RHYTHM_EDGES = (0, 2, 4, 8, 16, 32)


def compute_handcrafted_features(
    wave: np.ndarray, power: np.ndarray, rows: np.ndarray, pitch: PitchTrack
) -> NamedFeatures:
    """Return the features, by name, of `wave`, its spectrogram `power`, its spectral `rows` and its `pitch` track."""
    energy = power.sum(axis=1) + POWER_FLOOR
    level = _to_decibels(energy)
    voiced = _select_all_if_empty(pitch.voiced)
    return {
        **_compute_pitch_features(pitch, level),
        **_compute_energy_features(level, voiced),
        **_compute_timing_features(wave, level, pitch.voiced),
        **_compute_voice_quality_features(power[voiced], level[voiced], pitch.hertz[voiced], pitch.periodicity[voiced]),
        **_compute_spectral_features(power / energy[:, None], rows, voiced, _select_all_if_empty(~pitch.voiced)),
        **_compute_cepstral_features(rows[:, MFCC], voiced),
    }


def _compute_pitch_features(pitch: PitchTrack, level: np.ndarray) -> NamedFeatures:
    track = 12 * np.log2(pitch.hertz / 55)
    frame_indices = np.flatnonzero(pitch.voiced)
    if not len(frame_indices):
        track = np.full_like(track, _NEUTRAL_SEMITONES)
        frame_indices = np.arange(len(track))
    semitones = track[frame_indices]
    mean = semitones.mean()
    is_adjacent = np.diff(frame_indices) == 1
    deltas = np.diff(semitones)[is_adjacent]
    is_adjacent_triple = is_adjacent[1:] & is_adjacent[:-1]
    return {
        **_summarize_distribution("f0", semitones),
        **_summarize_contour("f0", semitones - mean),
        "f0_rise_rate": _compute_mean(deltas[deltas > 0]) * _FRAME_RATE,
        "f0_fall_rate": -_compute_mean(deltas[deltas < 0]) * _FRAME_RATE,
        "f0_rising_share": _compute_mean(deltas > 0.1),
        "f0_steady_share": _compute_mean(np.abs(deltas) <= 0.1),
        "f0_level_correlation": _compute_correlation(semitones, level[frame_indices]),
        "f0_time_correlation": _compute_correlation(semitones, frame_indices),
        "f0_peak_position": semitones.argmax() / len(frame_indices),
        "frame_jitter": _compute_mean(np.abs(np.diff(semitones, 2)[is_adjacent_triple]).clip(max=1)),
        "frame_shimmer": _compute_mean(np.abs(np.diff(level[frame_indices], 2)[is_adjacent_triple])),
    }


def _compute_energy_features(level: np.ndarray, voiced: np.ndarray) -> NamedFeatures:
    deltas = np.diff(level)
    # Integer multiples of 4 s put every band edge on a bin, even for the shortest clip.
    fft_size = math.ceil(len(level) / 400) * 400
    rhythm = np.abs(np.fft.rfft(level - level.mean(), fft_size)) ** 2 + POWER_FLOOR
    bands = np.add.reduceat(rhythm, [round(edge / _FRAME_RATE * 2 * (len(rhythm) - 1)) for edge in _RHYTHM_EDGES])
    names = (f"rhythm_{low}_{high}hz" for low, high in pairwise(_RHYTHM_EDGES))
    return {
        **_summarize_distribution("level", level),
        **_summarize_contour("level", level[voiced] - level[voiced].mean()),
        **_compute_moments("level_voiced", level[voiced]),
        "level_rise_rate": _compute_mean(deltas[deltas > 0]) * _FRAME_RATE,
        "level_fall_rate": -_compute_mean(deltas[deltas < 0]) * _FRAME_RATE,
        "level_peak_position": level.argmax() / len(level),
        **_name_values(names, _to_decibels(bands[:-1] / bands.sum())),
    }


def _compute_timing_features(wave: np.ndarray, level: np.ndarray, voiced: np.ndarray) -> NamedFeatures:
    seconds = len(wave) / SAMPLE_RATE
    smoothed_level = compute_moving_mean(level, 7)
    is_loud = smoothed_level > smoothed_level.max() - _PAUSE_DB
    is_peak = (
        (smoothed_level[1:-1] > smoothed_level[:-2]) & (smoothed_level[1:-1] >= smoothed_level[2:]) & is_loud[1:-1]
    )
    starts, ends = find_true_runs(voiced)
    lengths = (ends - starts) / _FRAME_RATE
    gaps = (starts[1:] - ends[:-1]) / _FRAME_RATE
    squares = np.square(wave)
    variance = float(squares.mean()) + 1e-12
    is_negative = np.signbit(wave)
    return {
        "log_duration": np.log(seconds),
        "voiced_share": _compute_mean(voiced),
        "pause_share": 1 - _compute_mean(is_loud),
        "syllable_rate": is_peak.sum() / seconds,
        "voiced_run_rate": len(starts) / seconds,
        "voiced_run_log_length": np.log(_compute_mean(lengths) + 0.01),
        "unvoiced_gap_log_length": np.log(_compute_mean(gaps) + 0.01),
        "zero_crossing_rate": np.count_nonzero(is_negative[1:] != is_negative[:-1]) / len(wave),
        "wave_rms_db": 10 * np.log10(variance),
        # The sign depends only on the microphone's polarity.
        "wave_abs_skewness": abs(squares @ wave) / len(wave) / variance**1.5,
        "wave_log_kurtosis": np.log(squares @ squares / len(wave) / variance**2 + 1e-6),
    }


def _compute_voice_quality_features(
    power: np.ndarray, level: np.ndarray, hertz: np.ndarray, periodicity: np.ndarray
) -> NamedFeatures:
    frame_indices = np.arange(len(power))
    h1_level, h2_level = _to_decibels(
        power[frame_indices, np.rint(np.outer((1, 2), hertz) * N_FFT / SAMPLE_RATE).astype(int)]
    )
    bin_1khz, bin_2khz, bin_5khz = np.searchsorted(BIN_FREQUENCIES, (1000, 2000, 5000))
    periodicity = periodicity.clip(0.01, 0.999)
    contours = {
        "harmonics_to_noise": _to_decibels(periodicity / (1 - periodicity)),
        "h1_minus_h2": h1_level - h2_level,
        "h1_share": h1_level - level,
        "alpha_ratio": _to_decibels(power[:, bin_1khz:bin_5khz].sum(axis=1))
        - _to_decibels(power[:, 2:bin_1khz].sum(axis=1)),
        "hammarberg_index": _to_decibels(power[:, :bin_2khz].max(axis=1))
        - _to_decibels(power[:, bin_2khz:bin_5khz].max(axis=1)),
    }
    return _compute_column_moments(contours.keys(), np.stack(list(contours.values()), axis=1))


def _compute_spectral_features(
    normalized_power: np.ndarray, rows: np.ndarray, voiced: np.ndarray, unvoiced: np.ndarray
) -> NamedFeatures:
    """`normalized_power` is the power spectrogram with each frame scaled to sum to 1."""
    sums = normalized_power @ _get_spectral_weights()
    centroid = sums[:, 0]
    bands = _to_decibels(sums[:, 2:])
    mel = rows[:, MEL]
    # Groups of four bins make the running sum cheap, and 125 Hz is sufficient resolution.
    grouped_power = (
        normalized_power[:, 1::4] + normalized_power[:, 2::4] + normalized_power[:, 3::4] + normalized_power[:, 4::4]
    )
    rolloff = ((grouped_power.cumsum(axis=1) < 0.85).sum(axis=1) + 1) * BIN_FREQUENCIES[4]
    flux = np.abs(np.diff(mel, axis=0)).mean(axis=1)
    contours = {
        "log_centroid": np.log(centroid + 1),
        "log_bandwidth": 0.5 * np.log(np.maximum(sums[:, 1] - centroid**2, 1)),
        "log_rolloff": np.log(rolloff),
        "flatness_db": _to_decibels(normalized_power * len(BIN_FREQUENCIES)).mean(axis=1),
        "flux": np.r_[flux[:1], flux],
    }
    table = np.stack(list(contours.values()), axis=1)
    band_names = [f"band_{low}_{high}hz" for low, high in pairwise(_BAND_EDGES)]
    return {
        **_compute_column_moments([f"{name}_voiced" for name in contours], table[voiced]),
        **_name_values((f"{name}_unvoiced_mean" for name in contours), table[unvoiced].mean(axis=0)),
        **_name_values((f"{name}_voiced_mean" for name in band_names), bands[voiced].mean(axis=0)),
        **_name_values((f"contrast{band}_voiced_mean" for band in range(7)), rows[voiced, CONTRAST].mean(axis=0)),
    }


def _compute_cepstral_features(mfcc: np.ndarray, voiced: np.ndarray) -> NamedFeatures:
    names = [f"mfcc{order}" for order in range(mfcc.shape[1])]
    return {
        **_compute_column_moments(names, mfcc),
        **_name_values((f"{name}_voiced_std" for name in names), mfcc[voiced].std(axis=0)),
        **_name_values((f"{name}_change" for name in names), np.abs(mfcc[2:] - mfcc[:-2]).mean(axis=0)),
    }


@cache
def _get_spectral_weights() -> np.ndarray:
    """Return (bin_count, 2 + band_count): frequency, its square, and membership of each band."""
    bands = [(low <= BIN_FREQUENCIES) & (high > BIN_FREQUENCIES) for low, high in pairwise(_BAND_EDGES)]
    return np.stack([BIN_FREQUENCIES, BIN_FREQUENCIES**2, *bands], axis=1).astype(np.float32)


def _summarize_distribution(name: str, values: np.ndarray) -> NamedFeatures:
    ranks = np.rint(np.array((0.02, 0.2, 0.5, 0.8, 0.98)) * (len(values) - 1)).astype(int)
    percentiles = np.sort(values)[ranks]
    return {
        **_compute_moments(name, values),
        **_name_values((f"{name}_{suffix}" for suffix in ("p2", "p20", "median", "p80", "p98")), percentiles),
        f"{name}_range": percentiles[-1] - percentiles[0],
        f"{name}_central_range": percentiles[-2] - percentiles[1],
    }


def _summarize_contour(name: str, centered: np.ndarray) -> NamedFeatures:
    """Return the mean of each fifth of the contour `centered`."""
    fifth_indices = np.arange(len(centered)) * 5 // len(centered)
    means = np.bincount(fifth_indices, centered, 5) / np.maximum(np.bincount(fifth_indices, minlength=5), 1)
    return _name_values((f"{name}_fifth{number}" for number in range(1, 6)), means)


def _compute_moments(name: str, values: np.ndarray) -> NamedFeatures:
    return _compute_column_moments([name], values[:, None])


def _compute_column_moments(names: Iterable[str], table: np.ndarray) -> NamedFeatures:
    weights = np.full(len(table), 1 / len(table), np.float32)
    mean = weights @ table
    moments = np.array((mean, np.sqrt(weights @ np.square(table - mean))))
    return _name_values((f"{name}_{moment}" for name in names for moment in ("mean", "std")), moments.T.ravel())


def _name_values(names: Iterable[str], values: np.ndarray) -> NamedFeatures:
    return dict(zip(names, values.tolist(), strict=True))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    first = first - first.mean()
    second = second - second.mean()
    return float(first @ second / np.sqrt((first @ first + 1e-3) * (second @ second + 1e-3)))


def _compute_mean(values: np.ndarray) -> float:
    """Return the mean of `values`, or 0 if there are none."""
    return float(values.sum()) / max(len(values), 1)


def _select_all_if_empty(mask: np.ndarray) -> np.ndarray:
    return mask if mask.any() else ~mask


def _to_decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power + 1e-10)
