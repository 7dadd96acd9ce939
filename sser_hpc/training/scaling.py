"""Standardising each feature over all clips, by corpus or by speaker."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.label_types import get_label_type
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.training.class_mixture import ClassMixture
from sser_hpc.training.class_reference import ClassReference, index_speakers
from sser_hpc.training.moments import PRIOR_CLIP_COUNT, compute_moments, compute_scaling

__all__ = ["GroupScaling", "compute_moments", "compute_scaling"]

RowReader = Callable[[Clip], np.ndarray]
_GROUP_PREFIX = "scaling/"
_FALLBACK_PREFIX = "corpus_scaling/"
_REFERENCE_PREFIX = "class_reference/"
_MAX_REFERENCE_CLIP_COUNT = 3000
_REFERENCE_DEVIATION_WEIGHT = 0.25
_STD_PRIOR_CLIP_COUNT = 50  # the weight of the source's variances in a corpus's
_MIN_REFIT_CLIP_COUNT = 10  # fewer clips of a known corpus get its stored scaling


def _select_arrays(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, np.ndarray]:
    return {
        name.removeprefix(prefix): value.cpu().numpy() for name, value in tensors.items() if name.startswith(prefix)
    }


def _group_by_corpus(clips: Iterable[Clip]) -> dict[str, list[Clip]]:
    clips_by_corpus: dict[str, list[Clip]] = {}
    for clip in clips:
        clips_by_corpus.setdefault(clip.corpus, []).append(clip)
    return clips_by_corpus


@dataclass(frozen=True)
class GroupScaling:
    """A mean and standard deviation for each corpus, for each speaker, or for all clips at once (`source`).

    A group's plain mean includes the mean of its emotions, so subtracting it erases the emotion of a speaker who shows
    only one. With a `reference`, the estimated contribution of the group's classes is excluded from its mean.

    Attributes:
        by: `source`, `corpus` or `speaker`.
        same_units: As for `compute_scaling`.
        groups: The (2, width) mean and standard deviation of each group.
        is_class_aware: Whether `fit_task` fits a `reference`. Each clip must then have one row.
        has_deviations: Whether the second half of a row holds standard deviations over time.
        reference: The source's classes.
        fallbacks: With a `reference` and `by` speaker, the scaling of each corpus of the task.
    """

    by: str
    same_units: bool = True
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    is_class_aware: bool = False
    has_deviations: bool = False
    reference: ClassReference | None = None
    fallbacks: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_features(cls, by: str, features: FeaturesConfig, *, is_class_aware: bool = False) -> Self:
        """Return a scaling with no groups yet, that groups clips with `features` by `by`."""
        has_deviations = features.extractor.has_deviations and not features.extra
        return cls(by, features.has_same_units, is_class_aware=is_class_aware, has_deviations=has_deviations)

    @classmethod
    def from_tensors(cls, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild a model's scaling from `description`, the content of model.json, and its `tensors`."""
        reference_arrays = _select_arrays(tensors, _REFERENCE_PREFIX)
        return replace(
            cls.from_features(description["scaling"], FeaturesConfig.model_validate(description["features"])),
            groups=_select_arrays(tensors, _GROUP_PREFIX),
            reference=ClassReference.from_arrays(reference_arrays) if reference_arrays else None,
            fallbacks=_select_arrays(tensors, _FALLBACK_PREFIX),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a model stores. Speakers' statistics apply to no other speaker, and are omitted."""
        arrays_by_prefix = {
            _GROUP_PREFIX: {} if self.by == "speaker" else self.groups,
            _FALLBACK_PREFIX: self.fallbacks,
            _REFERENCE_PREFIX: self.reference.to_arrays() if self.reference else {},
        }
        return {
            prefix + name: torch.tensor(values)
            for prefix, arrays in arrays_by_prefix.items()
            for name, values in arrays.items()
        }

    @property
    def corpora(self) -> list[str]:
        """The corpora that have a scaling. Empty unless `by` is `corpus`."""
        return sorted(self.groups) if self.by == "corpus" else []

    def get_group_name(self, clip: Clip) -> str:
        """Return the key of `clip` in `groups`."""
        return {"source": "", "corpus": clip.corpus, "speaker": f"{clip.corpus}/{clip.speaker}"}[self.by]

    def fit_task(self, task: Task, read: RowReader) -> Self:
        """Return a copy with what a model stores, fitted to `task`, whose rows `read` returns.

        Speakers are not stored, and are fitted at prediction time.
        """
        if self.by == "source":
            return self.fit_missing_groups(task.train, read)
        scaling = self
        if self.is_class_aware and task.label_type == "classification":
            scaling = replace(self, reference=self._fit_reference(task, read))
        if self.by == "corpus":
            return scaling.fit_missing_groups(task.train + task.target, read)
        if scaling.reference is None:
            return scaling
        corpora = _group_by_corpus(task.train + task.target)
        return replace(
            scaling, fallbacks={name: scaling._fit_corpus(clips, read)[0] for name, clips in corpora.items()}
        )

    def _fit_reference(self, task: Task, read: RowReader) -> ClassReference:
        labels = get_label_type(task.label_type).encode_targets(task.train, task.classes).argmax(axis=1)
        order = np.random.default_rng(0).permutation(len(labels))
        class_size = _MAX_REFERENCE_CLIP_COUNT // len(task.classes)
        indices = np.sort(np.concatenate([order[labels[order] == label][:class_size] for label in np.unique(labels)]))
        clips = [task.train[index] for index in indices]
        rows = np.concatenate([read(clip) for clip in clips])
        squared_weights = np.ones(rows.shape[1], np.float32)
        if self.has_deviations:
            squared_weights[rows.shape[1] // 2 :] = _REFERENCE_DEVIATION_WEIGHT
        column_weights = np.sqrt(squared_weights / squared_weights.sum())
        return ClassReference.fit(clips, rows, labels[indices], column_weights, self.same_units)

    def fit_missing_groups(self, clips: Iterable[Clip], read: RowReader) -> Self:
        """Return a copy in which each missing group is fitted to its `clips`, whose rows `read` returns.

        The clips' labels are not read.
        """
        missing_clips = [clip for clip in clips if self.get_group_name(clip) not in self.groups]
        if self.reference is None:
            return replace(self, groups={**self.groups, **self._fit_plain_groups(missing_clips, read)})
        groups = dict(self.groups)
        for corpus, corpus_clips in _group_by_corpus(missing_clips).items():
            if corpus in self.fallbacks and len(corpus_clips) < _MIN_REFIT_CLIP_COUNT:
                groups.update({self.get_group_name(clip): self.fallbacks[corpus] for clip in corpus_clips})
            else:
                groups.update(self._fit_corpus(corpus_clips, read)[1])
        return replace(self, groups=groups)

    def _fit_plain_groups(self, clips: Iterable[Clip], read: RowReader) -> dict[str, np.ndarray]:
        moments: dict[tuple[str, str], np.ndarray] = {}  # by group name and, for a speaker, corpus
        clip_counts = Counter[str]()
        for clip in clips:
            name = self.get_group_name(clip)
            corpus = clip.corpus if self.by == "speaker" else ""
            moments[name, corpus] = moments.get((name, corpus), 0) + compute_moments(read(clip))
            clip_counts[corpus] += 1
        if self.by == "speaker":
            priors = {
                corpus: sum(moments[key] for key in moments if key[1] == corpus) * (PRIOR_CLIP_COUNT / clip_count)
                for corpus, clip_count in clip_counts.items()
            }
            moments = {(name, corpus): sums + priors[corpus] for (name, corpus), sums in moments.items()}
        return {name: compute_scaling(sums, same_units=self.same_units) for (name, _), sums in moments.items()}

    def fit_mixture(self, clips: Sequence[Clip], read: RowReader) -> ClassMixture:
        """Return the estimated classes of `clips`, which are one corpus's. It needs a `reference`."""
        assert self.reference is not None
        scores = np.concatenate([self.reference.compute_scores(read(clip)) for clip in clips])
        speaker_indices = index_speakers(clips) if self.by == "speaker" else np.arange(len(clips))
        return self.reference.fit_mixture(scores, speaker_indices)

    def _fit_corpus(self, clips: Sequence[Clip], read: RowReader) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the class-aware scaling of the one corpus of `clips`, and that of each group in it."""
        assert self.reference is not None
        names, group_indices = np.unique([self.get_group_name(clip) for clip in clips], return_inverse=True)
        group_sums = np.zeros((len(names), len(self.reference.center)))
        moments = np.zeros((3, len(self.reference.center)))
        for clip, group_index in zip(clips, group_indices, strict=True):
            clip_moments = compute_moments(read(clip))
            group_sums[group_index] += clip_moments[1]
            moments += clip_moments
        variance_sums = len(clips) * np.square(compute_scaling(moments, same_units=self.same_units)[1])
        prior_sums = _STD_PRIOR_CLIP_COUNT * np.square(self.reference.std)
        std = np.sqrt((variance_sums + prior_sums) / (len(clips) + _STD_PRIOR_CLIP_COUNT))
        center, group_centers = self.reference.estimate_centers(
            self.fit_mixture(clips, read), group_indices, group_sums
        )
        corpus_scaling = np.stack([center, std]).astype(np.float32)
        if self.by == "corpus":
            return corpus_scaling, {clips[0].corpus: corpus_scaling}
        group_scalings = [np.stack([group_center, std]).astype(np.float32) for group_center in group_centers]
        return corpus_scaling, dict(zip(names.tolist(), group_scalings, strict=True))

    def apply(self, clip: Clip, rows: np.ndarray) -> np.ndarray:
        """Return `rows` standardised with the statistics of the group of `clip`."""
        mean, std = self.groups[self.get_group_name(clip)]
        return (rows - mean) / std
