"""Reading the predictions.csv of several seeds and folds into `Outcomes`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sser_hpc.label_types import LabelType
from sser_hpc.label_types.calibration import compute_bin_sums
from sser_hpc.report.outcomes import OUTCOME_TYPES, Outcomes
from sser_hpc.workspace.predictions import PredictionTable, get_reserved_columns, read_predictions
from sser_hpc.workspace.scores import Metric


@dataclass
class _ScoredClips:
    """The distinct clips of one corpus or test set, with their sums in each run."""

    indices: dict[tuple[object, ...], int] = field(default_factory=dict)  # by clip key
    rows: list[dict[str, str]] = field(default_factory=list)  # of the first predictions.csv that has each clip
    runs: list[tuple[int, list[int], np.ndarray]] = field(default_factory=list)  # seed index, clip indices, sums
    bin_sums: dict[int, np.ndarray] = field(default_factory=dict)  # of confidences, by seed index

    def add_run(self, seed_index: int, table: PredictionTable, row_indices: list[int], clip_sums: np.ndarray) -> None:
        clip_indices = []
        for key, row_index in zip(_generate_clip_keys(table, row_indices), row_indices, strict=True):
            if key not in self.indices:
                self.indices[key] = len(self.rows)
                self.rows.append(dict(zip(table.header, table.rows[row_index], strict=True)))
            clip_indices.append(self.indices[key])
        self.runs.append((seed_index, clip_indices, clip_sums[row_indices]))

    def add_confidences(
        self, seed_index: int, table: PredictionTable, row_indices: list[int], label_type: LabelType
    ) -> None:
        predicted, labels = ([table.columns[name][index] for index in row_indices] for name in ("predicted", "label"))
        headers = label_type.get_prediction_columns(predicted)
        cells = [table.columns[header][index] for header, index in zip(headers, row_indices, strict=True)]
        bin_sums = compute_bin_sums(np.array(cells, float), np.array(predicted) == np.array(labels))
        self.bin_sums[seed_index] = self.bin_sums.get(seed_index, 0) + bin_sums

    def average_runs(self, seed_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each clip's sums averaged over all runs, and over those of each seed that has every fold."""
        sums = np.zeros((seed_count, len(self.rows), *self.runs[0][2].shape[1:]))
        run_counts = np.zeros((seed_count, len(self.rows), 1, 1))
        for seed_index, clip_indices, clip_sums in self.runs:
            sums[seed_index, clip_indices] += clip_sums
            run_counts[seed_index, clip_indices] += 1
        has_every_fold = (run_counts == run_counts.max(axis=0)).all(axis=(1, 2, 3))
        return sums.sum(axis=0) / run_counts.sum(axis=0), sums[has_every_fold] / run_counts[has_every_fold]


def _generate_clip_keys(table: PredictionTable, row_indices: Sequence[int]) -> Iterator[tuple[object, ...]]:
    """A corpus may move between runs, so a key is a path's suffix and its occurrence number among equal suffixes."""
    other_columns = [table.columns[name] for name in ("speaker", "label", "start", "end") if name in table.columns]
    other_cells = list(zip(*other_columns, strict=True))
    occurrence_counts = Counter[tuple[str, ...]]()
    for index in row_indices:
        identity = *table.columns["path"][index].split("/")[-3:], *other_cells[index]
        occurrence_counts[identity] += 1
        yield identity, occurrence_counts[identity]


def read_outcomes(
    files: Sequence[Path],
    label_type: LabelType,
    metric: Metric,
    classes: Sequence[str],
    seeds: Sequence[int | None] | None = None,
) -> dict[str, Outcomes]:
    """Read the predictions.csv `files` of one variant, by corpus or test set.

    Args:
        files: One for each seed and fold.
        label_type: That of the runs.
        metric: Their primary metric.
        classes: All of their classes or dimensions.
        seeds: Each file's seed. Default: the same for all.
    """
    seeds = seeds or [None] * len(files)
    seed_indices = {seed: index for index, seed in enumerate(dict.fromkeys(seeds))}
    clips_by_name: dict[str, _ScoredClips] = {}
    for file, seed in zip(files, seeds, strict=True):
        table = read_predictions(file)
        clip_sums = label_type.read_clip_sums(table.columns, classes)
        score_names = table.score_names
        row_indices: dict[str, list[int]] = {}
        for index in np.flatnonzero(clip_sums.any(axis=(1, 2))).tolist():
            row_indices.setdefault(score_names[index], []).append(index)
        for name, indices in row_indices.items():
            clips = clips_by_name.setdefault(name, _ScoredClips())
            clips.add_run(seed_indices[seed], table, indices, clip_sums)
            if label_type.has_classes:
                clips.add_confidences(seed_indices[seed], table, indices, label_type)
    reserved_columns = set(get_reserved_columns(label_type, classes)) - {"speaker"}
    outcomes = {}
    for name, clips in sorted(clips_by_name.items()):
        column_names = [column for column in clips.rows[0] if column not in reserved_columns]
        columns = {column: np.array([row.get(column, "") for row in clips.rows]) for column in column_names}
        mean_sums, seed_sums = clips.average_runs(len(seed_indices))
        seed_bin_sums = np.stack(list(clips.bin_sums.values())) if clips.bin_sums else None
        outcomes[name] = OUTCOME_TYPES[label_type.name](
            label_type, metric, list(classes), mean_sums, columns, seed_sums, seed_bin_sums=seed_bin_sums
        )
    return outcomes
