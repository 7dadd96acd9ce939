"""The step that runs a sweep's trials on a Ray cluster of the job's tasks."""

from functools import partial

from sser_hpc.cluster import claims, machine, ray_cluster
from sser_hpc.cluster.heartbeat import WorkerState, report_state
from sser_hpc.execution.requeueing import requeue_or_fail
from sser_hpc.execution.steps.base import StepDefinition, WorkerContext
from sser_hpc.planning import step_outputs
from sser_hpc.planning.job_packing import count_concurrent_runs
from sser_hpc.planning.plan import Step
from sser_hpc.planning.stacking import WorkerAllocation, choose_sweep_stack_size
from sser_hpc.workspace import paths


def _count_processes(context: WorkerContext, stacks: list[list[Step]]) -> int:
    """Return the number of Ray workers on this task."""
    spec = context.plan.spec
    assert spec.sweep is not None
    gpu_count = context.gpu_count
    process_count = min(
        count_concurrent_runs(spec.resources.train, machine.get_cpu_count(), gpu_count), spec.sweep.trials
    )
    if gpu_count and choose_sweep_stack_size(spec, gpu_count, gpu_count * context.rank_count) > 1:
        return min(process_count, gpu_count)  # a stack fills its GPU
    return process_count


@report_state(WorkerState.POLLING)  # the trials run in Ray's workers, which send their own heartbeats
def _run_sweep(context: WorkerContext, step: Step, slot: int) -> None:
    from sser_hpc.execution.feature_shards import open_store

    plan = context.plan
    group = context.create_group(step)
    with claims.acquire_claim(step.output, plan.launch.name):
        if context.is_done(step):
            return
        progress_files = [
            file
            for pattern in (paths.CHECKPOINT_PATTERN, paths.RUN_FILE)
            for file in plan.directory.glob(f"{paths.TRIAL_PREFIX}*/{pattern}")
        ]
        step_outputs.check_restart_limit(step.output, plan.launch, progress_files)
        open_store(plan, step)
        group.directory.mkdir(parents=True)
        with ray_cluster.start_ray_head(
            group,
            context.process_count,
            context.gpu_count,
            on_head_failure=partial(context.record_failure, step),
            # Ray notices before SLURM does, which would not requeue a job that has already failed.
            on_lost_node=partial(requeue_or_fail, context, [step]),
        ) as ray_directory:
            from sser_hpc.execution.tuning.driver import run_trials

            worker_count = context.rank_count * context.process_count
            stack_size = choose_sweep_stack_size(plan.spec, context.gpu_count, worker_count)
            allocation = WorkerAllocation(context.process_count, context.thread_count, stack_size)
            run_trials(
                plan,
                ray_directory,
                group.directory,
                allocation,
                node_count=context.rank_count,
                gpu_count=context.gpu_count,
            )


@report_state(WorkerState.POLLING)
def _join_sweep(context: WorkerContext, step: Step, slot: int) -> None:
    ray_cluster.join_ray_cluster(context.create_group(step), context.process_count, context.gpu_count)


DEFINITION = StepDefinition(_run_sweep, _count_processes, join=_join_sweep)
