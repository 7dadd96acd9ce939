"""Timing of complete commands, and of steps that each run in a separate process.

The sides of a comparison are interleaved, so that drift in the machine's speed affects them equally.
"""

import os
import resource
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from sser_hpc.cluster.machine import build_thread_limit_environment
from sser_hpc.errors import UserError

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Sample:
    """One measurement, over a process and its descendants."""

    wall_seconds: float
    cpu_seconds: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Command:
    """A command line, the number of cores to pin it to, and additional environment variables."""

    arguments: Sequence[object]
    core_count: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)


def build_module_command(module: str, *arguments: object, core_count: int = 1) -> Command:
    """Build the command `python -m module arguments`."""
    return Command([sys.executable, "-m", module, *arguments], core_count)


def build_cli_command(*arguments: object, core_count: int = 1) -> Command:
    """Build the command `sser-hpc arguments`, which requires the installed package."""
    return Command([Path(sys.executable).with_name("sser-hpc"), *arguments], core_count)


def build_step_command(
    build_step: Callable[..., Callable[[], object]], *arguments: object, core_count: int = 1
) -> Command:
    """Build a command for `time_steps` that calls the module-level `build_step` with `arguments` as strings."""
    return build_module_command(
        "benchmarks.step", build_step.__module__, build_step.__name__, *arguments, core_count=core_count
    )


@contextmanager
def _start_process(command: Command, reply_fd: int | None = None) -> Iterator[tuple[subprocess.Popen, IO[str]]]:
    cores = sorted(os.sched_getaffinity(0))[-command.core_count :]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SSER_HPC_"))}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [str(argument) for argument in command.arguments],
            cwd=ROOT,
            env={
                **inherited,
                **build_thread_limit_environment(len(cores)),
                **command.environment,
                "BENCHMARK_REPLY_FD": str(reply_fd),
            },
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            pass_fds=() if reply_fd is None else [reply_fd],
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        ) as process,
    ):
        try:
            yield process, log
        except BaseException:
            process.terminate()
            raise


def _build_process_error(process: subprocess.Popen, log: IO[str]) -> UserError:
    log.seek(0)
    return UserError(f"`{' '.join(process.args)}` failed:\n{log.read()[-2000:]}")


class _ProcessTreeMonitor:
    """The resource usage of a process and its descendants. An exited process keeps its last sampled CPU time."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._root = psutil.Process(process.pid)
        self._cpu_seconds_by_pid: dict[int, float] = {}
        self.peak_memory_bytes = 0

    def sample_usage(self) -> float:
        """Update `peak_memory_bytes`, and return the CPU seconds so far. Shared pages, mostly libraries, count once."""
        private_bytes = shared_bytes = 0
        with suppress(psutil.NoSuchProcess):
            for process in [self._root, *self._root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    memory = process.memory_info()
                    self._cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
                    private_bytes += memory.rss - memory.shared
                    shared_bytes = max(shared_bytes, memory.shared)
        self.peak_memory_bytes = max(self.peak_memory_bytes, private_bytes + shared_bytes)
        return sum(self._cpu_seconds_by_pid.values())

    def sample_until(self, wait: Callable[[float], object]) -> None:
        """Sample at growing intervals until `wait(timeout)` returns a true value."""
        timeout = 0.024
        while not wait(timeout):
            self.sample_usage()
            timeout = min(1.2 * timeout, 0.5)


def time_command(command: Command) -> Sample:
    """Run `command` to completion and measure it. Raise `UserError` with its output if it fails."""
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    start_time = time.perf_counter()
    with _start_process(command) as (process, log):
        monitor = _ProcessTreeMonitor(process)
        exited = threading.Event()

        def wait_for_exit() -> None:
            process.wait()  # with a timeout it would poll, which adds error to the time of a short command
            exited.set()

        threading.Thread(target=wait_for_exit).start()
        monitor.sample_until(exited.wait)
        wall_seconds = time.perf_counter() - start_time
        if process.wait():
            raise _build_process_error(process, log)
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    # `getrusage` is exact, but omits processes that no parent waits for, such as Ray's.
    cpu_seconds = usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime
    return Sample(wall_seconds, max(cpu_seconds, monitor.sample_usage()), monitor.peak_memory_bytes)


def time_commands(
    command_builders: Sequence[Callable[[Path], Command]], repeat_count: int, work_directory: Path
) -> list[list[Sample]]:
    """Return `repeat_count` samples for each of `command_builders`.

    A builder receives an empty temporary directory under `work_directory`.
    """
    samples_by_side: list[list[Sample]] = [[] for _ in command_builders]
    for _ in range(repeat_count):
        for build_command, samples in zip(command_builders, samples_by_side, strict=True):
            with tempfile.TemporaryDirectory(dir=work_directory) as directory:
                samples.append(time_command(build_command(Path(directory))))
    return samples_by_side


@contextmanager
def _start_step_server(command: Command) -> Iterator[Callable[[int], Sample]]:
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd) as replies, _start_process(command, write_fd) as (process, log):
        os.close(write_fd)
        monitor = _ProcessTreeMonitor(process)

        def run_steps(step_count: int) -> Sample:
            cpu_seconds_before = monitor.sample_usage()
            start_time = time.perf_counter()
            with suppress(BrokenPipeError):
                process.stdin.write(b"%d\n" % step_count)
            monitor.sample_until(lambda timeout: select.select([read_fd], [], [], timeout)[0])
            wall_seconds = time.perf_counter() - start_time
            reply = replies.readline()
            if not reply:
                raise _build_process_error(process, log)
            host_bytes, gpu_bytes = map(int, reply.split())
            cpu_seconds = monitor.sample_usage() - cpu_seconds_before
            peak_bytes = gpu_bytes if gpu_bytes else max(monitor.peak_memory_bytes, host_bytes)
            return Sample(wall_seconds / max(step_count, 1), cpu_seconds / max(step_count, 1), peak_bytes)

        yield run_steps


def time_steps(
    commands: Sequence[Command], repeat_count: int, *, step_count: int = 1, warmup_step_count: int = 2
) -> list[list[Sample]]:
    """Return `repeat_count` samples for each of `commands`, which must call `benchmarks.step.serve_steps`.

    A sample is the mean of `step_count` steps. The first `warmup_step_count` steps are not measured.
    """
    with ExitStack() as stack:
        runners = [stack.enter_context(_start_step_server(command)) for command in commands]
        for run_steps in runners:
            run_steps(warmup_step_count)
        samples_by_repeat = [[run_steps(step_count) for run_steps in runners] for _ in range(repeat_count)]
    return [list(samples) for samples in zip(*samples_by_repeat, strict=True)]
