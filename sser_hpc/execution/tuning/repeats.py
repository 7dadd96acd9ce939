"""A trial that spans several seeds or validation folds: its repeats train in lockstep, and it reports their mean."""

import json
import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

from sser_hpc.execution.averaging import write_average
from sser_hpc.files import write_bytes
from sser_hpc.planning.step_outputs import read_metrics
from sser_hpc.training.network_run import StepRequest
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import (
    RepeatRecord,
    RunRecord,
    RunStatus,
    SplitSpeakers,
    read_run_record,
    write_run_record,
)

Line = dict[str, Any]  # of metrics.jsonl
_AVERAGED_METRICS = ("objective", "validation_uar", "validation_score", "target_information", "seconds")
_SHARED_FIELDS = ("method", "label_type", "primary_metric", "classes", "device", "gpu", "job", "versions")


class Repeat:
    """One run of a trial. `generator` is that of `perform_run`, and is not started if the run has already ended."""

    def __init__(self, directory: Path, params: Mapping[str, Any], generator: Generator[Any, None, None]) -> None:
        self.directory = directory
        self.params = params
        self.generator = generator
        self.lines = {line["step"]: line for line in read_metrics(directory)}
        self.record = read_run_record(directory)
        self.reported_step = math.inf if self.record else -1

    def resume(self) -> StepRequest | None:
        """Run the generator to its next item, and return that item if it is a request."""
        item = next(self.generator, None)
        if isinstance(item, StepRequest):
            return item
        if item is None:
            self.record = read_run_record(self.directory)
            self.reported_step = math.inf
        else:
            self.lines[item["step"]] = item
            self.reported_step = item["step"]
        return None


def _average_lines(lines: Sequence[Line]) -> Line:
    """Average the numeric fields. Repeats run concurrently, so `seconds` is the largest of theirs."""
    keys = [key for key in lines[0] if all(isinstance(line.get(key), int | float) for line in lines)]
    means = {key: fmean(line[key] for line in lines) for key in keys}
    return means | {key: max(line[key] for line in lines) for key in ("step", "steps", "seconds") if key in keys}


def _find_failed_repeat(repeats: Sequence[Repeat]) -> Repeat | None:
    return next((repeat for repeat in repeats if repeat.record and not repeat.record.is_done), None)


def _train_in_lockstep(log_file: Path, repeats: Sequence[Repeat]) -> Generator[Line | StepRequest, None, None]:
    """Resume only the repeats that have reported least, so that none trains past a check that may prune the trial."""
    logged_step: float = -1
    while logged_step < math.inf and not _find_failed_repeat(repeats):
        common_step = min(repeat.reported_step for repeat in repeats)
        if common_step > logged_step:
            steps = [step for step in sorted(repeats[0].lines) if logged_step < step <= common_step]
            steps = [step for step in steps if all(step in repeat.lines for repeat in repeats)]
            lines = [_average_lines([repeat.lines[step] for repeat in repeats]) for step in steps]
            with log_file.open("w" if logged_step < 0 else "a") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
            if logged_step >= 0:  # the first report may only replay earlier work
                log_file.with_name(paths.REPEAT_PROGRESS_MARKER).touch()
            logged_step = common_step
            yield from lines[-1:]  # any earlier ones were reported before an interruption
            continue
        requests = [repeat.resume() for repeat in repeats if repeat.reported_step == common_step]
        runs = [run for request in requests if request for run in request.runs]
        if runs:
            yield StepRequest(sorted(runs, key=lambda run: run.step))


def _merge_speakers(records: Sequence[RunRecord]) -> SplitSpeakers:
    merged: dict[str, dict[str, list[str]]] = {}
    for record in records:
        for split, corpora in record.protocol.speakers:
            split_speakers = merged.setdefault(split, {})
            split_speakers |= {
                corpus: sorted({*split_speakers.get(corpus, ()), *speakers}) for corpus, speakers in corpora.items()
            }
    return SplitSpeakers(**merged)


def _summarize_repeats(directory: Path, repeats: Sequence[Repeat]) -> RunRecord:
    """Write the averaged outputs of `repeats` in `directory`, and return the trial's record."""
    failed_repeat = _find_failed_repeat(repeats)
    if failed_repeat and failed_repeat.record:
        return failed_repeat.record.replace(error=f"{failed_repeat.record.error} ({failed_repeat.directory.name})")
    records = [repeat.record for repeat in repeats if repeat.record]
    repeat_metrics = [{name: getattr(record, name) for name in _AVERAGED_METRICS} for record in records]
    write_bytes(directory / paths.EXCLUDED_CLIPS_FILE, (repeats[0].directory / paths.EXCLUDED_CLIPS_FILE).read_bytes())
    warnings = {
        text: code for record in records for text, code in zip(record.warnings, record.warning_codes, strict=True)
    }
    scores, temperature = write_average(directory, [repeat.directory for repeat in repeats])
    return RunRecord(
        status=RunStatus.DONE,
        **{field: getattr(records[0], field) for field in _SHARED_FIELDS},
        protocol=records[0].protocol.replace(speakers=_merge_speakers(records)),
        scores=scores,
        temperature=temperature,
        **(dict.fromkeys(_AVERAGED_METRICS) | _average_lines(repeat_metrics)),
        warnings=list(warnings),
        warning_codes=list(warnings.values()),
        repeats=[
            RepeatRecord(id=repeat.directory.name, params=dict(repeat.params), scores=record.scores, **values)
            for repeat, record, values in zip(repeats, records, repeat_metrics, strict=True)
        ],
    )


def perform_repeats(directory: Path, repeats: Sequence[Repeat]) -> Generator[Line | StepRequest, None, None]:
    """Train the `repeats` of the trial in `directory`, as `perform_run` does a run. It fails if any repeat does."""
    with ExitStack() as stack:
        for repeat in repeats:
            stack.enter_context(closing(repeat.generator))
        yield from _train_in_lockstep(directory / paths.METRICS_FILE, repeats)
    write_run_record(directory, _summarize_repeats(directory, repeats))
