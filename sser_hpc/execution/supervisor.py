"""Supervising a task's workers: publishing their stalls, and requeueing the job or failing the step on timeout."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from sser_hpc.cluster.heartbeat import write_heartbeat_file
from sser_hpc.cluster.process_monitor import ProcessMonitor, list_process_tree
from sser_hpc.execution import requeueing, stalls
from sser_hpc.execution.heartbeats import StallTimeouts, TaskHeartbeat, get_process_heartbeat_file
from sser_hpc.execution.launch_state import describe_task_clients
from sser_hpc.execution.steps.base import WorkerContext
from sser_hpc.planning.plan import Step
from sser_hpc.report.messages import format_duration
from sser_hpc.workspace import paths


def _kill_process_tree(pid: int) -> None:
    for process in list_process_tree(pid):
        with suppress(psutil.Error):
            process.kill()


class Supervisor:
    """The supervisor of the array task `task_index` of `context`, as a context manager."""

    def __init__(self, context: WorkerContext, task_index: int) -> None:
        self._context = context
        self._task_index = task_index
        self._timeouts = StallTimeouts.from_plan(context.plan)
        self._file = self._get_heartbeat_file(context.rank)
        self._heartbeat = TaskHeartbeat(context.attempt)
        self._monitors: dict[int, ProcessMonitor] = {}  # by pid
        self._logged_conditions: dict[int, str] = {}  # by pid
        self._sample_time = time.monotonic()
        peer_ranks = range(1, context.rank_count) if context.rank == 0 else [0]
        peer_files = {rank: self._get_heartbeat_file(rank) for rank in peer_ranks}
        self._group = stalls.GroupMonitor(peer_files, context.attempt, self._describe_rank, self._timeouts)

    def __enter__(self) -> "Supervisor":
        with suppress(OSError):  # the step reports a full disk
            self._file.parent.mkdir(exist_ok=True)
        self._send_heartbeat(self._heartbeat)
        return self

    def __exit__(self, *_: object) -> None:
        self._send_heartbeat(TaskHeartbeat(self._context.attempt, has_ended=True))
        self._discard_monitors(set(self._monitors))

    def select_workers_to_stop(self, stacks: Mapping[int, list[Step]]) -> set[int]:
        """Return the pids of the workers whose step has failed, given the `stacks` of all running workers by pid."""
        context = self._context
        failed_pids = {pid for pid, stack in stacks.items() if context.rank_count > 1 and context.has_failed(stack[0])}
        elapsed_seconds = time.monotonic() - self._sample_time
        if failed_pids or elapsed_seconds < self._timeouts.interval_seconds:
            return failed_pids
        self._sample_time += elapsed_seconds
        # A longer gap means that this process was suspended or blocked, and its workers probably were too.
        current_stalls = self._find_stalls(stacks, min(elapsed_seconds, 2 * self._timeouts.interval_seconds + 1))
        self._publish_stalls(stacks, current_stalls)
        expired_stalls = {pid: stall for pid, stall in current_stalls.items() if stall.remaining_seconds <= 0}
        for pid, stall in expired_stalls.items():
            _kill_process_tree(pid)
            self._requeue_or_fail(stacks[pid], stall.describe())
        return set(expired_stalls)

    def _get_heartbeat_file(self, rank: int) -> Path:
        context = self._context
        return paths.get_task_heartbeat_file(context.plan.launch, context.stage.name, self._task_index, rank)

    def _describe_rank(self, rank: int) -> str:
        if self._context.rank_count == 1:
            return "the step"
        plan = self._context.plan
        return f"task {rank}" if plan.spec.sweep else describe_task_clients(plan, rank)

    def _send_heartbeat(self, heartbeat: TaskHeartbeat) -> None:
        self._heartbeat = replace(heartbeat, sequence_number=self._heartbeat.sequence_number + 1)
        write_heartbeat_file(self._file, self._heartbeat)

    def _discard_monitors(self, pids: set[int]) -> None:
        for pid in pids:
            with suppress(OSError):
                self._monitors.pop(pid).heartbeat_file.unlink()

    def _list_monitored_pids(self, pid: int) -> list[int]:
        """Return the descendants of the worker `pid` that send heartbeats, which are Ray's workers, and then `pid`."""
        descendant_pids = [process.pid for process in list_process_tree(pid)[1:]]
        plan = self._context.plan
        return [*(other for other in descendant_pids if get_process_heartbeat_file(plan, other).exists()), pid]

    def _iterate_stalls(self, monitors: list[ProcessMonitor]) -> Iterator[stalls.Stall]:
        """Yield the stalls of a result of `_list_monitored_pids`, the most specific first."""
        rank = self._context.rank
        for monitor in monitors:
            subject = ", ".join(monitor.heartbeat.trial_names) or self._describe_rank(rank)
            yield from stalls.iterate_process_stalls(monitor, subject, self._timeouts)
        yield from self._group.iterate_silent_peers()
        yield from self._group.iterate_link_stalls(monitors[-1], rank)

    def _find_stalls(self, stacks: Mapping[int, list[Step]], elapsed_seconds: float) -> dict[int, stalls.Stall]:
        """Update the monitors. Return, by pid, the stall of each worker of `stacks` that is nearest to its timeout."""
        monitored_pids = {pid: self._list_monitored_pids(pid) for pid in stacks}
        all_pids = {pid for pids in monitored_pids.values() for pid in pids}
        self._discard_monitors(self._monitors.keys() - all_pids)
        for pid in all_pids:
            if pid not in self._monitors:
                self._monitors[pid] = ProcessMonitor(pid, get_process_heartbeat_file(self._context.plan, pid))
            self._monitors[pid].update(elapsed_seconds)
        self._group.update(elapsed_seconds)
        current_stalls = {}
        for worker_pid, pids in monitored_pids.items():
            all_stalls = self._iterate_stalls([self._monitors[pid] for pid in pids])
            long_stalls = [stall for stall in all_stalls if stall.seconds >= self._timeouts.warning_seconds]
            if long_stalls:
                current_stalls[worker_pid] = min(long_stalls, key=lambda stall: stall.remaining_seconds)
        return current_stalls

    def _publish_stalls(self, stacks: Mapping[int, list[Step]], current_stalls: dict[int, stalls.Stall]) -> None:
        """Send a heartbeat with `current_stalls`, and log each when it begins."""
        action = "The job is requeued" if requeueing.can_requeue(self._context.plan) else "The step fails"
        notices: dict[str, str] = {}
        for pid, stall in current_stalls.items():
            notice = f"{stall.describe()}. {action} at {format_duration(stall.timeout_seconds)}."
            notices |= {step.output.name: notice for step in stacks[pid]}
            if self._logged_conditions.get(pid) != stall.condition:
                print(f"{stacks[pid][0].label}: {notice}", flush=True)
        self._logged_conditions = {pid: stall.condition for pid, stall in current_stalls.items()}
        heartbeat = TaskHeartbeat(
            self._context.attempt,
            output_names=[step.output.name for stack in stacks.values() for step in stack],
            notices=notices,
            remaining_seconds=min((stall.remaining_seconds for stall in current_stalls.values()), default=0.0),
            blocked_seconds=max((stalls.get_blocked_seconds(self._monitors[pid]) for pid in stacks), default=0.0),
        )
        self._send_heartbeat(heartbeat)

    def _requeue_or_fail(self, stack: list[Step], cause: str) -> None:
        def publish_notice(notice: str) -> None:
            notices = {step.output.name: notice for step in stack}
            self._send_heartbeat(TaskHeartbeat(self._context.attempt, notices=notices, has_ended=True))

        advice = "Relaunch to resume. If it is only slow, increase resources.stall_minutes."
        requeueing.requeue_or_fail(self._context, stack, cause, advice, publish_notice)
