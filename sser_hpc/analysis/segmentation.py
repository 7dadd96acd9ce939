"""Listing the speech segments of long recordings in a manifest."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sser_hpc.analysis.survey import create_decoding_pool
from sser_hpc.corpora.readers.layout import list_audio_files
from sser_hpc.corpora.readers.rows import resolve_audio_path
from sser_hpc.errors import AudioError, UserError
from sser_hpc.features.speech.detection import NO_SPEECH
from sser_hpc.features.speech.segmenter import check_max_seconds, segment_file
from sser_hpc.features.speech.streams import count_channels
from sser_hpc.files import expand_path, write_csv
from sser_hpc.reasons import ExclusionCode, ExclusionReason

_INVALID_NAME = ExclusionReason(
    ExclusionCode.UNRECOGNIZED_PATH,
    "a manifest cannot hold a path with a backslash, a line break, a trailing space or invalid UTF-8: rename it",
)


class Span(NamedTuple):
    """The position of a speech segment. Times are in seconds."""

    start: float
    end: float
    channel: int | None


@dataclass(frozen=True)
class SegmentedRecording:
    """The `spans` of speech in the file at the absolute `path`, or the `reason` why it has none."""

    path: Path
    spans: list[Span] = field(default_factory=list)
    reason: ExclusionReason | None = None


def _list_recordings(input_paths: Iterable[Path]) -> list[Path]:
    """Return the absolute paths of the files in `input_paths` and under its directories, each once."""
    files: list[Path] = []
    for path in map(expand_path, input_paths):
        if not path.exists():
            raise UserError(f"There is no file or directory {path}.")
        files += map(Path, list_audio_files(path)) if path.is_dir() else [path]
    return list(dict.fromkeys(file.parent.resolve() / file.name for file in files))


def _format_path_cell(path: Path, manifest_path: Path) -> str:
    """Return `path` relative to the directory of `manifest_path` if it is under that directory, and else absolute."""
    directory = manifest_path.resolve().parent
    if not path.is_relative_to(directory):
        return str(path)
    cell = str(path.relative_to(directory))
    return cell if cell[0].isalnum() and cell[1:2] != ":" else f"./{cell}"  # not a formula, a home or a drive


def _is_representable(path: Path, manifest_path: Path) -> bool:
    cell = _format_path_cell(path, manifest_path)
    read_cell = cell.encode(errors="replace").decode().splitlines()[0].strip()
    return resolve_audio_path(str(manifest_path.resolve().parent), read_cell) == str(path)


def _segment_recording(path: Path, manifest_path: Path, split_channels: bool, max_seconds: float) -> SegmentedRecording:
    if not _is_representable(path, manifest_path):
        return SegmentedRecording(path, reason=_INVALID_NAME)
    try:
        channels: Sequence[int | None] = range(count_channels(path)) if split_channels else [None]
        spans = [
            Span(segment.start, segment.end, channel)
            for channel in channels
            for segment in segment_file(path, channel=channel, max_seconds=max_seconds)
        ]
    except AudioError as error:
        return SegmentedRecording(path, reason=error.reason)
    return SegmentedRecording(path, sorted(spans), None if spans else NO_SPEECH)


def _check_manifest_path(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise UserError(f"{path}: name a manifest that ends in .csv.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists, and may hold labels. Name another file, or delete it.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write {path}: {path.parent} is not a writable directory.")


def segment_recordings(
    input_paths: Iterable[Path], manifest_path: Path, split_channels: bool, max_seconds: float
) -> Iterator[SegmentedRecording]:
    """Yield the segments of each file in `input_paths` or under its directories, for the new file `manifest_path`.

    With `split_channels`, each channel is segmented separately. No segment exceeds `max_seconds`.
    """
    check_max_seconds(max_seconds)
    _check_manifest_path(manifest_path)
    files = _list_recordings(input_paths)
    segment_recording = partial(
        _segment_recording, manifest_path=manifest_path, split_channels=split_channels, max_seconds=max_seconds
    )
    with create_decoding_pool(len(files)) as pool:
        yield from pool.map(segment_recording, files)


def write_segment_manifest(path: Path, recordings: Sequence[SegmentedRecording]) -> None:
    """Write a row for each segment of `recordings` to the new file `path`, with an empty speaker and label."""
    _check_manifest_path(path)  # again, since segmenting may have taken hours
    rows = [
        [_format_path_cell(recording.path, path), f"{span.start:.3f}", f"{span.end:.3f}", span.channel]
        for recording in recordings
        for span in recording.spans
    ]
    if not rows:
        raise UserError(f"No recording has a speech segment, so {path} was not written.")
    columns = ["path", "start", "end"] if rows[0][-1] is None else ["path", "start", "end", "channel"]
    write_csv(path, [*columns, "speaker", "label"], ([*row[: len(columns)], "", ""] for row in rows))
