"""`trim_and_level` as a graph, with masks over hops instead of loops over impulses and clicks."""

from typing import Any

import numpy as np

from sser_hpc.features.audio import MAX_SECONDS, MIN_SECONDS, SAMPLE_RATE, SILENT_PEAK, impulses, trimming
from sser_hpc.features.audio.mixdown import MAX_MAGNITUDE
from sser_hpc.graphs.array import GraphArray

_MIN_SAMPLE_COUNT = round(MIN_SECONDS * SAMPLE_RATE)


def _gather_neighbors(values: Any, before: int, after: int) -> GraphArray:
    """Return, for each index i of `values`, the row `values[i - before : i + after + 1]`, padded with zeros."""
    indices = values.graph.build_range(values.count_rows())[:, None] + np.arange(before + after + 1)
    return np.pad(values, (before, after))[indices]


def _reduce_groups(values: Any, group_ids: GraphArray, reduction: str) -> GraphArray:
    """Return, for each of the non-negative `values`, the `add` or `max` of its group. An id is at most their count."""
    zeros = np.pad(values * 0, (0, 1))
    return values.graph.add_node("ScatterElements", zeros, group_ids, values, reduction=reduction)[group_ids]


def _label_clusters(mask: GraphArray, max_distance: int) -> Any:
    """Number from 1 the clusters of `mask` whose consecutive members are within `max_distance`. The rest are 0."""
    is_start: Any = mask & (_gather_neighbors(mask, max_distance, 0).sum(axis=1) <= 1)
    return np.where(mask, is_start.cumsum(), 0)


def _split_into_hops(wave: Any, hop_length: int) -> Any:
    padding = (hop_length - wave.count_rows() % hop_length) % hop_length
    return np.pad(wave, (0, padding)).reshape(-1, hop_length)


def _subtract_mean(wave: Any) -> GraphArray:
    return wave - wave.mean(dtype=np.float64).astype(np.float32)


def _may_peak_in_impulse(magnitude: Any) -> GraphArray:
    threshold = magnitude.max() / impulses.SPEECH_RATIO
    peak_index = magnitude.argmax()
    radius = impulses.CONTEXT_HOPS * impulses.HOP
    context = magnitude[np.maximum(peak_index - radius, 0) : peak_index + radius]
    context_peaks = _split_into_hops(context, impulses.HOP).max(axis=1)
    peaks = _split_into_hops(magnitude, impulses.HOP).max(axis=1)
    max_loud_count = impulses.CONTEXT_HOPS + peaks.count_rows() // impulses.HOPS_PER_LOUD_HOP
    is_isolated = (context_peaks >= threshold).sum() <= impulses.CONTEXT_HOPS
    return is_isolated & ((peaks >= threshold).sum() <= max_loud_count)


def _attenuate_impulses(wave: GraphArray) -> Any:
    graph = wave.graph
    sample_count = wave.count_rows()
    lower_half = graph.select_smallest(wave, sample_count // 2 + 1)
    centered = wave - lower_half[(sample_count - 1) // 2 :].mean()
    hops = _split_into_hops(centered, impulses.HOP)
    peaks = abs(hops).max(axis=1)
    contexts = _gather_neighbors(peaks, impulses.CONTEXT_HOPS, impulses.CONTEXT_HOPS)
    background = graph.select_smallest(contexts, impulses.CONTEXT_HOPS + 1)[:, -1]

    is_onset = peaks > impulses.ONSET_RATIO * background
    run_ids = _label_clusters(is_onset, 1)
    run_peaks = _reduce_groups(peaks, run_ids, "max")
    core_counts = _reduce_groups((peaks * impulses.PEAK_RATIO >= run_peaks).astype(np.int64), run_ids, "add")
    hop_count = peaks.count_rows()
    reversed_indices = np.where(peaks >= run_peaks, hop_count - graph.build_range(hop_count), 0)
    peak_indices = hop_count - _reduce_groups(reversed_indices, run_ids, "max")
    is_brief = is_onset & (core_counts <= impulses.MAX_CORE_HOPS)
    is_impulse = is_brief & (run_peaks > impulses.PEAK_RATIO * background[peak_indices])

    speech_peak = np.where(is_impulse, 0, peaks).max()
    is_loud_impulse = is_impulse & (run_peaks > impulses.SPEECH_RATIO * speech_peak)
    is_affected = _gather_neighbors(is_loud_impulse, impulses.DECAY_HOPS, 1).any(axis=1)
    gains = np.where(is_affected & (peaks > background), background / peaks, 1)
    attenuated = _subtract_mean((hops * gains[:, None]).reshape(-1)[:sample_count])
    has_speech = speech_peak >= impulses.ONSET_RATIO * background.min()
    return np.where(is_loud_impulse.any() & has_speech, attenuated, wave)


def _find_loud_span(wave: GraphArray, trim_db: float) -> tuple[GraphArray, GraphArray]:
    """Return the first and the last-plus-one sample of the loud hops. The span is empty if there are only clicks."""
    hops = _split_into_hops(wave, trimming.TRIM_HOP)[: wave.count_rows() // trimming.TRIM_HOP]
    energy: Any = _gather_neighbors((hops * hops).sum(axis=1), 1, 1).sum(axis=1)
    ratio = 10 ** (-trim_db / 10)
    threshold = energy.max() * ratio
    is_loud = energy >= threshold

    hop_count = energy.count_rows()
    indices = wave.graph.build_range(hop_count)
    cluster_ids = _label_clusters(is_loud, trimming.CLICK_MIN_GAP_HOPS)
    first_indices = hop_count - _reduce_groups(hop_count - indices, cluster_ids, "max")
    is_brief = _reduce_groups(indices, cluster_ids, "max") - first_indices < trimming.CLICK_MAX_HOPS
    cluster_peaks = _reduce_groups(abs(hops).max(axis=1), cluster_ids, "max")
    is_click = is_loud & is_brief & (cluster_peaks >= trimming.CLICK_MIN_PEAK * abs(wave).max())
    energy = np.where(_gather_neighbors(is_click, trimming.CLICK_MAX_HOPS - 1, 2).any(axis=1), 0, energy)

    is_kept = (energy >= energy.max() * ratio) & (energy.max() >= threshold)
    start = np.where(is_kept, indices, hop_count).min()
    stop = np.where(is_kept, indices + 1, 0).max()
    return start * trimming.TRIM_HOP, stop * trimming.TRIM_HOP


def _replace_if_unusable(wave: GraphArray, is_usable: GraphArray) -> GraphArray:
    return wave.graph.select_branch(is_usable, lambda: wave, wave.graph.add_constant(np.ones(_MIN_SAMPLE_COUNT, "f")))


def build_trimmed_waveform(wave: GraphArray, trim_db: float | None) -> tuple[GraphArray, GraphArray]:
    """Return `trim_and_level(wave, trim_db)`, and whether `predict` would accept the length and level of `wave`.

    A graph cannot raise an error, so an unusable `wave` gives a placeholder on which the later nodes can run.
    """
    sample_count = wave.count_rows()
    is_finite = ~(~(abs(wave) < MAX_MAGNITUDE)).any()
    is_usable = is_finite & (sample_count >= _MIN_SAMPLE_COUNT) & (sample_count <= MAX_SECONDS * SAMPLE_RATE)
    centered = _subtract_mean(_replace_if_unusable(wave, is_usable))
    wave = wave.graph.select_branch(
        _may_peak_in_impulse(abs(centered)), lambda: _attenuate_impulses(centered), centered
    )
    is_usable = is_usable & (abs(wave).max() >= SILENT_PEAK)
    if trim_db is not None:
        start, stop = _find_loud_span(wave, trim_db)
        wave = wave[start:stop]
        is_usable = is_usable & (stop - start >= _MIN_SAMPLE_COUNT)
    wave = _replace_if_unusable(wave, is_usable)
    return wave / abs(wave).max(), is_usable
