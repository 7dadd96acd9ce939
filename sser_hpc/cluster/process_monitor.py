"""Measuring how long a worker process on this node has made no progress, without instrumenting its code.

There are two signals. The heartbeat shows that the main thread executes Python code, and the operating system shows
that the process computes or transfers data. A process with both progresses, however slowly, and one with neither is
hung. A single signal is ambiguous: a long matrix operation or checkpoint looks like a hung GPU kernel or file system.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from sser_hpc.cluster.heartbeat import Heartbeat, WorkerState, read_heartbeat_file

_MIN_CPU_FRACTION = 0.05  # of one core. The idle threads of gloo and Ray use less.
_CPU_RESOLUTION_SECONDS = 0.02  # a clock tick each of user and system time


def list_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process `pid` followed by its descendants, or an empty list if it has exited."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _get_status(thread_id: int) -> str | None:
    try:
        return psutil.Process(thread_id).status()
    except psutil.Error:
        return None


def _sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    """Count only the session of the first process: Ray's daemons have their own, and are never idle."""
    total = 0.0
    for process in processes:
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == os.getsid(processes[0].pid):
                total += sum(process.cpu_times()[:4])  # its own and its exited children's
    return total


def _is_waiting_for_storage(process: psutil.Process) -> bool:
    """A write to a network file system may sleep like any other wait, so an open temporary file also counts."""
    with suppress(psutil.Error):
        if any(_get_status(thread.id) == psutil.STATUS_DISK_SLEEP for thread in process.threads()):
            return True
    with suppress(OSError):
        # Without stat, which a hung file system would block. These are names of `replace_atomically` and safetensors.
        names = [link.readlink().name for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        return any(name.startswith(".") and ".tmp" in name for name in names)
    return False


class ProcessMonitor:
    """The timers of the process `pid`, which writes `heartbeat_file`.

    Attributes:
        heartbeat: The latest heartbeat.
        is_stopped: Whether a signal has stopped the process or one of its descendants.
        idle_seconds: The time since it showed either signal.
        operation_seconds: The time since it showed both.
        state_seconds: The time since it entered `heartbeat.state`.
    """

    def __init__(self, pid: int, heartbeat_file: Path) -> None:
        self.heartbeat_file = heartbeat_file
        self.heartbeat = Heartbeat()
        self.is_stopped = False
        self.idle_seconds = 0.0
        self.operation_seconds = 0.0
        self.state_seconds = 0.0
        self._pid = pid
        self._cpu_seconds = 0.0
        self._has_run_python = False  # this and the next since `operation_seconds` was reset
        self._has_been_active = False

    def update(self, elapsed_seconds: float) -> None:
        """Sample the process, `elapsed_seconds` after the previous call."""
        previous = self.heartbeat
        if fields := read_heartbeat_file(self.heartbeat_file):
            self.heartbeat = Heartbeat(state=WorkerState(fields.pop("state")), **fields)
        processes = list_process_tree(self._pid)
        self.is_stopped = any(_get_status(process.pid) == psutil.STATUS_STOPPED for process in processes)
        is_same_state = self.heartbeat.state_id == previous.state_id and not self.is_stopped
        self.state_seconds = self.state_seconds + elapsed_seconds if is_same_state else 0.0

        runs_python = self.heartbeat.probe_count != previous.probe_count
        is_active = self._sample_activity(processes, elapsed_seconds)
        if self.is_stopped:
            runs_python = is_active = False
        elif self.heartbeat.state == WorkerState.BLOCKED:
            runs_python = is_active = self.heartbeat.sequence_number != previous.sequence_number
        elif self.heartbeat.state != WorkerState.WORKING:
            is_active = is_active or runs_python

        self.idle_seconds = 0.0 if runs_python or is_active else self.idle_seconds + elapsed_seconds
        self.operation_seconds += elapsed_seconds
        self._has_run_python |= runs_python
        self._has_been_active |= is_active
        if self._has_run_python and self._has_been_active:
            self.operation_seconds = 0.0
            self._has_run_python = self._has_been_active = False

    def _sample_activity(self, processes: list[psutil.Process], elapsed_seconds: float) -> bool:
        previous_cpu_seconds = self._cpu_seconds
        self._cpu_seconds = _sum_cpu_seconds(processes)
        if self._cpu_seconds - previous_cpu_seconds > _MIN_CPU_FRACTION * elapsed_seconds + _CPU_RESOLUTION_SECONDS:
            return True
        # On an overloaded node, a runnable main thread may get almost no CPU time.
        is_runnable = _get_status(self._pid) == psutil.STATUS_RUNNING
        return bool(processes) and (is_runnable or _is_waiting_for_storage(processes[0]))
