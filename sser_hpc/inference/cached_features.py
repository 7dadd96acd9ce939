"""A saved model's features of indexed clips, read from a feature cache and added to it."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from sser_hpc.cluster.machine import get_cpu_count
from sser_hpc.corpora.clips import Clip, ExcludedClip
from sser_hpc.corpora.index import check_clips_unchanged
from sser_hpc.features.cache import FeatureCache
from sser_hpc.features.combination import CombinedStore
from sser_hpc.features.extraction import extract_entries
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.packing import pack_items
from sser_hpc.features.store import FeatureStore, close_shards
from sser_hpc.inference.model import Model
from sser_hpc.inference.recordings import InMemoryFeatureStore
from sser_hpc.spec.features import FeaturesConfig

_SHARD_MB = 32


def _open_set(
    features: FeaturesConfig, device: str, clips: Sequence[Clip], cache: FeatureCache, fallback_directory: Path
) -> FeatureStore:
    clip_by_digest = {clip.digest: clip for clip in clips}
    for items in pack_items(cache.find_missing(map(ExtractionItem.from_clip, clip_by_digest.values())), _SHARD_MB):
        # A file that cannot be opened raises here, so that it is not cached as a rejected clip.
        with threadpool_limits(1, user_api="blas"):
            entries = extract_entries(items, features, device, cpu_count=get_cpu_count())
        check_clips_unchanged(clip_by_digest[item.id] for item in items)
        cache.write(entries, fallback_directory)
    return cache.open(clip_by_digest)


@contextmanager
def open_features(model: Model, clips: Sequence[Clip], cache: FeatureCache | None) -> Iterator[FeatureStore]:
    """Yield the features of `clips` for `model`, after extracting those that `cache` lacks.

    Without a writable `cache`, new features last only as long as the block.
    """
    caches = {"": cache, **cache.extra_caches} if cache else {}
    with tempfile.TemporaryDirectory(prefix="sser-hpc-") as temporary_directory:
        try:
            stores = []
            for index, (name, features) in enumerate(model.features.parts.items()):
                fallback_directory = Path(temporary_directory) / str(index)
                set_cache = caches.get(name) or FeatureCache(fallback_directory)
                stores.append(_open_set(features, model.device, clips, set_cache, fallback_directory))
            extractors = [extra_set.extractor for extra_set in model.features.extra.values()]
            yield CombinedStore(stores[0], list(zip(stores[1:], extractors, strict=True))) if extractors else stores[0]
        finally:
            close_shards()


def load_features_in_memory(
    model: Model,
    clips: Sequence[Clip],
    indexed_clips: Mapping[str, Clip],
    cache: FeatureCache | None,
    require_speech: bool = False,
) -> tuple[list[Clip], InMemoryFeatureStore, list[ExcludedClip]]:
    """Return the usable clips, their features and the excluded clips.

    Args:
        model: The model whose features to load.
        clips: Clips from `model.assign_corpora`, whose `digest` is a serial number.
        indexed_clips: By serial number, the same clip with its content digest. Only these use `cache`.
        cache: The feature cache to read and add to, if any.
        require_speech: Whether to exclude a clip without speech, unless it is in `indexed_clips`.
    """
    standalone_clips = [clip for clip in clips if clip.digest not in indexed_clips]
    _, features, excluded_clips = model.load_features(standalone_clips, require_speech)
    cacheable_clips = [clip for clip in clips if clip.digest in indexed_clips]
    with open_features(model, [indexed_clips[clip.digest] for clip in cacheable_clips], cache) as store:
        for clip in cacheable_clips:
            digest = indexed_clips[clip.digest].digest
            if digest in store.extraction_index.rejected:
                excluded_clips.append(ExcludedClip.from_clip(clip, store.extraction_index.rejected[digest]))
            else:
                features[clip.digest] = store.read_arrays(digest)
    return [clip for clip in clips if clip.digest in features], features, excluded_clips
