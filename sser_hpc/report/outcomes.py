"""The predictions for one corpus, averaged over the runs that scored each clip."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from sser_hpc.analysis import statistics
from sser_hpc.analysis.estimators import Estimator, JackknifeEstimator, UarEstimator
from sser_hpc.corpora.clips import is_unknown_speaker
from sser_hpc.label_types import LabelType
from sser_hpc.label_types.class_metrics import compute_confusion
from sser_hpc.report.messages import SPEAKER_OVERLAP_LABELS, format_count
from sser_hpc.workspace.scores import Metric, SpeakerOverlap


@dataclass(frozen=True)
class Outcomes:
    """The scored clips of one corpus or test set. Sums are those of `LabelType.read_clip_sums`."""

    label_type: LabelType
    metric: Metric  # the primary one
    classes: list[str]  # or dimensions
    clip_sums: np.ndarray  # (clip_count, term_count, output_count), averaged over runs
    columns: dict[str, np.ndarray]  # `speaker`, and the metadata
    seed_sums: np.ndarray | None = None  # `clip_sums` of each seed that has every fold
    speaker_overlap: SpeakerOverlap | None = None
    seed_bin_sums: np.ndarray | None = None  # of classes: each seed's `compute_bin_sums`, added over its folds

    def _sum_by(self, column: str, clip_sums: np.ndarray) -> np.ndarray:
        values, row_indices = np.unique(self.columns[column], return_inverse=True)
        sums = np.zeros((len(values), *clip_sums.shape[1:]))
        np.add.at(sums, row_indices, clip_sums)
        return sums

    def aggregate_by(self, column: str) -> tuple[list[str], list[int], np.ndarray]:
        """Return the distinct values of `column`, and the clip count and the sums of each."""
        values, clip_counts = np.unique(self.columns[column], return_counts=True)
        return values.tolist(), clip_counts.tolist(), self._sum_by(column, self.clip_sums)

    @property
    def clip_count(self) -> int:
        return len(self.clip_sums)

    @property
    def seed_count(self) -> int:
        return 1 if self.seed_sums is None else len(self.seed_sums)

    @cached_property
    def speakers(self) -> list[str]:
        return np.unique(self.columns["speaker"]).tolist()

    @property
    def known_speaker_count(self) -> int | None:
        """None where an official split has scored clips without a speaker id."""
        is_unknown = self.speaker_overlap == "unknown" and not self.has_independent_speakers
        return None if is_unknown else len(self.speakers)

    @cached_property
    def total_sums(self) -> np.ndarray:
        return self.clip_sums.sum(axis=0)

    def compute_score(self, name: str) -> float | None:
        """Return the metric `name`, or None if the label type has no such metric."""
        if name not in self.label_type.metric_names:
            return None
        return float(self.label_type.compute_metric(name, self.total_sums))

    @property
    def score(self) -> float:
        """The primary metric."""
        return float(self.label_type.compute_metric(self.metric.name, self.total_sums))

    @cached_property
    def _is_scored_output(self) -> np.ndarray:
        """The first term counts the labelled clips of each class or dimension."""
        return self.total_sums[0] > 0

    @property
    def scored_classes(self) -> list[str]:
        return [name for name, is_scored in zip(self.classes, self._is_scored_output, strict=True) if is_scored]

    @property
    def unscored_classes(self) -> list[str]:
        """The classes of the model that no scored clip has. UAR, macro-F1 and chance exclude them."""
        return [name for name in self.classes if name not in self.scored_classes]

    def _sum_by_speaker(self, clip_sums: np.ndarray) -> np.ndarray:
        """Omit the classes that no clip has, so that models with other classes can be paired."""
        return self._sum_by("speaker", clip_sums)[..., self._is_scored_output]

    @cached_property
    def _speaker_sums(self) -> np.ndarray:
        return self._sum_by_speaker(self.clip_sums)

    @cached_property
    def estimator(self) -> Estimator:
        if self.metric.name == "uar":
            return UarEstimator(self._speaker_sums[:, 0])
        return JackknifeEstimator(partial(self.label_type.compute_metric, self.metric.name), self.metric.lower_bound)

    @cached_property
    def sample(self) -> statistics.Sample:
        """The sums that `estimator` takes: for UAR, only the last term, which counts the correct clips."""
        sums = self._speaker_sums
        seed_sums = sums[None]
        if self.seed_sums is not None and self.seed_count:
            seed_sums = np.stack(list(map(self._sum_by_speaker, self.seed_sums)))
        if self.metric.name == "uar":
            return statistics.Sample(sums[:, -1], seed_sums[:, :, -1])
        return statistics.Sample(sums, seed_sums)

    @cached_property
    def has_independent_speakers(self) -> bool:
        """Whether the scored speakers are a sample of new people, as intervals and tests by speaker assume."""
        if self.speaker_overlap == "unknown":
            return not any(map(is_unknown_speaker, self.speakers))
        return self.speaker_overlap is None

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        return statistics.compute_interval(self.sample, self.estimator) if self.has_independent_speakers else None

    def describe_interval(self) -> str:
        """Return the speaker count with `interval`, or why there is none."""
        overlap_label = SPEAKER_OVERLAP_LABELS[self.speaker_overlap]
        if not self.has_independent_speakers:
            return f"{overlap_label}, so no interval"
        bounds = "too few for an interval"
        if self.interval:
            bounds = f"95% interval {' to '.join(map(self.metric.format, self.interval))}"
        return ", ".join(filter(None, (format_count(len(self.speakers), "speaker"), bounds, overlap_label)))

    def is_paired_with(self, other: "Outcomes") -> bool:
        """Return whether `other` has the same metric, speakers, scored classes, and labels of each speaker."""
        if (self.metric, self.speakers, self.scored_classes) != (other.metric, other.speakers, other.scored_classes):
            return False
        terms = slice(self.label_type.label_term_count)
        return np.allclose(self._speaker_sums[:, terms], other._speaker_sums[:, terms], rtol=1e-9)


class ClassOutcomes(Outcomes):
    """The outcomes of a classification. Ties among the listeners are not included."""

    @cached_property
    def confusion(self) -> np.ndarray:
        """The confusion matrix, whose rows are true classes."""
        return compute_confusion(self.clip_sums)

    @cached_property
    def recalls(self) -> dict[str, float]:
        rows = zip(self.classes, self.confusion.diagonal(), self.confusion.sum(axis=1), strict=True)
        return {name: hit_count / clip_count for name, hit_count, clip_count in rows if clip_count}

    @property
    def chance(self) -> float:
        """The highest expected UAR without the audio, which always predicting one scored class attains."""
        return 1 / len(self.recalls)


class DimensionOutcomes(Outcomes):
    """The outcomes of a regression."""

    @property
    def labels(self) -> np.ndarray:
        """The (clip_count, dimension_count) true values."""
        return self.clip_sums[:, 1]

    @property
    def predicted(self) -> np.ndarray:
        """The (clip_count, dimension_count) predicted values, averaged over runs."""
        return self.clip_sums[:, 2]

    def select_dimension(self, index: int) -> "DimensionOutcomes":
        """Return the outcomes of the dimension at `index` alone."""
        seed_sums = None if self.seed_sums is None else self.seed_sums[..., [index]]
        return replace(self, classes=[self.classes[index]], clip_sums=self.clip_sums[..., [index]], seed_sums=seed_sums)


OUTCOME_TYPES: dict[str, type[Outcomes]] = {"classification": ClassOutcomes, "regression": DimensionOutcomes}
