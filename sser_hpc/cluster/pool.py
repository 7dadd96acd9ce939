"""A bounded pool of child processes in which a crash fails only the current item, with its cause."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

from sser_hpc.cluster.machine import exit_with_parent
from sser_hpc.errors import describe_error

T = TypeVar("T")


def _describe_exit(process: BaseProcess) -> str:
    """Wait for `process` to exit, and return the cause."""
    process.join()
    exit_code = process.exitcode or 0
    if exit_code == -signal.SIGTERM:
        time.sleep(2)  # if SLURM is terminating the job, this process gets SIGTERM too and must not record a failure
    if exit_code == -signal.SIGKILL:
        return "killed by SIGKILL, which most often means out of memory. Raise memory_gb under `resources`."
    if exit_code < 0:
        return f"killed by {signal.Signals(-exit_code).name}"
    return f"its process ended with status {exit_code}"


def _run_worker(pipe: Connection, items: Sequence[T], process_item: Callable[[T, int], None], slot: int) -> None:
    exit_with_parent()
    while True:
        index = pipe.recv()
        try:
            process_item(items[index], slot)
            pipe.send(None)
        except Exception as error:
            pipe.send(describe_error(error))


def _receive_outcome(pipe: Connection, process: BaseProcess) -> str | None:
    """Return None if the item of `process` succeeded, the cause if it failed, and "" if it is still running."""
    try:
        if pipe.poll():
            return pipe.recv()
    except (EOFError, ConnectionError):
        return _describe_exit(process)
    return "" if process.is_alive() else _describe_exit(process)


def run_pool(
    items: Sequence[T],
    process_item: Callable[[T, int], None],
    process_count: int,
    select_workers_to_stop: Callable[[dict[int, T]], Collection[int]] = lambda _: (),
) -> Iterator[tuple[T, str]]:
    """Process `items` in forked processes, and yield each item that fails, with the cause.

    Args:
        items: The items, which are started in order.
        process_item: Called with an item and its slot, an index below `process_count`.
        process_count: The maximum number of concurrent processes.
        select_workers_to_stop: Polled with the running items by pid. The items of the pids that it returns are
            stopped and not yielded.
    """
    context = multiprocessing.get_context("fork")
    pending_indices = list(reversed(range(len(items))))
    busy_workers: dict[Connection, tuple[BaseProcess, int, int]] = {}  # process, slot and item index

    def start_worker(slot: int) -> None:
        if pending_indices:
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(target=_run_worker, args=(child_pipe, items, process_item, slot))
            process.start()
            child_pipe.close()
            assign_item(parent_pipe, process, slot)

    def assign_item(pipe: Connection, process: BaseProcess, slot: int) -> None:
        index = pending_indices.pop()
        busy_workers[pipe] = process, slot, index
        pipe.send(index)

    try:
        for slot in range(process_count):
            start_worker(slot)
        while busy_workers:
            ready_pipes = wait(list(busy_workers), timeout=0.5)
            stopped_pids = select_workers_to_stop(
                {process.pid: items[index] for process, _, index in busy_workers.values() if process.pid}
            )
            for pipe, (process, slot, index) in list(busy_workers.items()):
                if pipe not in ready_pipes and process.is_alive() and process.pid not in stopped_pids:
                    continue
                del busy_workers[pipe]
                cause = "" if process.pid in stopped_pids else _receive_outcome(pipe, process)
                if cause:
                    yield items[index], cause
                if cause is None and pending_indices:
                    assign_item(pipe, process, slot)
                    continue
                # A failure may leave CUDA or a process group in any state, so the next item gets a new process.
                process.kill()
                process.join()
                start_worker(slot)
    finally:
        for process, _, _ in busy_workers.values():
            process.kill()
