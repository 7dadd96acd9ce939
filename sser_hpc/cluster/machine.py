"""This process's CPUs, GPUs and identity, and its rank in a SLURM job."""

import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask, limited by $SLURM_CPUS_PER_TASK."""
    available_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(available_count, int(os.environ.get("SLURM_CPUS_PER_TASK", available_count)))


def get_gpu_count() -> int:
    """Count the visible GPUs without torch, which is slow to import and cannot fork after initialising CUDA."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return len([name for name in visible_devices.split(",") if name.strip() not in ("", "-1", "NoDevFiles")])


def build_thread_limit_environment(thread_count: int) -> dict[str, str]:
    """Return the variables that limit numpy and torch to `thread_count` threads. Set them before importing either."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
    # The default spin count of idle threads slows a run tenfold when another process competes for a core.
    return {**limits, "GOMP_SPINCOUNT": "5000"}


def exit_with_parent(terminate: Callable[[], None] = lambda: os._exit(1)) -> None:
    """Call `terminate` from a daemon thread when the parent process exits, even by SIGKILL."""
    parent_pid = os.getppid()

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        terminate()

    threading.Thread(target=watch_parent, daemon=True).start()


@dataclass(frozen=True)
class ProcessIdentity:
    """An identifier with which other processes can check whether a process is still running."""

    host: str
    pid: int
    started: float
    job: str
    restart: int

    @classmethod
    def get_current(cls) -> "ProcessIdentity":
        """Return the identity of the calling process."""
        return cls(
            host=_get_host_id(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            job=os.environ.get("SLURM_JOB_ID", ""),
            restart=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        )

    def is_alive(self) -> bool | None:
        """Return whether the process is running, or None if that cannot be determined from this host."""
        current = ProcessIdentity.get_current()
        if self.job and self.job == current.job and self.restart < current.restart:
            return False
        if self.host != current.host:
            return None
        try:
            process = psutil.Process(self.pid)
            # The start time is derived from the boot time, which moves when the clock is corrected.
            return abs(process.create_time() - self.started) < 5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def _get_host_id() -> str:
    """Return the host name and PID namespace: containers on one host share its name but not its process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


@dataclass(frozen=True)
class TaskGroup:
    """The tasks that execute one step together. They rendezvous in `directory`, which only its owner can read."""

    rank: int
    size: int
    directory: Path
    address: str  # the IP address at which the other tasks reach this one


def wait_until(condition: Callable[[], object], timeout: float = float("inf")) -> bool:
    """Poll `condition` until it is true, and return True. Return False after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    poll_interval = 0.01
    while not condition():
        if time.monotonic() > deadline:
            return False
        poll_interval = min(poll_interval * 1.5, 0.5)
        time.sleep(poll_interval)
    return True
