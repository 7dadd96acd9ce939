"""TensorBoard event files, which mirror a run's metrics.jsonl while it trains.

tensorboardX's `SummaryWriter` starts a thread and a multiprocessing queue for each run, and stores the time and the
host name. Its `RecordWriter` does none of that.
"""

import re
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from sser_hpc.planning.step_outputs import read_metrics
from sser_hpc.training.stack_scheduler import map_reports
from sser_hpc.workspace import paths
from sser_hpc.workspace.metrics_log import select_visible_metrics

_FLUSH_INTERVAL_SECONDS = 5.0  # a flush calls fsync
_MAX_LABEL_LENGTH = 60  # characters, of up to 4 bytes each


class _EventFile:
    """One process's event file of a run. It supersedes that of any earlier attempt."""

    def __init__(self, event_directory: Path, run_directory: Path, is_private: bool) -> None:
        self._event_directory = event_directory
        self._run_directory = run_directory
        self._is_private = is_private
        self._writer: RecordWriter | None = None
        self._start_time = 0.0  # the Unix time that corresponds to `seconds` = 0 in metrics.jsonl
        self._last_flush_time = time.monotonic()

    def append(self, record: dict[str, Any]) -> dict[str, Any]:
        """Write and return `record`, the latest line of the run's metrics.jsonl."""
        if self._writer is None:
            self._start_time = time.time() - record["seconds"]
            self._writer = self._create_writer(record["step"])
        self._writer.write(self._serialize_record(record))
        if record["step"] == record["steps"] or time.monotonic() - self._last_flush_time >= _FLUSH_INTERVAL_SECONDS:
            self._writer.flush()
            self._last_flush_time = time.monotonic()
        return record

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _create_writer(self, first_step: int) -> RecordWriter:
        """Start a file with the lines of metrics.jsonl before `first_step`: a killed attempt's file may lack some."""
        self._event_directory.mkdir(parents=True, exist_ok=True)
        earlier_files = sorted(self._event_directory.glob(f"{paths.EVENT_FILE_PREFIX}{'[0-9]' * 6}"))
        index = int(earlier_files[-1].name.removeprefix(paths.EVENT_FILE_PREFIX)) + 1 if earlier_files else 0
        writer = RecordWriter(str(self._event_directory / f"{paths.EVENT_FILE_PREFIX}{index:06}"))
        wall_time = self._get_wall_time(0)
        writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
        # This makes TensorBoard discard the points of earlier files. Deleting one would stop a running TensorBoard.
        writer.write(Event(wall_time=wall_time, session_log=SessionLog(status=SessionLog.START)).SerializeToString())
        for record in read_metrics(self._run_directory):
            if record["step"] < first_step:
                writer.write(self._serialize_record(record))
        return writer

    def _get_wall_time(self, training_seconds: float) -> float:
        """A private run stores no time, since the duration of a round depends on the clients' clip counts."""
        return 0.0 if self._is_private else self._start_time + training_seconds

    def _serialize_record(self, record: dict[str, Any]) -> bytes:
        metrics = select_visible_metrics(record, is_private=self._is_private)
        summary = Summary(value=[Summary.Value(tag=key, simple_value=value) for key, value in metrics.items()])
        event = Event(wall_time=self._get_wall_time(record["seconds"]), step=record["step"], summary=summary)
        return event.SerializeToString()


def write_events(
    training: Generator[Any, None, None], output: Path, label: str = "", *, is_private: bool
) -> Generator[Any, None, None]:
    """Yield the items of `training`, and write each of its metrics.jsonl lines as a TensorBoard event.

    Args:
        training: The generator that trains a run or trial.
        output: The directory that it publishes. The events are outside it, so their path survives its renaming.
        label: The start of the run's name in TensorBoard, which ends with the name of `output`.
        is_private: Whether to omit times, and every metric that the privacy guarantee does not allow.
    """
    label_words = re.findall(r"[\w.+=]+", label[:_MAX_LABEL_LENGTH])
    event_directory = output.parent / paths.EVENTS_DIRECTORY / "-".join([*label_words, output.name])
    with closing(_EventFile(event_directory, paths.get_partial_directory(output), is_private)) as event_file:
        yield from map_reports(training, event_file.append)
