"""Records of the resources that jobs requested and used."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from sser_hpc.files import write_bytes
from sser_hpc.workspace import paths

USAGE_FORMAT = 1


@dataclass(frozen=True)
class Allocation:
    """The resources of one SLURM job. A limit is None if it was not requested."""

    total_cpu_count: int  # as allocated, which may exceed the request
    total_gpu_count: int
    cpus_per_task: int  # as requested
    memory_gb: float | None  # of each task
    minutes: int | None


@dataclass(frozen=True)
class Measurement:
    """What a task and its descendant processes have used so far."""

    elapsed_seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory_gb: float | None = None
    gpu_utilization: float | None = None  # the mean fraction of time in which a kernel ran


@dataclass(frozen=True)
class TaskUsage:
    """The usage of one task in one attempt of a job. It is rewritten periodically, so a killed task leaves one too."""

    backend: str
    stage: str
    job_id: str  # `job_task` in an array, and the launch's name without SLURM
    restart_count: int
    rank: int
    gpu_count: int  # that the task can use
    allocation: Allocation | None  # None without SLURM
    outcome: Literal["unfinished", "succeeded", "failed"] = "unfinished"
    measurement: Measurement = Measurement()
    format: int = USAGE_FORMAT


@dataclass(frozen=True)
class StageUsage:
    """The usage of one stage, over all launches and attempts. None means not measured, or not requested."""

    stage: str
    attempt_count: int  # of jobs and array tasks, with each requeue
    cpu_hours: float
    allocated_cpu_hours: float | None
    gpu_hours: float
    gpu_utilization: float | None
    peak_memory_gb: float | None  # of one task
    requested_memory_gb: float | None  # by that task
    longest_seconds: float  # of one attempt
    requested_minutes: int | None  # by that attempt


@dataclass(frozen=True)
class Suggestion:
    """Advice about a request of `stage` that was far from its usage."""

    stage: str
    code: Literal["decrease_memory", "increase_memory", "decrease_cpus", "decrease_time", "low_gpu_utilization"]
    text: str


@dataclass(frozen=True)
class ExperimentUsage:
    """The usage of an experiment's launches."""

    stages: list[StageUsage]
    suggestions: list[Suggestion]
    unmeasured_attempt_count: int  # attempts that are known to have started, and left no record


@cache
def _get_adapter() -> TypeAdapter[TaskUsage]:
    return TypeAdapter(TaskUsage)


def write_task_usage(launch_directory: Path, usage: TaskUsage) -> None:
    """Write `usage` in `launch_directory`, replacing the earlier record of the same task and attempt."""
    directory = launch_directory / paths.USAGE_DIRECTORY
    directory.mkdir(exist_ok=True)
    file = directory / f"{usage.stage}-{usage.job_id}-{usage.restart_count}-{usage.rank}.json"
    write_bytes(file, json.dumps(asdict(usage)).encode(), flush=False)


def read_task_usages(launch_directory: Path) -> list[TaskUsage]:
    """Return the records in `launch_directory`, without any that is corrupt or has a later format."""
    usages = []
    files = (launch_directory / paths.USAGE_DIRECTORY).glob("*.json")
    for file in sorted(files):
        with suppress(OSError, ValueError):
            usages.append(_get_adapter().validate_json(file.read_bytes()))
    return [usage for usage in usages if usage.format <= USAGE_FORMAT]
