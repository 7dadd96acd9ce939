"""Recording a task's resource usage while it runs a stage.

The sampler is a separate process, so that a fault or a blocked call in it, such as one to NVML, cannot affect a step.
"""

import multiprocessing
import os
import re
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from sser_hpc.cluster import machine, slurm
from sser_hpc.cluster.machine import ProcessIdentity
from sser_hpc.cluster.usage_meter import UsageMeter
from sser_hpc.planning.plan import Plan, Stage
from sser_hpc.workspace.usage import Allocation, TaskUsage, write_task_usage

_FIRST_INTERVAL_SECONDS = 0.25
_MAX_INTERVAL_SECONDS = 5.0
_SAMPLER_EXIT_TIMEOUT_SECONDS = 10.0
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def _count_allocated_cpus(default: int) -> int:
    """Sum $SLURM_JOB_CPUS_PER_NODE, such as `8(x2),4`. Under MaxMemPerCPU it exceeds the request."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return sum(int(cpu_count) * int(node_count or 1) for cpu_count, node_count in groups) or default


def _read_enclosing_allocation() -> Allocation:
    """Return the resources of the job that ran the launch command, which its own sbatch options requested."""
    environment = os.environ
    task_count = int(environment.get("SLURM_NTASKS", 1))
    node_task_count = len(environment.get("SLURM_GTIDS", "0").split(","))
    cpus_per_task = int(environment.get("SLURM_CPUS_PER_TASK", 1))
    memory_mb = int(environment.get("SLURM_MEM_PER_CPU", 0)) * cpus_per_task
    memory_mb = memory_mb or int(environment.get("SLURM_MEM_PER_NODE", 0)) // node_task_count
    gpu_count = machine.get_gpu_count() if "CUDA_VISIBLE_DEVICES" in environment else 0
    if "SLURM_GPUS_PER_TASK" in environment:
        total_gpu_count = gpu_count * task_count
    else:  # all tasks of a node see the same GPUs
        total_gpu_count = gpu_count * int(environment.get("SLURM_JOB_NUM_NODES", 1))
    total_cpu_count = _count_allocated_cpus(cpus_per_task * task_count)
    return Allocation(total_cpu_count, total_gpu_count, cpus_per_task, memory_mb / 1024 or None, minutes=None)


def _describe_task(plan: Plan, stage: Stage) -> TaskUsage:
    """Return this task's record, with nothing measured."""
    request = stage.request
    if plan.backend == "local":
        gpu_count = machine.get_gpu_count() if request.gpus else 0
        return TaskUsage(plan.backend, stage.name, plan.launch.name, 0, 0, gpu_count, allocation=None)
    if plan.backend == "allocation":
        allocation = _read_enclosing_allocation()
    else:
        allocation = Allocation(
            total_cpu_count=_count_allocated_cpus(request.cpus * request.ranks),
            total_gpu_count=request.gpus * request.ranks,
            cpus_per_task=request.cpus,
            memory_gb=None if plan.site.memory_style == "none" else request.memory_gb,
            minutes=request.minutes,
        )
    return TaskUsage(
        backend=plan.backend,
        stage=stage.name,
        job_id=slurm.get_current_job_id() or plan.launch.name,
        restart_count=ProcessIdentity.get_current().restart,
        rank=int(os.environ.get("SLURM_PROCID", 0)),
        gpu_count=machine.get_gpu_count() if allocation.total_gpu_count else 0,
        allocation=allocation,
    )


def _run_sampler(plan: Plan, usage: TaskUsage, meter: UsageMeter, pipe: Connection, parent_pipe: Connection) -> None:
    """Rewrite the record `usage` periodically, until `pipe` has the outcome or the task has died."""
    parent_pipe.close()
    # SLURM signals every process of a task. This one must outlive the others to take the last sample.
    for signal_number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR2:
        signal.signal(signal_number, signal.SIG_IGN)
    task_pid = os.getppid()
    interval = _FIRST_INTERVAL_SECONDS
    child_peak_memory_gb = 0.0
    is_last_sample = False
    while True:
        measurement = meter.sample()
        if child_peak_memory_gb > (measurement.peak_memory_gb or 0):
            measurement = replace(measurement, peak_memory_gb=child_peak_memory_gb)
        with suppress(OSError):
            write_task_usage(plan.launch, replace(usage, measurement=measurement))
        if is_last_sample:
            return
        # The task's other children inherit the pipe, and exit with the task.
        is_last_sample = pipe.poll(interval) or os.getppid() != task_pid
        if pipe.poll():
            with suppress(EOFError):
                outcome, child_peak_memory_gb = pipe.recv()
                usage = replace(usage, outcome=outcome)
        interval = min(1.5 * interval, _MAX_INTERVAL_SECONDS)


def _get_child_peak_memory_gb() -> float:
    """Return the largest resident set size of any reaped child, which includes spikes between two samples."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * _MAXRSS_UNIT_BYTES / 2**30


def record_usage(plan: Plan, stage: Stage, run_stage: Callable[[], bool]) -> bool:
    """Call `run_stage`, which runs this task's part of `stage` in `plan`, and return whether it succeeded."""
    usage = _describe_task(plan, stage)
    meter = UsageMeter(os.getpid(), usage.gpu_count)
    context = multiprocessing.get_context("fork")
    sampler_pipe, pipe = context.Pipe(duplex=False)
    sampler = context.Process(target=_run_sampler, args=(plan, usage, meter, sampler_pipe, pipe))
    sampler.start()
    earlier_peak_memory_gb = _get_child_peak_memory_gb()  # of an earlier stage in this process
    has_succeeded = False
    try:
        has_succeeded = run_stage()
        return has_succeeded
    finally:
        peak_memory_gb = _get_child_peak_memory_gb()
        outcome = "succeeded" if has_succeeded else "failed"
        pipe.send((outcome, peak_memory_gb if peak_memory_gb > earlier_peak_memory_gb else 0.0))
        sampler.join(_SAMPLER_EXIT_TIMEOUT_SECONDS)
        sampler.kill()
