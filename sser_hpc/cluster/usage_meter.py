"""Sampling the CPU time, memory and GPU utilisation of a process and its descendants. No accounting is needed."""

import os
import time
from contextlib import suppress
from statistics import fmean

import psutil

from sser_hpc.cluster.process_monitor import list_process_tree
from sser_hpc.workspace.usage import Measurement


def read_gpu_utilization(gpu_count: int) -> float | None:
    """Return the mean utilisation of the first `gpu_count` visible GPUs, or None if NVML does not report it."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible_devices.split(",") if visible_devices else map(str, range(gpu_count))
    try:
        import pynvml

        pynvml.nvmlInit()
        handles = [
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)
            for name in list(names)[:gpu_count]
        ]
        return fmean(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in handles) / 100
    except Exception:  # no library, no driver, or a MIG instance
        return None


def _read_memory_bytes(process: psutil.Process) -> int:
    """Prefer the proportional set size, which counts a page that forked processes share only once."""
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.rss)


class UsageMeter:
    """Accumulates the usage of the process `pid` and its descendants, other than the calling process."""

    def __init__(self, pid: int, gpu_count: int) -> None:
        self._root = psutil.Process(pid)
        self._gpu_count = gpu_count
        self._start_time = time.monotonic()
        self._last_sample_time = self._start_time
        root_times = self._root.cpu_times()
        self._initial_own_seconds = root_times.user + root_times.system
        self._initial_child_seconds = root_times.children_user + root_times.children_system
        self._own_seconds: dict[psutil.Process, float] = {}  # of each process that was ever sampled
        self._cpu_seconds = 0.0
        self._peak_memory_bytes = 0
        self._gpu_busy_seconds = 0.0
        self._gpu_sampled_seconds = 0.0

    def sample(self) -> Measurement:
        """Take a sample, and return the usage since this meter was created."""
        now = time.monotonic()
        self._sample_processes()
        utilization = read_gpu_utilization(self._gpu_count) if self._gpu_count else None
        if utilization is not None:
            self._gpu_busy_seconds += utilization * (now - self._last_sample_time)
            self._gpu_sampled_seconds += now - self._last_sample_time
        self._last_sample_time = now
        return Measurement(
            elapsed_seconds=now - self._start_time,
            cpu_seconds=self._cpu_seconds,
            peak_memory_gb=self._peak_memory_bytes / 2**30 or None,
            gpu_utilization=self._gpu_busy_seconds / self._gpu_sampled_seconds if self._gpu_sampled_seconds else None,
        )

    def _list_processes(self) -> list[psutil.Process]:
        """Parents come first, so that a child that is reaped during a sample is not counted twice."""
        tree = list_process_tree(self._root.pid)
        return tree[:1] + [process for process in tree[1:] if process.pid != os.getpid()]

    def _sample_processes(self) -> None:
        tree_seconds = -self._initial_child_seconds
        memory_bytes = 0
        for process in self._list_processes():
            with suppress(psutil.Error, OSError):
                times = process.cpu_times()
                self._own_seconds[process] = times.user + times.system
                tree_seconds += self._own_seconds[process] + times.children_user + times.children_system
                memory_bytes += _read_memory_bytes(process)
        # Both are lower bounds: the tree loses orphans, and the samples miss each process's last interval.
        total_seconds = max(tree_seconds, sum(self._own_seconds.values()))
        self._cpu_seconds = max(self._cpu_seconds, total_seconds - self._initial_own_seconds)
        self._peak_memory_bytes = max(self._peak_memory_bytes, memory_bytes)
