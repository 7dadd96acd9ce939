"""The entry point of a job, which runs its task's steps. The same code runs under SLURM and on this machine.

The process that SLURM starts only supervises. Steps run in its children, so that a crash stops one step and
a hang is detected.
"""

import importlib
import os
import signal
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from sser_hpc.cluster import machine
from sser_hpc.cluster.machine import ProcessIdentity
from sser_hpc.cluster.memory import tune_memory
from sser_hpc.cluster.pool import run_pool
from sser_hpc.execution.heartbeats import start_worker_heartbeats
from sser_hpc.execution.steps import finalize
from sser_hpc.execution.steps.base import StepDefinition, WorkerContext
from sser_hpc.execution.steps.registry import STEP_DEFINITIONS
from sser_hpc.execution.supervisor import Supervisor
from sser_hpc.execution.usage_recording import record_usage
from sser_hpc.planning.plan import Plan, Stage, Step, load_inputs, load_plan
from sser_hpc.planning.stacking import group_into_stacks


def _execute_stack(definition: StepDefinition, context: WorkerContext, stack: list[Step], slot: int) -> None:
    start_worker_heartbeats(context.plan)
    step = stack[0]
    if len(stack) > 1:
        assert definition.run_stack is not None
        definition.run_stack(context, stack, slot)
    elif context.rank == 0:
        context.clear_earlier_failure(step)
        definition.run(context, step, slot)
        print(f"{step.label} is done", flush=True)
    elif context.wait_for_leader(step) and definition.join:
        definition.join(context, step, slot)


def set_thread_count(thread_count: int) -> None:
    """Give numpy and torch `thread_count` threads, also where an earlier local stage has loaded a BLAS library."""
    os.environ.update(machine.build_thread_limit_environment(thread_count))
    threadpool_limits(thread_count, user_api="blas")


def _run_stage(plan: Plan, stage: Stage, task_index: int) -> bool:
    """Run the steps of `stage` that belong to array task `task_index`, and return whether all succeeded."""
    steps = stage.get_task_steps(task_index)
    if not steps:
        return True
    is_on_slurm = plan.backend != "local"
    rank_count = stage.request.ranks if is_on_slurm else 1
    rank = int(os.environ["SLURM_PROCID"]) if rank_count > 1 else 0
    gpu_count = machine.get_gpu_count() if stage.request.gpus else 0
    definition = STEP_DEFINITIONS[steps[0].kind]  # a stage's steps are all of one kind
    stacks = group_into_stacks(plan.spec, steps, gpu_count)
    context = WorkerContext(plan, stage, rank, rank_count, gpu_count)
    context = replace(context, process_count=definition.count_processes(context, stacks))
    set_thread_count(context.thread_count)
    # Loaded once, before the children are forked.
    load_inputs(plan.launch)
    for module in definition.preloaded_modules:
        importlib.import_module(module)

    restart_count = ProcessIdentity.get_current().restart
    if is_on_slurm and restart_count > plan.site.max_requeues:
        cause = (
            f"it was requeued {restart_count} times, which exceeds the site's max_requeues={plan.site.max_requeues}."
        )
        for step in steps:
            context.record_failure(step, cause)
        return False

    execute_stack = partial(_execute_stack, definition, context)
    with Supervisor(context, task_index) as supervisor:
        for stack, cause in run_pool(stacks, execute_stack, context.process_count, supervisor.select_workers_to_stop):
            for step in stack:
                if len(stack) == 1 or not (context.has_failed(step) or context.is_done(step)):
                    context.record_failure(step, cause)
    return not any(map(context.has_failed, steps))


def run_slurm_task(launch_directory: Path, job_name: str, task_index: int) -> None:
    """Run array task `task_index` of the job `job_name` of the launch in `launch_directory`."""
    os.umask(0o077)
    tune_memory()
    plan = load_plan(launch_directory)
    # submitit ignores SIGTERM, which only delays a preemption: all state is on disk already.
    for signal_number in signal.SIGTERM, signal.SIGCONT:
        signal.signal(signal_number, signal.SIG_DFL)
    if job_name == finalize.JOB_NAME:
        has_succeeded = finalize.finalize_launch(plan)
    else:
        stage = next(stage for stage in plan.stages if stage.name == job_name)
        has_succeeded = record_usage(plan, stage, partial(_run_stage, plan, stage, task_index))
    # srun ends all of an allocation's tasks when one fails, and the others may have shards still to write.
    if not has_succeeded and not (plan.backend == "allocation" and job_name == "extract"):
        sys.exit(1)


def run_locally(launch_directory: Path) -> None:
    """Run every stage of the launch in `launch_directory` on this machine."""
    machine.exit_with_parent()
    tune_memory()
    plan = load_plan(launch_directory)
    max_gpus = plan.spec.resources.train.max_gpus
    if max_gpus and machine.get_gpu_count() > max_gpus:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(max_gpus))))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_devices.split(",")[:max_gpus])
    for stage in plan.stages:
        record_usage(plan, stage, partial(_run_stage, plan, stage, 0))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        run_locally(Path(sys.argv[1]))
    else:  # under srun, in the launcher's own allocation
        is_training = sys.argv[2].startswith("train")
        run_slurm_task(Path(sys.argv[1]), sys.argv[2], 0 if is_training else int(os.environ["SLURM_PROCID"]))
