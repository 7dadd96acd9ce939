"""The files that a step writes. Outputs are the only record that a step is done."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sser_hpc.cluster import claims
from sser_hpc.errors import UserError
from sser_hpc.features.cache import is_shard_intact
from sser_hpc.files import read_json, write_json
from sser_hpc.planning.plan import Plan, Step
from sser_hpc.spec.sampling import count_trials
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace import paths

MAX_RESTARTS_WITHOUT_PROGRESS = 5


def list_trial_directories(experiment_directory: Path) -> list[Path]:
    """Return the output directory of each trial in `experiment_directory`, published or not, in index order."""
    trial_files = experiment_directory.glob(f"{paths.TRIAL_PREFIX}*/{paths.TRIAL_FILE}")
    names = {file.parent.name.removesuffix(paths.PARTIAL_SUFFIX) for file in trial_files}
    return [experiment_directory / name for name in sorted(names, key=paths.get_trial_index)]


def read_trial_params(trial_directory: Path) -> dict[str, Any]:
    """Return the sampled parameters of the trial whose output is `trial_directory`, published or not."""
    return read_json(resolve_output_directory(trial_directory) / paths.TRIAL_FILE)["params"]


def resolve_output_directory(output: Path) -> Path:
    """Return `output` if it is published, or else its partial directory."""
    return output if output.exists() else claims.get_partial_directory(output)


def is_step_done(step: Step, spec: Spec) -> bool:
    """Return whether the output of `step`, a step of `spec`, is complete."""
    if step.kind == "shard":
        return is_shard_intact(step.output)
    if step.kind != "sweep":
        return (step.output / (paths.RUN_FILE if step.kind == "run" else paths.EXPLANATION_FILE)).exists()
    return sum(trial.exists() for trial in list_trial_directories(step.output.parent)) >= count_trials(spec)


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """Return the records of the metrics.jsonl in `directory`, without lines that a crash truncated."""
    try:
        lines = (directory / paths.METRICS_FILE).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in lines if line.startswith(b"{") and line.endswith(b"}")]


@contextmanager
def claim_output(output: Path, launch_directory: Path, is_finished: Callable[[], bool]) -> Iterator[Path | None]:
    """Lock `output` for the launch in `launch_directory`, yield its partial directory, and publish it on success.

    Yields None if `is_finished` returns true.
    """
    if is_finished():
        yield None
        return
    with claims.acquire_claim(output, launch_directory.name) as partial_directory:
        if is_finished():
            shutil.rmtree(partial_directory, ignore_errors=True)
            yield None
            return
        check_restart_limit(output, launch_directory, list(partial_directory.glob(paths.CHECKPOINT_PATTERN)))
        yield partial_directory
        if is_finished():  # a network file system can be slow to show another job's output
            shutil.rmtree(partial_directory, ignore_errors=True)
        else:
            claims.publish_output(output)


def produce_output(
    output: Path, launch_directory: Path, is_finished: Callable[[], bool], write_output: Callable[[Path], None]
) -> None:
    """Call `write_output` on the partial directory of `output` and publish it, unless `is_finished` returns true."""
    with claim_output(output, launch_directory, is_finished) as partial_directory:
        if partial_directory:
            write_output(partial_directory)


def check_restart_limit(output: Path, launch_directory: Path, progress_files: list[Path]) -> None:
    """Raise UserError if the step of `output` restarted too often since any of `progress_files` was modified."""
    last_progress_time = max((file.stat().st_mtime for file in progress_files), default=0.0)
    restart_count = claims.count_deaths_since(output, launch_directory.name, last_progress_time)
    if restart_count >= MAX_RESTARTS_WITHOUT_PROGRESS:
        raise UserError(
            f"Step {output.name} restarted {restart_count} times without progress. "
            "Unless the logs report a stall, increase its time limit: "
            "resources.train.minutes, or resources.extract.minutes for a shard."
        )


def get_failure_file(launch_directory: Path, output: Path) -> Path:
    """Return the file in `launch_directory` that records why `output` failed."""
    return paths.get_failure_file(launch_directory, output.name)


def record_failure(launch_directory: Path, output: Path, cause: str, attempt: str = "") -> None:
    """Record in `launch_directory` that `output` failed with `cause` during `attempt`."""
    file = get_failure_file(launch_directory, output)
    file.parent.mkdir(exist_ok=True)
    write_json(file, {"cause": cause, "attempt": attempt})


def read_failures(plan: Plan) -> dict[str, str]:
    """Return the causes of the failures in the launch of `plan`, by output name."""
    records = {file.stem: read_json(file) for file in (plan.launch / paths.FAILURES_DIRECTORY).glob("[!.]*.json")}
    return {name: record["cause"] for name, record in records.items() if record}
