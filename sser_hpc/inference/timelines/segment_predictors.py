"""Turning batches of segments' features into outputs, at once or after fitting a scaling to all of them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureEntry, FeatureStore, close_shards, write_shard
from sser_hpc.inference.model import Model
from sser_hpc.inference.recordings import InMemoryFeatureStore

MAX_FITTED_SEGMENT_COUNT = 500  # a predictor holds the features of all clips of one call


class StreamingPredictor:
    """For a stored scaling. Each batch is predicted when it is added, and its features are released."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs: dict[str, np.ndarray] = {}

    def add_batch(self, clips: Sequence[Clip], store: InMemoryFeatureStore) -> None:
        """Take the features, in `store`, of `clips`."""
        outputs = self._model.predict_probabilities(clips, store)
        self._outputs.update(zip((clip.digest for clip in clips), outputs, strict=True))

    def compute_outputs(self, clips: Sequence[Clip]) -> dict[str, np.ndarray]:
        """Return the probabilities or values of `clips`, which were added, by digest."""
        return {clip.digest: self._outputs[clip.digest] for clip in clips}


class FittingPredictor:
    """For a scaling that is fitted to the segments. Their features wait in shards in `directory`."""

    def __init__(self, model: Model, directory: Path) -> None:
        self._model = model
        self._directory = directory
        self._shard_files: list[Path] = []

    def add_batch(self, clips: Sequence[Clip], store: InMemoryFeatureStore) -> None:
        """Take the features, in `store`, of `clips`."""
        self._shard_files.append(self._directory / f"{len(self._shard_files)}.h5")
        write_shard(self._shard_files[-1], [FeatureEntry(clip.digest, arrays=store[clip.digest]) for clip in clips])

    def compute_outputs(self, clips: Sequence[Clip]) -> dict[str, np.ndarray]:
        """Return the probabilities or values of `clips`, which were added, by digest.

        Over `MAX_FITTED_SEGMENT_COUNT` clips are divided into seeded random subsets, each with its own fit. Every
        subset samples the whole recording, so an emotion that lasts an hour is not subtracted as that hour's mean.
        """
        if not clips:
            return {}
        store = FeatureStore(self._shard_files)
        order = np.random.default_rng(0).permutation(len(clips)).tolist()
        if self._model.predictor.scales_by == "speaker":
            order.sort(key=lambda index: clips[index].speaker)  # or else a minor speaker has too few in every subset
        outputs: dict[str, np.ndarray] = {}
        for indices in np.array_split(order, math.ceil(len(clips) / MAX_FITTED_SEGMENT_COUNT)):
            subset = [clips[index] for index in sorted(indices)]
            subset_outputs = self._model.predict_probabilities(subset, store)
            outputs.update(zip((clip.digest for clip in subset), subset_outputs, strict=True))
        return outputs


SegmentPredictor = StreamingPredictor | FittingPredictor


@contextmanager
def open_segment_predictor(model: Model, *, fits_scaling: bool) -> Iterator[SegmentPredictor]:
    """Yield a predictor for one group of recordings that `model` scales together."""
    if not fits_scaling:
        yield StreamingPredictor(model)
        return
    with TemporaryDirectory(prefix="sser-hpc-") as directory:
        try:
            yield FittingPredictor(model, Path(directory))
        finally:
            close_shards()
