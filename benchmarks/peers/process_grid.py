"""The plain HDA script for several seeds, in a pool of processes that share the device.

python -m benchmarks.peers.process_grid train DIRECTORY DEVICE STEP_COUNT RUN_COUNT PROCESS_COUNT
python -m benchmarks.peers.process_grid calibrate DIRECTORY DEVICE RESULT_FILE
"""

import multiprocessing
import os
import sys
import time
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from benchmarks.peers.torch_hda import Run, train_run

_CALIBRATION_SECONDS = 1.5
_FORK_CONTEXT = multiprocessing.get_context("fork")  # so that torch is imported once


def train_grid(directory: str, device: str, step_count: str, run_count: str, process_count: str) -> None:
    """Train `run_count` seeds for `step_count` steps in a pool of `process_count` processes."""
    with _FORK_CONTEXT.Pool(int(process_count)) as pool:
        print(pool.map(partial(train_run, Path(directory), device, int(step_count)), range(int(run_count)), 1))


def _count_steps(directory: Path, device: str, index: int, process_counts: list[int], barrier: Barrier, queue) -> None:
    run = Run(directory, device, 10**6)
    for _ in range(5):
        run.step()
    for process_count in process_counts:
        barrier.wait()
        first_step = run.step_index
        deadline = time.monotonic() + _CALIBRATION_SECONDS
        while index < process_count and time.monotonic() < deadline:
            run.step()
        queue.put((process_count, run.step_index - first_step))


def calibrate_process_count(directory: str, device: str, result_file: str) -> None:
    """Write the process count with the highest total step rate to `result_file`."""
    process_counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= len(os.sched_getaffinity(0))]
    barrier = _FORK_CONTEXT.Barrier(process_counts[-1])
    queue = _FORK_CONTEXT.Queue()
    for index in range(process_counts[-1]):
        arguments = Path(directory), device, index, process_counts, barrier, queue
        _FORK_CONTEXT.Process(target=_count_steps, args=arguments, daemon=True).start()
    step_counts = dict.fromkeys(process_counts, 0)
    for _ in range(process_counts[-1] * len(process_counts)):
        process_count, step_count = queue.get(timeout=300)
        step_counts[process_count] += step_count
    Path(result_file).write_text(str(max(step_counts, key=step_counts.get)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    {"train": train_grid, "calibrate": calibrate_process_count}[sys.argv[1]](*sys.argv[2:])
