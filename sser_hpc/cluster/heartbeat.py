"""The heartbeat of a worker process: whether its main thread executes Python code, and what that thread waits for."""

import itertools
import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any


class WorkerState(StrEnum):
    """What a worker's main thread is expected to do."""

    WORKING = "working"
    POLLING = "polling"  # for other processes, so it executes Python code but uses little CPU time
    BLOCKED = "blocked"  # in a native call that another process ends
    DISCONNECTED = "disconnected"  # from another task of its group


@dataclass(frozen=True)
class Heartbeat:
    """The content of a worker's heartbeat file."""

    sequence_number: int = 0
    probe_count: int = 0  # the probes that the main thread has executed
    state: WorkerState = WorkerState.WORKING
    state_id: int = 0  # distinguishes consecutive waits
    peer_rank: int | None = None  # the task that `state` refers to. None stands for all tasks.
    trial_names: Sequence[str] = ()


def write_heartbeat_file(path: Path, record: Any) -> None:
    """Overwrite `path` with the dataclass `record`. Errors, such as a full disk, are left for the step to report.

    The file is not replaced, because NFS clients may keep reading a replaced file for a minute.
    """
    with suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(json.dumps(asdict(record)).encode().ljust(os.fstat(file.fileno()).st_size))


def read_heartbeat_file(path: Path) -> dict[str, Any] | None:
    """Return the fields of the record in `path`, or None if the file is unreadable or partly written."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


class _HeartbeatSender:
    def __init__(self) -> None:
        self.heartbeat = Heartbeat()  # only the main thread replaces it
        self.state_ids = itertools.count(1)
        self.pid: int | None = None  # of the process that started the thread, which a fork does not copy
        self.send_now = threading.Event()
        self._probe_count = 0

    def _count_probe(self, _: object) -> int:
        self._probe_count += 1
        return 0

    def send_heartbeats(self, path: Path, interval_seconds: float) -> None:
        import ctypes

        self._probe = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._count_probe)  # must outlive this thread
        pending_count = None  # `_probe_count` when the last probe was queued
        for sequence_number in itertools.count(1):
            probe_count = self._probe_count
            write_heartbeat_file(
                path, replace(self.heartbeat, sequence_number=sequence_number, probe_count=probe_count)
            )
            # The main thread runs a pending call between two bytecodes. Unlike a signal, it interrupts no system call.
            if pending_count != probe_count and ctypes.pythonapi.Py_AddPendingCall(self._probe, None) == 0:
                pending_count = probe_count
            self.send_now.wait(interval_seconds)
            self.send_now.clear()


_sender = _HeartbeatSender()


def start_heartbeats(path: Path, interval_seconds: float) -> None:
    """Write this process's heartbeat to `path` every `interval_seconds`, unless that has already been started."""
    if _sender.pid != os.getpid():
        _sender.pid = os.getpid()
        threading.Thread(target=_sender.send_heartbeats, args=(path, interval_seconds), daemon=True).start()


def set_state(state: WorkerState, peer_rank: int | None = None) -> None:
    """Report that the main thread is in `state` with respect to the task `peer_rank`."""
    _sender.heartbeat = replace(_sender.heartbeat, state=state, state_id=next(_sender.state_ids), peer_rank=peer_rank)


@contextmanager
def report_state(state: WorkerState, peer_rank: int | None = None) -> Iterator[None]:
    """Apply `set_state(state, peer_rank)` within the context."""
    previous = _sender.heartbeat
    set_state(state, peer_rank)
    try:
        yield
    finally:
        set_state(previous.state, previous.peer_rank)


def set_trial_names(trial_names: Sequence[str]) -> None:
    """Report that this process trains `trial_names`. A change is sent at once, as a hang may follow."""
    if _sender.heartbeat.trial_names != tuple(trial_names):
        _sender.heartbeat = replace(_sender.heartbeat, trial_names=tuple(trial_names))
        _sender.send_now.set()
