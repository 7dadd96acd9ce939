"""What a scaling knows of the source's classes, so that it removes a group's offset and keeps the group's emotions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.training import ridge
from sser_hpc.training.class_mixture import ClassMixture, fit_class_mixture, sum_by_group
from sser_hpc.training.class_weights import compute_clip_weights
from sser_hpc.training.moments import PRIOR_CLIP_COUNT, compute_moments, compute_scaling

_PENALTY = 2.0
_MIN_HELD_OUT_SPEAKER_COUNT = 3
_TYPICAL_CLIP_COUNT = 20  # a speaker with many more clips than this is assumed to have the corpus's class frequencies


def index_speakers(clips: Sequence[Clip]) -> np.ndarray:
    """Return an index, from 0, for the speaker of each of `clips`. A clip with no speaker gets its own."""
    indices: dict[tuple[str, str] | int, int] = {}
    keys = [(clip.corpus, clip.speaker) if clip.speaker else clip_index for clip_index, clip in enumerate(clips)]
    return np.array([indices.setdefault(key, len(indices)) for key in keys])


def can_hold_out_speakers(clips: Sequence[Clip]) -> bool:
    """Return whether `clips` have enough speakers to cross-validate by."""
    return index_speakers(clips).max() + 1 >= _MIN_HELD_OUT_SPEAKER_COUNT


def index_held_out_groups(clips: Sequence[Clip]) -> np.ndarray:
    """Return the groups of `clips` to cross-validate by: speakers, or single clips if there are too few speakers."""
    return index_speakers(clips) if can_hold_out_speakers(clips) else np.arange(len(clips))


def _compute_group_means(rows: np.ndarray, group_indices: np.ndarray, prior_count: int = 0) -> np.ndarray:
    return sum_by_group(rows, group_indices) / (np.bincount(group_indices)[:, None] + prior_count).astype(rows.dtype)


@dataclass(frozen=True)
class ClassReference:
    """A linear classifier of the source and its class means, over the classes that have training clips."""

    class_indices: np.ndarray  # (class_count,), among the task's classes
    center: np.ndarray  # (width,): the mean of the class means
    std: np.ndarray  # (width,)
    class_offsets: np.ndarray  # (class_count, width): each class's mean minus `center`
    score_weights: np.ndarray  # (width, class_count - 1), to scores whose covariance within a class is the identity
    score_means: np.ndarray  # (class_count, class_count - 1), of held-out speakers

    @classmethod
    def fit(
        cls, clips: Sequence[Clip], rows: np.ndarray, labels: np.ndarray, column_weights: np.ndarray, same_units: bool
    ) -> Self:
        """Fit it to the `rows` and class indices `labels` of `clips`. `same_units` is as for `compute_scaling`."""
        class_indices, labels = np.unique(labels, return_inverse=True)
        corpus_indices = np.unique([clip.corpus for clip in clips], return_inverse=True)[1]
        for group_indices, prior_count in (corpus_indices, 0), (index_speakers(clips), PRIOR_CLIP_COUNT):
            residuals = rows - _compute_group_means(rows, labels)[labels]
            rows = rows - _compute_group_means(residuals, group_indices, prior_count)[group_indices]
        class_means = _compute_group_means(rows, labels)
        center = class_means.mean(axis=0)
        std = compute_scaling(compute_moments(rows), same_units=same_units)[1]
        factors = column_weights / std
        model = ridge.Ridge((rows - center) * factors, compute_clip_weights(labels, total=len(labels)), _PENALTY)
        targets = ridge.encode_indicators(labels, len(class_indices))[:, :-1]  # the last column is redundant
        scores = model.predict_leave_group_out(targets, index_held_out_groups(clips))
        score_means, covariance = ridge.fit_score_model(scores, labels)
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        score_weights = factors[:, None] * model.solve_coefficients(targets)[:-1] @ whitening
        arrays = center, std, class_means - center, score_weights, (score_means - score_means.mean(axis=0)) @ whitening
        return cls(class_indices, *(np.ascontiguousarray(array, np.float32) for array in arrays))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild it from `arrays`, the result of `to_arrays`."""
        return cls(**{field.name: arrays[field.name] for field in fields(cls)})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return its arrays by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return the (row_count, class_count - 1) scores of the unscaled `rows`."""
        return (rows - self.center) @ self.score_weights

    def fit_mixture(self, scores: np.ndarray, speaker_indices: np.ndarray) -> ClassMixture:
        """Return the model of one corpus with `scores` and `speaker_indices`."""
        return fit_class_mixture(scores, self.score_means, speaker_indices)

    def estimate_centers(
        self, mixture: ClassMixture, speaker_indices: np.ndarray, speaker_sums: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the means that a corpus and each of its speakers would have with equally frequent classes.

        Args:
            mixture: The corpus's model.
            speaker_indices: The speaker of each of its clips, from 0.
            speaker_sums: The (speaker_count, width) sums of each speaker's rows.
        """
        clip_counts = np.bincount(speaker_indices)[:, None]
        class_counts = sum_by_group(mixture.posteriors, speaker_indices)
        if not mixture.varies_by_speaker:  # a speaker's offset biases all of its posteriors alike
            frequencies = (_TYPICAL_CLIP_COUNT * class_counts / clip_counts + clip_counts * mixture.frequencies) / (
                _TYPICAL_CLIP_COUNT + clip_counts
            )
            class_counts = clip_counts * frequencies
        class_sums = np.clip(mixture.separation, 0, 1) * class_counts @ self.class_offsets
        residual_sums = speaker_sums - clip_counts * self.center - class_sums
        prior_count = mixture.offset_prior_weight * PRIOR_CLIP_COUNT
        corpus_offset = residual_sums.sum(axis=0) / (len(speaker_indices) + prior_count)
        speaker_offsets = (residual_sums - clip_counts * corpus_offset) / (clip_counts + PRIOR_CLIP_COUNT)
        return self.center + corpus_offset, self.center + corpus_offset + speaker_offsets
