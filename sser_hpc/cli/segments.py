"""The part of `predict --segments` that shows progress and writes files."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from sser_hpc.cli.model_options import print_excluded_clip
from sser_hpc.cli.terminal import print_diagnostic
from sser_hpc.errors import UserError
from sser_hpc.files import expand_path
from sser_hpc.inference.model import Model
from sser_hpc.inference.timelines import outputs
from sser_hpc.inference.timelines.prediction import iterate_timelines
from sser_hpc.inference.timelines.recordings import Recording
from sser_hpc.inference.timelines.sources import TimelineProgress, TimelineProgressCallback
from sser_hpc.inference.timelines.timeline import Timeline


@contextmanager
def _show_progress(recordings: Sequence[Recording]) -> Iterator[TimelineProgressCallback | None]:
    """Yield a callback that draws a progress bar on stderr, or None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    number_by_path = {recording.path: number for number, recording in enumerate(recordings, 1)}
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as display:
        task_id = display.add_task("", total=None)

        def update_display(progress: TimelineProgress) -> None:
            description = f"{progress.stage.capitalize()} recording {number_by_path[progress.path]}/{len(recordings)}"
            if progress.channel is not None:
                description += f", channel {progress.channel}"
            if description != display.tasks[0].description:
                display.reset(task_id, description=description)
            display.update(task_id, completed=progress.seconds, total=progress.total_seconds)

        yield update_display


def _plan_outputs(
    patterns: Sequence[Path], recordings: Sequence[Recording], input_paths: Sequence[Path]
) -> dict[Path, range]:
    """Return each file that the values `patterns` of --to name, with the indices of the `recordings` that it holds."""
    recording_paths = [Path(str(recording.path)).absolute() for recording in recordings]
    indices_by_file: dict[Path, range] = {}
    for pattern in map(expand_path, patterns):
        if outputs.NAME_PLACEHOLDER in str(pattern):
            files = outputs.expand_placeholder(pattern, recording_paths)
            planned_files = [(file, range(index, index + 1)) for index, file in enumerate(files)]
        else:
            planned_files = [(pattern, range(len(recordings)))]
        for file, indices in planned_files:
            if indices_by_file.setdefault(file, indices) != indices:
                raise UserError(f"Two values of --to both name {file}, for different recordings. Change one of them.")
    outputs.check_inputs_are_preserved(indices_by_file, [*map(expand_path, input_paths), *recording_paths])
    for file, indices in indices_by_file.items():
        outputs.check_planned_output(file, [recordings[index].source for index in indices])
    return indices_by_file


def _print_exclusions(timeline: Timeline) -> None:
    for segment in timeline.excluded_segments:
        print_excluded_clip(f"{timeline.path}, {segment.start} to {segment.end} s", segment.reason)
    if not timeline.is_usable:
        print_excluded_clip(timeline.path, timeline.reason)


def predict_and_write_timelines(
    model: Model,
    recordings: Sequence[Recording],
    input_paths: Sequence[Path],
    output_patterns: Sequence[Path],
    split_channels: bool,
) -> list[Timeline]:
    """Return the timelines of `recordings`. Each file of `output_patterns` is written once its recordings are done.

    No file replaces one of `input_paths` or a recording, and none is written for only unreadable recordings.
    """
    indices_by_file = _plan_outputs(output_patterns, recordings, input_paths)
    files_by_last_index: dict[int, list[Path]] = {}
    for file in sorted(indices_by_file, key=outputs.is_page):  # pages last: they may be refused
        files_by_last_index.setdefault(indices_by_file[file][-1], []).append(file)
    os.umask(0o077)  # a page contains the recording
    timelines: list[Timeline] = []
    with _show_progress(recordings) as on_progress:
        for timeline in iterate_timelines(model, recordings, split_channels=split_channels, on_progress=on_progress):
            _print_exclusions(timeline)
            timelines.append(timeline)
            for file in files_by_last_index.get(len(timelines) - 1, []):
                file_timelines = [timelines[index] for index in indices_by_file[file]]
                if any(file_timeline.duration for file_timeline in file_timelines):
                    outputs.write_timelines(file_timelines, file, on_progress)
                    print_diagnostic(f"Wrote {file}")
    return timelines
