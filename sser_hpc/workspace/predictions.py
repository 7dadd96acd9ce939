"""The reader and writer of predictions.csv."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from sser_hpc.files import unescape_csv_cell, write_csv

if TYPE_CHECKING:
    from sser_hpc.corpora.clips import Clip
    from sser_hpc.label_types.base import Cells, LabelType

# Only classes have `label` and `predicted`. The label type's columns follow these, and then the manifest's others.
CLIP_COLUMNS = ("path", "corpus", "speaker", "label", "predicted", "start", "end")
SCORE_NAME_COLUMN = "scored_as"  # only where a corpus has several test sets


@dataclass(frozen=True)
class ClipPrediction:
    """One row to write. `cells` has the label and the prediction, as their label type formats them."""

    path: str
    corpus: str
    speaker: str
    start: float | None
    end: float | None
    cells: "Cells"
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class PredictionTable:
    """The cells of a predictions.csv, without the escaping for spreadsheets."""

    header: list[str]
    rows: list[list[str]]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        return {name: [row[index] for row in self.rows] for index, name in enumerate(self.header)}

    @property
    def score_names(self) -> list[str]:
        """Each row's key in a run's `scores`."""
        return self.columns.get(SCORE_NAME_COLUMN, self.columns["corpus"])

    def get_column(self, name: str) -> list[str]:
        """Return each row's cell in the column `name`."""
        return self.columns[name]

    def get_predictions(self, label_type: "LabelType", names: Sequence[str]) -> list[list[float]]:
        """Return each row's probabilities or values, in the order of `names`."""
        indices = [self.header.index(column) for column in label_type.get_prediction_columns(names)]
        return [[float(row[index]) for index in indices] for row in self.rows]


def get_reserved_columns(label_type: "LabelType", names: Sequence[str]) -> list[str]:
    """Return, in order, every column that is not metadata, for a model with the outputs `names`."""
    return [
        *CLIP_COLUMNS,
        *label_type.get_prediction_columns(names),
        *label_type.get_label_columns(names),
        SCORE_NAME_COLUMN,
    ]


def get_row_key(clip: "Clip | ClipPrediction") -> tuple[str, str, float]:
    """Return the key that sorts `clip` among the rows of predictions.csv."""
    return clip.corpus, clip.path, clip.start or 0


def write_predictions(
    file: Path, label_type: "LabelType", names: Sequence[str], predictions: Iterable[ClipPrediction]
) -> None:
    """Write `predictions` of the outputs `names` to `file`, sorted by corpus, path and start."""
    rows = sorted(predictions, key=get_row_key)
    reserved_columns = get_reserved_columns(label_type, names)
    used_columns = {"path", "corpus", "speaker", "start", "end", *label_type.get_prediction_columns(names)}
    used_columns.update(("label", "predicted") if label_type.has_classes else (), *(row.cells for row in rows))
    columns = [column for column in reserved_columns if column in used_columns]
    metadata_columns = sorted({column for row in rows for column in row.metadata} - set(reserved_columns))

    def format_row(row: ClipPrediction) -> list[object]:
        cells = vars(row) | row.cells
        return [*map(cells.get, columns), *map(row.metadata.get, metadata_columns)]

    write_csv(file, columns + metadata_columns, map(format_row, rows))


def _read_escaped_rows(file: Path) -> tuple[list[list[str]], bool]:
    """Return the header and rows of `file`, and whether any cell may be escaped."""
    text = file.read_bytes().decode(errors="surrogateescape")
    return list(csv.reader(io.StringIO(text, newline=""))), "'" in text


def read_predictions(file: Path) -> PredictionTable:
    """Read the predictions.csv `file`."""
    rows, has_escapes = _read_escaped_rows(file)
    if has_escapes:  # a large grid has millions of cells, and nearly always none is escaped
        rows = [[unescape_csv_cell(cell) for cell in row] for row in rows]
    return PredictionTable(rows[0], rows[1:])


def copy_predictions(source: Path, destination: Path, changes: Iterable["Cells"]) -> None:
    """Write the predictions.csv `source` to `destination`, with the cells in `changes`, which has an item per row."""
    escaped_header, *rows = _read_escaped_rows(source)[0]
    header = list(map(unescape_csv_cell, escaped_header))

    def format_row(row: Sequence[str], row_changes: "Cells") -> Iterable[str | float]:
        # Text that starts with a minus is escaped. A negative number is not, and must stay a number.
        cells = (float(cell) if cell.startswith("-") else unescape_csv_cell(cell) for cell in row)
        return [row_changes.get(column, cell) for column, cell in zip(header, cells, strict=True)]

    write_csv(destination, header, [list(format_row(*pair)) for pair in zip(rows, changes, strict=True)])


def replace_clip_paths(file: Path, new_paths: Mapping[str, str]) -> None:
    """Map the `path` column of `file` through `new_paths`. The file is replaced, so its hard links do not change."""
    old_paths = read_predictions(file).get_column("path")
    copy_predictions(file, file, ({"path": new_paths.get(path, path)} for path in old_paths))
