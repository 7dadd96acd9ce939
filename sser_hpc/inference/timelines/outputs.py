"""Validating, naming and writing the output files of timelines. A file's suffix selects its format."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from sser_hpc.errors import UserError
from sser_hpc.files import strip_common_directory, write_bytes, write_csv
from sser_hpc.inference.prediction_table import tabulate_predictions
from sser_hpc.inference.timelines.existing_files import is_timeline_csv, is_timeline_labels, is_timeline_page
from sser_hpc.inference.timelines.labels import format_labels
from sser_hpc.inference.timelines.page import check_page_duration, write_page
from sser_hpc.inference.timelines.sources import AudioSource, FileSource, TimelineProgressCallback
from sser_hpc.inference.timelines.timeline import Timeline

NAME_PLACEHOLDER = "{name}"
_CSV_SUFFIX = ".csv"
_LABELS_SUFFIX = ".txt"
_PAGE_SUFFIX = ".html"
_RECOGNIZER_BY_SUFFIX = {
    _CSV_SUFFIX: is_timeline_csv,
    _LABELS_SUFFIX: is_timeline_labels,
    _PAGE_SUFFIX: is_timeline_page,
}


def expand_placeholder(pattern: Path, recording_paths: Sequence[Path]) -> list[Path]:
    """Return `pattern` for each of `recording_paths`, with `NAME_PLACEHOLDER` replaced by a unique name.

    That is the file's stem or, if two stems are equal, its path below the directory that contains them all.
    """
    names = [path.stem for path in recording_paths]
    if len(set(names)) < len(names):
        names = ["-".join(path.parts) for path in strip_common_directory(recording_paths)]
    if len(set(names)) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        raise UserError(f"{pattern}: two recordings would both have the name `{name}`. Predict them separately.")
    return [Path(str(pattern).replace(NAME_PLACEHOLDER, name)) for name in names]


def _identify_file(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def check_inputs_are_preserved(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise UserError if one of `output_paths` is one of `input_paths`, under any name."""
    input_by_id = {_identify_file(path): path for path in input_paths if path.exists()}
    for path in output_paths:
        if path.exists() and _identify_file(path) in input_by_id:
            raise UserError(f"{path} would overwrite the input {input_by_id[_identify_file(path)]}. Name another file.")


def _check_output_path(path: Path, recording_count: int) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Name a file, such as {path / NAME_PLACEHOLDER}{_PAGE_SUFFIX}.")
    if path.suffix.lower() not in _RECOGNIZER_BY_SUFFIX:
        raise UserError(
            f"{path}: name a file that ends in {_CSV_SUFFIX}, {_LABELS_SUFFIX} (Audacity labels) or {_PAGE_SUFFIX}."
        )
    if path.suffix.lower() == _LABELS_SUFFIX and recording_count > 1:
        raise UserError(
            f"{path}: a label file describes one recording, and there are {recording_count}. "
            f"Write one for each, as with --to {path.with_stem(NAME_PLACEHOLDER)}."
        )
    if path.exists() and path.stat().st_size and not _RECOGNIZER_BY_SUFFIX[path.suffix.lower()](path):
        raise UserError(f"{path} already exists, and is not a timeline's output. Name another file, or delete it.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"Cannot write {path}: {directory} is not a writable directory.")


def is_page(path: Path) -> bool:
    """Return whether the suffix of `path` selects the HTML page."""
    return path.suffix.lower() == _PAGE_SUFFIX


def check_planned_output(path: Path, sources: Sequence[AudioSource]) -> None:
    """Raise UserError, before any prediction, if the timelines of `sources` could not be written to `path`."""
    _check_output_path(path, len(sources))
    if is_page(path):
        check_page_duration(path, sum(source.estimate_seconds() or 0.0 for source in sources))


def write_timelines(
    timelines: Sequence[Timeline], path: Path, on_progress: TimelineProgressCallback | None = None
) -> None:
    """Write `timelines`, which are of one model, to `path` atomically, in the format that its suffix selects."""
    sources = [timeline.source for timeline in timelines]
    check_inputs_are_preserved([path], [source.path for source in sources if isinstance(source, FileSource)])
    _check_output_path(path, len(timelines))
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_page(path):
        write_page(timelines, path, on_progress)
    elif path.suffix.lower() == _LABELS_SUFFIX:
        write_bytes(path, format_labels(timelines[0]).encode(errors="replace"))
    else:
        model = timelines[0].model
        segments = [segment for timeline in timelines for segment in timeline.segments]
        write_csv(path, *tabulate_predictions(segments, model.label_type, model.names, has_spans=True))
