"""The result of `Model.predict_segments`."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sser_hpc.files import expand_path
from sser_hpc.inference.model import Prediction
from sser_hpc.inference.prediction_table import tabulate_predictions
from sser_hpc.inference.timelines.sources import AudioSource
from sser_hpc.label_types import LabelType
from sser_hpc.reasons import ExclusionCode

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ModelSummary:
    """What a timeline's files need to know of its model."""

    method: str
    names: list[str]  # of the classes or dimensions
    label_type: LabelType
    is_synthetic: bool


@dataclass(frozen=True)
class Timeline:
    """The speech segments of one recording. An unusable recording has none, and has a reason."""

    path: str | None  # None for an array
    duration: float  # in seconds; 0 if the recording cannot be read
    channels: list[int | None]  # those that were segmented; [None] for their mix
    segments: list[Prediction] = field(repr=False)  # in order of `start`
    excluded_segments: list[Prediction] = field(repr=False)  # from which the model's features cannot be extracted
    source: AudioSource = field(repr=False)
    speech_peak: float = field(repr=False)  # the largest magnitude of a sample in any segment
    model: ModelSummary = field(repr=False)
    reason_code: ExclusionCode | None = None
    reason: str | None = None  # the message for `reason_code`

    @property
    def is_usable(self) -> bool:
        return self.reason_code is None

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a row for each segment, with the columns of the CSV file."""
        import pandas as pd

        header, rows = tabulate_predictions(self.segments, self.model.label_type, self.model.names, has_spans=True)
        return pd.DataFrame(rows, columns=header)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write CSV (`.csv`), Audacity labels (`.txt`) or a page with playback (`.html`), by the suffix of `path`."""
        from sser_hpc.inference.timelines.outputs import write_timelines

        write_timelines([self], expand_path(path))
