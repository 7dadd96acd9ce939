"""The typed scores of run.json and results.json, and how each metric is displayed."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from sser_hpc.workspace.record import Record

SpeakerOverlap = Literal["shared", "unknown"]


@dataclass(frozen=True)
class Metric:
    """A field of `Scores`. It is stored as a fraction, and shown in per cent if `is_percent`."""

    name: str
    label: str
    is_percent: bool
    lower_bound: float = 0.0

    @property
    def scale(self) -> int:
        return 100 if self.is_percent else 1

    @property
    def axis_label(self) -> str:
        return f"{self.label} (%)" if self.is_percent else self.label

    def format(self, value: float | None, sign: str = "") -> str:
        """Format `value`, without a unit. A `sign` of "+" marks positive values. None gives an empty string."""
        return "" if value is None else format(self.scale * value, f"{sign}.{1 if self.is_percent else 3}f")


METRICS = {
    metric.name: metric
    for metric in (
        Metric("uar", "UAR", is_percent=True),
        Metric("war", "WAR", is_percent=True),
        Metric("macro_f1", "macro-F1", is_percent=True),
        Metric("weighted_f1", "weighted F1", is_percent=True),
        Metric("js_divergence", "JS divergence", is_percent=False),
        Metric("cosine_similarity", "cosine similarity", is_percent=False),
        Metric("ccc", "CCC", is_percent=False, lower_bound=-1),
        Metric("pearson", "Pearson r", is_percent=False, lower_bound=-1),
        Metric("rmse", "RMSE", is_percent=False),
    )
}
VOTE_METRIC_NAMES = ("js_divergence", "cosine_similarity")


class DimensionScores(Record):
    """The scores of one numeric label."""

    ccc: float
    pearson: float
    rmse: float  # in the label's units


class Scores(Record):
    """A run's scores on one corpus, or on one of its test sets. Those that its labels do not support are None."""

    uar: float | None = None
    war: float | None = None
    macro_f1: float | None = None
    weighted_f1: float | None = None
    clips: int  # with votes, only those that have a majority
    confusion: list[list[int]] = Field(default_factory=list)  # rows are true classes
    missing_classes: list[str] = Field(default_factory=list)  # UAR and macro-F1 average over the others
    ece: float | None = None  # expected calibration error; None in a record of release 0.2.0
    js_divergence: float | None = None  # from the distribution of votes
    cosine_similarity: float | None = None
    vote_clips: int | None = None  # ties included
    ccc: float | None = None  # this, `pearson` and `rmse` are means over `dimensions`
    pearson: float | None = None
    rmse: float | None = None
    dimensions: dict[str, DimensionScores] = Field(default_factory=dict)
    corpus: str | None = None  # only for a test set, whose key is `corpus/test set`
    speaker_overlap: SpeakerOverlap | None = None  # with the training clips, in an official split

    def get_metrics(self) -> dict[str, float]:
        """Return the scores that are not None, by name."""
        return {name: value for name in METRICS if (value := getattr(self, name)) is not None}
