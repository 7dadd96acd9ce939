"""Totalling the usage records of an experiment's launches, and comparing them with the requests."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sser_hpc.execution import launch_state
from sser_hpc.execution.steps import finalize
from sser_hpc.report.messages import format_duration
from sser_hpc.workspace import paths
from sser_hpc.workspace.usage import Allocation, ExperimentUsage, StageUsage, Suggestion, TaskUsage, read_task_usages

_LOW_USAGE_FRACTION = 1 / 3
_HIGH_MEMORY_FRACTION = 0.9
_SAFETY_FACTOR = 1.5  # the ratio of a suggested request to the usage
_MIN_SUGGESTED_MEMORY_GB = 2
_MIN_EXCESS_MEMORY_GB = 2
_MIN_SECONDS_FOR_RATES = 60  # start-up dominates the CPU and GPU utilisation of a shorter job
_LOW_TIME_FRACTION = 0.1
_MIN_EXCESS_MINUTES = 60
_SBATCH_OPTIONS = {"memory_gb": "sbatch --mem-per-cpu", "cpus": "sbatch --cpus-per-task"}


@dataclass(frozen=True)
class _Attempt:
    """The tasks of one stage in one attempt of a job, which holds its whole allocation until the last task ends."""

    tasks: list[TaskUsage]

    @property
    def elapsed_seconds(self) -> float:
        return max(task.measurement.elapsed_seconds for task in self.tasks)

    @property
    def allocation(self) -> Allocation | None:
        return self.tasks[0].allocation

    @property
    def gpu_count(self) -> int:
        return self.allocation.total_gpu_count if self.allocation else self.tasks[0].gpu_count


def _group_attempts(tasks: Sequence[TaskUsage]) -> list[_Attempt]:
    attempts: dict[tuple[str, int], _Attempt] = {}
    for task in tasks:
        attempts.setdefault((task.job_id, task.restart_count), _Attempt([])).tasks.append(task)
    return list(attempts.values())


def _compute_gpu_utilization(attempts: Sequence[_Attempt]) -> float | None:
    """Return the mean over the measured tasks, weighted by GPU time. A GPU is idle once its task has ended."""
    busy_seconds = 0.0
    total_seconds = 0.0
    for attempt in attempts:
        for task in attempt.tasks:
            if task.measurement.gpu_utilization is not None:
                busy_seconds += task.gpu_count * task.measurement.elapsed_seconds * task.measurement.gpu_utilization
                total_seconds += task.gpu_count * attempt.elapsed_seconds
    return busy_seconds / total_seconds if total_seconds else None


def _summarize_stage(stage_name: str, attempts: Sequence[_Attempt]) -> StageUsage:
    tasks = [task for attempt in attempts for task in attempt.tasks]
    largest_task = max(tasks, key=lambda task: task.measurement.peak_memory_gb or 0)
    longest_attempt = max(attempts, key=lambda attempt: attempt.elapsed_seconds)
    allocated_cpu_seconds = [
        attempt.allocation.total_cpu_count * attempt.elapsed_seconds for attempt in attempts if attempt.allocation
    ]
    return StageUsage(
        stage=stage_name,
        attempt_count=len(attempts),
        cpu_hours=sum(task.measurement.cpu_seconds for task in tasks) / 3600,
        allocated_cpu_hours=sum(allocated_cpu_seconds) / 3600 if allocated_cpu_seconds else None,
        gpu_hours=sum(attempt.gpu_count * attempt.elapsed_seconds for attempt in attempts) / 3600,
        gpu_utilization=_compute_gpu_utilization(attempts),
        peak_memory_gb=largest_task.measurement.peak_memory_gb,
        requested_memory_gb=largest_task.allocation.memory_gb if largest_task.allocation else None,
        longest_seconds=longest_attempt.elapsed_seconds,
        requested_minutes=longest_attempt.allocation.minutes if longest_attempt.allocation else None,
    )


def _get_option_name(task: TaskUsage, key: str) -> str:
    """Return the option that sets the resource `key` for `task`."""
    if task.backend == "allocation":
        return _SBATCH_OPTIONS[key]
    return f"resources.{'extract' if task.stage == 'extract' else 'train'}.{key}"


def _suggest_decreases(tasks: Sequence[TaskUsage], request: Allocation, usage: StageUsage) -> Iterator[Suggestion]:
    """Yield a suggestion for each resource of `request` that far exceeds `usage`, the total of `tasks`."""
    task = tasks[0]
    if usage.peak_memory_gb and request.memory_gb:
        suggested_gb = max(_MIN_SUGGESTED_MEMORY_GB, math.ceil(_SAFETY_FACTOR * usage.peak_memory_gb))
        is_low = usage.peak_memory_gb < _LOW_USAGE_FRACTION * request.memory_gb
        if is_low and request.memory_gb - suggested_gb >= _MIN_EXCESS_MEMORY_GB:
            text = (
                f"The peak memory was {usage.peak_memory_gb:.1f} of {request.memory_gb:g} GB. "
                f"Decrease {_get_option_name(task, 'memory_gb')}, to about {suggested_gb} GB for each task."
            )
            if task.backend == "slurm" and usage.stage != "extract":
                text += " Features over a quarter of it are streamed."
            yield Suggestion(usage.stage, "decrease_memory", text)
    measurements = [task.measurement for task in tasks if task.measurement.elapsed_seconds >= _MIN_SECONDS_FOR_RATES]
    if measurements:
        busy_cpu_count = max(measurement.cpu_seconds / measurement.elapsed_seconds for measurement in measurements)
        suggested_count = max(1, math.ceil(_SAFETY_FACTOR * busy_cpu_count))
        if busy_cpu_count < _LOW_USAGE_FRACTION * request.cpus_per_task and suggested_count < request.cpus_per_task:
            text = (
                f"The busiest task used {busy_cpu_count:.1f} of {request.cpus_per_task} CPUs. "
                f"Decrease {_get_option_name(task, 'cpus')}, to about {suggested_count}."
            )
            yield Suggestion(usage.stage, "decrease_cpus", text)
    if measurements and usage.gpu_utilization is not None and usage.gpu_utilization < _LOW_USAGE_FRACTION:
        remedy = "Increase resources.train.stack_size, runs_per_gpu or clients_per_task, or set resources.train.gpus=0."
        if usage.stage == "extract":
            remedy = "Increase resources.extract.cpus, or set resources.extract.gpus=0."
        text = f"GPU utilisation was {usage.gpu_utilization:.0%}. {remedy}"
        yield Suggestion(usage.stage, "low_gpu_utilization", text)


def _suggest_changes(tasks: Sequence[TaskUsage], *, is_resumed: bool) -> Iterator[Suggestion]:
    """Yield suggestions from `tasks`, those of one stage in one launch. `is_resumed` if an earlier launch ran it."""
    task = tasks[0]
    request = task.allocation
    if request is None:
        return
    usage = _summarize_stage(task.stage, _group_attempts(tasks))
    if usage.peak_memory_gb and request.memory_gb and usage.peak_memory_gb > _HIGH_MEMORY_FRACTION * request.memory_gb:
        text = (
            f"The peak memory was {usage.peak_memory_gb:.1f} of {request.memory_gb:g} GB. Increase "
            f"{_get_option_name(task, 'memory_gb')}, to about {math.ceil(_SAFETY_FACTOR * usage.peak_memory_gb)} GB "
            "for each task."
        )
        yield Suggestion(task.stage, "increase_memory", text)
    last_restarts = _find_last_restarts(tasks)
    # A job that ended early may not have reached its peak.
    is_complete = all(task.outcome == "succeeded" for task in tasks if task.restart_count == last_restarts[task.job_id])
    # `explain`, and an allocation's `extract`, have the request of the training stage.
    has_own_request = task.stage.startswith("train") or (task.stage == "extract" and task.backend == "slurm")
    if not (is_complete and has_own_request):
        return
    yield from _suggest_decreases(tasks, request, usage)
    if request.minutes and not is_resumed and not any(last_restarts.values()):
        used_minutes = usage.longest_seconds / 60
        if used_minutes < _LOW_TIME_FRACTION * request.minutes and request.minutes - used_minutes > _MIN_EXCESS_MINUTES:
            text = (
                f"The longest job took {format_duration(usage.longest_seconds)} of "
                f"{format_duration(60 * request.minutes)}. Decrease {_get_option_name(task, 'minutes')}: "
                "a shorter job may start sooner."
            )
            yield Suggestion(task.stage, "decrease_time", text)


def _find_last_restarts(tasks: Sequence[TaskUsage]) -> dict[str, int]:
    """Return the largest restart count in `tasks`, by job id."""
    return {task.job_id: task.restart_count for task in sorted(tasks, key=lambda task: task.restart_count)}


def _count_unrecorded_jobs(launch: Path, tasks: Sequence[TaskUsage]) -> int:
    """Count the jobs and array tasks of `launch` that wrote a log, and none of the records `tasks`."""
    logs = launch / paths.LOGS_DIRECTORY
    if (logs / paths.LOCAL_LOG_FILE).exists():
        return 0 if tasks else 1
    started_job_ids = {file.name.removesuffix("_0_log.out") for file in logs.glob("*_0_log.out")}
    final_job_id = launch_state.read_job_ids(launch).get(finalize.JOB_NAME)
    return len(started_job_ids - {final_job_id, *(task.job_id for task in tasks)})


def summarize_usage(launches: Sequence[Path]) -> ExperimentUsage | None:
    """Return the usage of `launches`, oldest first, or None if none of them has a record."""
    tasks_by_launch = {launch: read_task_usages(launch) for launch in launches}
    all_tasks = [task for tasks in tasks_by_launch.values() for task in tasks]
    if not all_tasks:
        return None
    stages = []
    suggestions: list[Suggestion] = []
    for stage_name in sorted({task.stage for task in all_tasks}, key=lambda name: (name == "explain", name)):
        launch_tasks = [[task for task in tasks if task.stage == stage_name] for tasks in tasks_by_launch.values()]
        launch_tasks = [tasks for tasks in launch_tasks if tasks]
        stages.append(_summarize_stage(stage_name, [item for tasks in launch_tasks for item in _group_attempts(tasks)]))
        suggestions += _suggest_changes(launch_tasks[-1], is_resumed=len(launch_tasks) > 1)
    started_attempt_count = sum(restart_count + 1 for restart_count in _find_last_restarts(all_tasks).values())
    unmeasured_count = started_attempt_count - len(_group_attempts(all_tasks))
    unmeasured_count += sum(_count_unrecorded_jobs(launch, tasks) for launch, tasks in tasks_by_launch.items())
    return ExperimentUsage(stages, suggestions, unmeasured_count)
