"""The heartbeat files of a launch: one for each worker process, and one for the task that supervises them."""

import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from sser_hpc.cluster import claims
from sser_hpc.cluster.heartbeat import read_heartbeat_file, start_heartbeats
from sser_hpc.cluster.machine import ProcessIdentity
from sser_hpc.files import compute_key
from sser_hpc.planning.plan import Plan
from sser_hpc.report.messages import format_duration
from sser_hpc.workspace import paths

_MAX_WARNING_SECONDS = 60.0
_LONG_TIMEOUT_FACTOR = 6


@dataclass(frozen=True)
class StallTimeouts:
    """The durations that follow from `resources.stall_minutes`."""

    interval_seconds: float  # between heartbeats
    warning_seconds: float  # until `status` shows a stall
    timeout_seconds: float
    long_timeout_seconds: float  # for a process that may still be working

    @classmethod
    def from_plan(cls, plan: Plan) -> "StallTimeouts":
        """Return the durations for the spec of `plan`."""
        timeout_seconds = 60 * plan.spec.resources.stall_minutes
        warning_seconds = min(_MAX_WARNING_SECONDS, timeout_seconds / 2)
        return cls(warning_seconds / 6, warning_seconds, timeout_seconds, _LONG_TIMEOUT_FACTOR * timeout_seconds)


@dataclass(frozen=True)
class TaskHeartbeat:
    """The content of a task's heartbeat file."""

    attempt: str
    sequence_number: int = 0
    output_names: list[str] = field(default_factory=list)  # of its running steps
    notices: dict[str, str] = field(default_factory=dict)  # descriptions of stalls, by output name
    remaining_seconds: float = 0.0  # until the first of those stalls times out
    blocked_seconds: float = 0.0  # how long its worker has been in its current wait for another task
    has_ended: bool = False  # if it has `notices`, they are why its job was requeued


def get_process_heartbeat_file(plan: Plan, pid: int) -> Path:
    """Return the heartbeat file in the launch of `plan` of the process `pid` on this host."""
    current = ProcessIdentity.get_current()
    process_key = compute_key(current.host, current.job, current.restart, pid)
    return paths.get_process_heartbeat_file(plan.launch, process_key)


def start_worker_heartbeats(plan: Plan) -> None:
    """Send the heartbeats of this process, a worker of `plan`, to its task's supervisor."""
    start_heartbeats(get_process_heartbeat_file(plan, os.getpid()), StallTimeouts.from_plan(plan).interval_seconds)


def read_task_heartbeat(file: Path) -> TaskHeartbeat | None:
    """Return the heartbeat in `file`, or None if there is none."""
    fields = read_heartbeat_file(file)
    return TaskHeartbeat(**fields) if fields else None


def _read_notices(plan: Plan, file: Path) -> tuple[float, dict[str, str]]:
    """Return the `remaining_seconds` and `notices` of the task that writes `file`."""
    heartbeat = read_task_heartbeat(file)
    if heartbeat is None:
        return math.inf, {}
    silent_seconds = time.time() - file.stat().st_mtime
    if heartbeat.has_ended or silent_seconds < claims.EXPIRY_SECONDS:
        return heartbeat.remaining_seconds, heartbeat.notices
    # A preempted task also leaves a stale heartbeat, but it holds no claim.
    steps = (step for stage in plan.stages for step in stage.steps if step.output.name in heartbeat.output_names)
    notice = f"the step has stalled: its task has sent no heartbeat for {format_duration(silent_seconds)}."
    return math.inf, {step.output.name: notice for step in steps if claims.is_claimed_by(step.output, plan.launch.name)}


def read_stall_notices(plan: Plan) -> dict[str, str]:
    """Return a description of each step's most urgent stall in the live launch `plan`, by output name."""
    reports = [_read_notices(plan, file) for file in paths.list_task_heartbeat_files(plan.launch)]
    reports.sort(key=lambda report: report[0], reverse=True)
    return {name: notice for _, notices in reports for name, notice in notices.items()}
