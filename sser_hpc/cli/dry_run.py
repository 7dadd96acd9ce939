"""The output of `launch --dry-run`."""

from sser_hpc.cli.terminal import build_table, get_console, print_line
from sser_hpc.execution.dry_run import DryRun, JobEstimate, StageEstimate
from sser_hpc.report.messages import format_count


def _format_stage_row(stage: StageEstimate) -> list[object]:
    reasons = stage.cache_miss_reasons
    explanation = "; ".join(
        f"{reason} ({step_count})" if len(reasons) > 1 else reason for reason, step_count in reasons.items()
    )
    pending_count = stage.total_count - stage.cached_count
    return [stage.name, format_count(stage.total_count, stage.unit), stage.cached_count, pending_count, explanation]


def _format_job_row(job: JobEstimate) -> list[object]:
    request = job.request
    return [job.name, request.array, request.ranks, request.cpus, request.gpus, request.memory_gb, request.minutes]


def print_dry_run(dry_run: DryRun, *, is_local: bool) -> None:
    """Print the stages, jobs and sbatch scripts of `dry_run`. With `is_local`, also this machine's resources."""
    get_console().print(
        build_table(["stage", "steps", "cached", "to run", "why"], map(_format_stage_row, dry_run.stages))
    )
    if not dry_run.jobs:
        return
    if is_local:
        resources = (
            f"{format_count(dry_run.local_cpu_count, 'core')} and {format_count(dry_run.local_gpu_count, 'GPU')}"
        )
        print_line(f"\nThese would run here, on {resources}.")
        print_line("On a SLURM cluster they would be these jobs:")
    print_line()
    header = ["job", "array tasks", "tasks in each", "cores", "GPUs", "GB", "minutes"]
    get_console().print(build_table(header, map(_format_job_row, dry_run.jobs)))
    print_line(
        f"\nAt most {dry_run.max_gpu_hours:,.1f} GPU-hours: {dry_run.gpu_hours:,.1f} at the time limits, "
        f"and {dry_run.max_requeues} requeues."
    )
    for job in dry_run.jobs:
        print_line(f"\n----- {job.name} -----\n{job.script}")
