"""Mixing channels to mono without losing the speech, and choosing among sound tracks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import soxr

from sser_hpc.features.audio.limits import MIN_SECONDS, SAMPLE_RATE, SILENT_PEAK, UnusableAudioError
from sser_hpc.reasons import ExclusionCode

MAX_MAGNITUDE = 1e12  # float32 sums of larger squares overflow
_ANALYSIS_RATE = 8000
_FRAME_SECONDS = 0.05
_LOUD_FRAME_COUNT = 3  # more than a click spans
_SILENT_POWER = (SILENT_PEAK / 10) ** 2
_MAX_STEADY_RANGE_DB = 6  # hiss and hum vary by less
_MIN_SPEECH_RANGE_DB = 12
_MAX_TRACK_DEFICIT_DB = 30  # a track this much quieter than another holds only crosstalk
_MIN_IDENTICAL_CORRELATION = 0.999
_COMPARISON_STRIDE = 17
_MIN_COPY_CORRELATION = 0.5
_MAX_DELAY_SECONDS = 0.25
_EXCERPT_SECONDS = 0.5


class _Activity(NamedTuple):
    level_db: float  # of the loudest frames
    range_db: float  # from the background to that level; -inf for silence
    peak_index: int  # the sample at which a frame of that level starts


def _measure_activity(wave: np.ndarray, rate: int) -> _Activity:
    """Measure `wave` in the band of about 0.5 to 4 kHz, which excludes DC, hum and rumble."""
    factor = max(rate // _ANALYSIS_RATE, 1)
    frame_length = max(round(_FRAME_SECONDS * rate / factor), 1)
    decimated = wave[: len(wave) // factor * factor].reshape(-1, factor) @ np.full(factor, 1 / factor, np.float32)
    band = np.diff(decimated)
    frames = band[: len(band) // frame_length * frame_length].reshape(-1, frame_length)
    power = np.einsum("ij,ij->i", frames, frames) / frame_length
    if not len(power) or not np.isfinite(power).all() or power.max() < _SILENT_POWER:
        return _Activity(-np.inf, -np.inf, 0)
    order = power.argsort()
    loud_index = order[-min(_LOUD_FRAME_COUNT, len(order))]
    level, background = 10 * np.log10(np.maximum(power[[loud_index, order[len(order) // 5]]], _SILENT_POWER))
    return _Activity(level, level - background, loud_index * frame_length * factor)


def _find_speech_indices(activities: Sequence[_Activity]) -> list[int]:
    """Return the indices of `activities`, without those of silence or steady noise if another has more."""
    best_range = max(activity.range_db for activity in activities)
    min_range = min(best_range / 2, _MIN_SPEECH_RANGE_DB) if best_range > _MAX_STEADY_RANGE_DB else min(best_range, 0)
    return [index for index, activity in enumerate(activities) if activity.range_db >= min_range]


def select_speech_track(tracks: Sequence[tuple[np.ndarray, int]]) -> int:
    """Return the index of the first of `tracks`, each (samples, rate), that holds speech.

    Tracks are not mixed, since they are often alternatives, such as a translation.
    """
    if len(tracks) == 1:
        return 0
    activities = [
        max((_measure_activity(channel, rate) for channel in samples.T), key=lambda activity: activity.range_db)
        for samples, rate in tracks
    ]
    indices = _find_speech_indices(activities)
    min_level = max(activities[index].level_db for index in indices) - _MAX_TRACK_DEFICIT_DB
    return next(index for index in indices if activities[index].level_db >= min_level)


def _read_padded(wave: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return `wave[start:stop]`, with zeros where that range is outside `wave`."""
    return np.pad(wave[max(start, 0) : stop], (max(-start, 0), max(stop - len(wave), 0)))


def _align_channel(channel: np.ndarray, reference: np.ndarray, rate: int, peak_index: int) -> np.ndarray:
    """Return `channel` with the delay and polarity at which it reinforces `reference` around sample `peak_index`."""
    max_delay = round(_MAX_DELAY_SECONDS * rate)
    half_length = round(_EXCERPT_SECONDS * rate / 2) + 1
    start = max(peak_index - half_length, 0)
    stop = min(peak_index + half_length, len(reference))
    # Differences, so that hum and DC do not decide.
    excerpt = np.diff(reference[start:stop])
    context = np.diff(_read_padded(channel, start - max_delay, stop + max_delay))
    size = 1 << len(context).bit_length()
    products = np.fft.irfft(np.fft.rfft(context, size) * np.fft.rfft(excerpt, size).conj())[: 2 * max_delay + 1]
    offset = int(np.abs(products).argmax())
    norms = np.linalg.norm(excerpt) * np.linalg.norm(context[offset : offset + len(excerpt)])
    if abs(products[offset]) <= _MIN_COPY_CORRELATION * norms:  # another source, such as a call's other speaker
        offset = max_delay
    aligned = _read_padded(channel, offset - max_delay, offset - max_delay + len(channel))
    return -aligned if products[offset] < 0 else aligned


def _mix_channels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Average the channels with speech, each aligned with the loudest."""
    differences = samples[1::_COMPARISON_STRIDE] - samples[:-1:_COMPARISON_STRIDE]
    products = differences.T @ differences
    norms = np.sqrt(products.diagonal())
    if (products[0] > _MIN_IDENTICAL_CORRELATION * norms * norms[0]).all():
        return samples @ np.full(len(norms), 1 / len(norms), np.float32)
    channels = np.ascontiguousarray(samples.T)
    activities = [_measure_activity(channel, rate) for channel in channels]
    indices = _find_speech_indices(activities)
    loudest = max(indices, key=lambda index: activities[index].level_db)
    total = channels[loudest].copy()
    for index in indices:
        if index != loudest:
            total += _align_channel(channels[index], channels[loudest], rate, activities[loudest].peak_index)
    return total / len(indices)


def convert_to_mono_16k(samples: np.ndarray, rate: int) -> np.ndarray:
    """Mix the channels of the (sample_count, channel_count) `samples`, and resample from `rate` to 16 kHz."""
    if len(samples) < MIN_SECONDS * rate:
        raise UnusableAudioError(f"shorter than {MIN_SECONDS} s", ExclusionCode.TOO_SHORT)
    if not -MAX_MAGNITUDE < samples.min() <= samples.max() < MAX_MAGNITUDE:
        raise UnusableAudioError(
            f"its samples are not all finite and below {MAX_MAGNITUDE:g}", ExclusionCode.NOT_FINITE
        )
    wave = samples[:, 0] if samples.shape[1] == 1 else _mix_channels(samples, rate)
    return np.ascontiguousarray(wave if rate == SAMPLE_RATE else soxr.resample(wave, rate, SAMPLE_RATE))
