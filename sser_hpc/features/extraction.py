"""Decoding clips and extracting their features."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from sser_hpc.errors import AudioError, NonRetryableError, UserError
from sser_hpc.features import audio
from sser_hpc.features.augmentation import augment_waveform
from sser_hpc.features.combination import join_extra_vectors, read_vector
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.store import FeatureEntry
from sser_hpc.spec.features import FeaturesConfig

_CPU_BATCH_SECONDS = 60
_GPU_BATCH_SECONDS = 1200  # enough clips to sort into several length buckets
_CPU_MAX_READERS = 4
_GPU_MAX_READERS = 8
_Arrays = dict[str, np.ndarray]
_Decoder = Callable[[], tuple[np.ndarray, int]]
WaveCheck = Callable[[np.ndarray], None]  # raises UnusableAudioError to reject a trimmed and levelled waveform
_ReadResult = tuple[FeatureEntry, np.ndarray | None]  # the wave is set if its features are computed in a batch


def _compute_set_features(waves: Sequence[np.ndarray], settings: FeaturesConfig, device: str) -> list[_Arrays]:
    extractor = settings.extractor
    clip_arrays = extractor.extract(waves, settings, device)
    required_array = extractor.vector_array or extractor.frames_array or ""
    if len(clip_arrays) != len(waves) or any(np.ndim(arrays.get(required_array, 0)) != 2 for arrays in clip_arrays):
        raise NonRetryableError(
            f"The extractor `{settings.set}` must return, for each waveform, a mapping with a two-dimensional array "
            f"`{required_array}`."
        )
    return clip_arrays


def _combine_arrays(set_arrays: Sequence[_Arrays], settings: FeaturesConfig) -> _Arrays:
    """Return a clip's arrays from `set_arrays`, which has those of each of `settings.parts`."""
    if not settings.extra:
        return set_arrays[0]
    extra_sets = zip(set_arrays[1:], settings.extra.values(), strict=True)
    vectors = [read_vector(arrays.__getitem__, extra_set.extractor) for arrays, extra_set in extra_sets]
    return set_arrays[0] | join_extra_vectors(vectors)


def compute_batch_features(waves: Sequence[np.ndarray], settings: FeaturesConfig, device: str = "cpu") -> list[_Arrays]:
    """Return named (row_count, ...) arrays for each of the trimmed and levelled `waves`, as `settings` specifies.

    Only an extractor with `uses_device` computes on `device`.
    """
    arrays_by_set = [_compute_set_features(waves, part, device) for part in settings.parts.values()]
    return [_combine_arrays(set_arrays, settings) for set_arrays in zip(*arrays_by_set, strict=True)]


def compute_features(wave: np.ndarray, settings: FeaturesConfig, device: str = "cpu") -> dict[str, np.ndarray]:
    """Return the named arrays of one `wave`. `settings` and `device` are as in `compute_batch_features`."""
    return compute_batch_features([wave], settings, device)[0]


def _decode_item(item: ExtractionItem) -> tuple[np.ndarray, int]:
    return audio.decode_audio(Path(item.path), item.start, item.end, item.channel)


def load_waveform(item: ExtractionItem, settings: FeaturesConfig) -> tuple[str, np.ndarray]:
    """Return a hash of the decoded samples of `item`, and its waveform trimmed as `settings` specifies.

    The waveform is augmented or degraded if `item` is such a copy.
    """
    return _prepare_waveform(item, *_decode_item(item), settings)


def _prepare_waveform(
    item: ExtractionItem, samples: np.ndarray, rate: int, settings: FeaturesConfig
) -> tuple[str, np.ndarray]:
    decoded = audio.convert_to_mono_16k(samples, rate)
    wave = audio.trim_and_level(decoded, settings.trim_db)
    if item.augment_as is not None:
        wave = augment_waveform(wave, item.augment_as, np.random.default_rng(int(item.id, 16)))
    if item.degraded:
        from sser_hpc.features.degradation import degrade_waveform  # scipy is slow to import

        wave = audio.trim_and_level(degrade_waveform(wave, np.random.default_rng(int(item.id, 16))), None)
        with suppress(audio.UnusableAudioError):  # a usable clip must have a usable copy
            wave = audio.trim_and_level(wave, settings.trim_db)
    return xxhash.xxh3_128_hexdigest(decoded.data), wave


def _read_ahead(
    read_item: Callable[[ExtractionItem, _Decoder], _ReadResult],
    items: Iterable[ExtractionItem],
    thread_count: int,
    buffer_samples: int,
) -> Iterator[_ReadResult]:
    """Yield `read_item(item, decode)` for `items` in order, with about `buffer_samples` samples prefetched.

    Threads suffice, since decoding, resampling and the FFT release the GIL. One thread decodes all spans in order, so
    that it decodes a compressed recording once.
    """
    pool = ThreadPoolExecutor(thread_count)
    span_decoder = ThreadPoolExecutor(1)
    pending = deque[Future[_ReadResult]]()
    queue_depth = 2 * thread_count
    max_length = 0
    try:
        for item in items:
            decode = span_decoder.submit(_decode_item, item).result if item.is_span else partial(_decode_item, item)
            pending.append(pool.submit(read_item, item, decode))
            while len(pending) > queue_depth:
                entry, wave = pending.popleft().result()
                if wave is not None:
                    max_length = max(max_length, len(wave))
                    queue_depth = max(2 * thread_count, min(2 * queue_depth, buffer_samples // max_length))
                yield entry, wave
        while pending:
            yield pending.popleft().result()
    finally:
        span_decoder.shutdown(cancel_futures=True)
        pool.shutdown(cancel_futures=True)


def extract_entries(
    items: Sequence[ExtractionItem],
    settings: FeaturesConfig,
    device: str = "cpu",
    *,
    cpu_count: int = 1,
    rejected_error_type: type[UserError] = audio.UnusableAudioError,
    check_wave: WaveCheck | None = None,
) -> list[FeatureEntry]:
    """Return an entry for each of `items`, with the features that `settings` specifies, computed on `device`.

    At most `cpu_count` threads decode. A `rejected_error_type` exception becomes its entry's rejection reason.
    `check_wave` sees each waveform once, before its features are computed.
    """
    entries_by_set = [
        _extract_set_entries(items, part, device, cpu_count, rejected_error_type, check_wave if index == 0 else None)
        for index, part in enumerate(settings.parts.values())
    ]
    return [_combine_entries(set_entries, settings) for set_entries in zip(*entries_by_set, strict=True)]


def _combine_entries(set_entries: Sequence[FeatureEntry], settings: FeaturesConfig) -> FeatureEntry:
    if rejected_entry := next((entry for entry in set_entries if entry.rejected), None):
        return rejected_entry
    return replace(set_entries[0], arrays=_combine_arrays([entry.arrays for entry in set_entries], settings))


def _extract_set_entries(
    items: Sequence[ExtractionItem],
    settings: FeaturesConfig,
    device: str,
    cpu_count: int,
    rejected_error_type: type[UserError],
    check_wave: WaveCheck | None,
) -> list[FeatureEntry]:
    def read_item(item: ExtractionItem, decode: _Decoder) -> _ReadResult:
        try:
            sound_hash, wave = _prepare_waveform(item, *decode(), settings)
            if check_wave:
                check_wave(wave)
        except rejected_error_type as error:
            return FeatureEntry(item.id, rejected=error.reason if isinstance(error, AudioError) else str(error)), None
        if settings.extractor.uses_device:
            return FeatureEntry(item.id, sound=sound_hash), wave
        try:
            return FeatureEntry(item.id, sound=sound_hash, arrays=compute_features(wave, settings)), None
        except audio.UnusableAudioError as error:
            if item.degraded or item.augment_as is not None:  # a usable clip must have a usable copy
                return read_item(replace(item, degraded=False, augment_as=None), decode)
            return FeatureEntry(item.id, rejected=error.reason), None

    order = sorted(range(len(items)), key=lambda index: items[index].span_order)
    ordered_items = [items[index] for index in order]
    if settings.extractor.uses_device and device != "cpu":
        batch_samples = _GPU_BATCH_SECONDS * audio.SAMPLE_RATE
        read_results = _read_ahead(read_item, ordered_items, min(cpu_count, _GPU_MAX_READERS), batch_samples)
    else:
        batch_samples = _CPU_BATCH_SECONDS * audio.SAMPLE_RATE
        reader_count = min(cpu_count, len(items), _CPU_MAX_READERS)
        if reader_count > 1:
            read_results = _read_ahead(read_item, ordered_items, reader_count, 0)
        else:
            read_results = (read_item(item, partial(_decode_item, item)) for item in ordered_items)
    entries: list[FeatureEntry] = []
    queued_waves: dict[int, np.ndarray] = {}  # by index in `entries`
    queued_samples = 0
    for entry, wave in read_results:
        if wave is not None:
            queued_waves[len(entries)] = wave
            queued_samples += len(wave)
        entries.append(entry)
        if queued_waves and (queued_samples > batch_samples or len(entries) == len(items)):
            for index, arrays in zip(
                queued_waves, compute_batch_features([*queued_waves.values()], settings, device), strict=True
            ):
                entries[index].arrays.update(arrays)
            queued_waves.clear()
            queued_samples = 0
    return [entries[index] for index in np.argsort(order)]
