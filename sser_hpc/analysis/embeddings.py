"""The input features and embeddings of a sample of a run's clips, for the report's t-SNE plots."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.features.store import FeatureSource
from sser_hpc.files import compute_key, write_bytes
from sser_hpc.training.vectors import read_clip_vector

SAMPLE_CLIP_COUNT = 480  # in total, divided among the corpora
COMPONENT_COUNT = 32
_latest_projection: list[Any] = []  # [store, key, projection] of the last call


def _sample_clips(task: Task, held_out_only: bool) -> list[Clip]:
    candidates = task.validation + task.test + task.target
    if not held_out_only:
        candidates += task.train
    candidates.sort(key=lambda clip: compute_key(clip.digest))
    corpus_names = sorted({clip.corpus for clip in candidates})
    sample = []
    for name in corpus_names:
        corpus_clips = [clip for clip in candidates if clip.corpus == name]
        sample += corpus_clips[: SAMPLE_CLIP_COUNT // len(corpus_names)]
    return sample


def _project_inputs(clips: Sequence[Clip], store: FeatureSource, feature_set: str) -> np.ndarray:
    """Project the vectors of `clips`, standardised over all corpora. Runs on the same clips share the result."""
    key = feature_set, *(clip.digest for clip in clips)
    if not (_latest_projection and _latest_projection[0] is store and _latest_projection[1] == key):
        vectors = np.concatenate([read_clip_vector(store, clip.digest, feature_set) for clip in clips])
        standardized = (vectors - vectors.mean(axis=0)) / (vectors.std(axis=0) + 1e-6)
        _latest_projection[:] = store, key, _compute_principal_components(standardized)
    return _latest_projection[2]


def _compute_principal_components(rows: np.ndarray) -> np.ndarray:
    centered = (rows - rows.mean(axis=0)).astype(np.float32)
    if len(centered) > centered.shape[1]:  # decompose the smaller of the two Gram matrices
        components = centered @ np.linalg.eigh(centered.T @ centered)[1]
    else:
        variances, directions = np.linalg.eigh(centered @ centered.T)
        components = directions * np.sqrt(variances.clip(min=0))
    components = components[:, ::-1][:, :COMPONENT_COUNT]
    return (components / (np.abs(components).max() or 1)).astype(np.float16)


def write_embeddings(
    path: Path,
    embed: Callable[[Sequence[Clip]], np.ndarray],
    task: Task,
    store: FeatureSource,
    feature_set: str,
    held_out_only: bool,
) -> None:
    """Write to `path` the principal components of a sample of `task`, before and after `embed`.

    `store` has the features of `feature_set`. With `held_out_only`, no training clip is read, since clients own them.
    """
    if clips := _sample_clips(task, held_out_only):
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            corpus=[clip.corpus for clip in clips],
            label=[clip.label for clip in clips],
            before=_project_inputs(clips, store, feature_set),
            after=_compute_principal_components(embed(clips)),
        )
        write_bytes(path, buffer.getvalue())
