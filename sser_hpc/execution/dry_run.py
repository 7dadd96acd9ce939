"""What a launch would run and request, computed without running it."""

from collections import Counter
from dataclasses import dataclass

from sser_hpc.cluster import machine, slurm
from sser_hpc.cluster.sbatch import JobRequest, render_script
from sser_hpc.execution import job_submission
from sser_hpc.planning import job_packing, step_outputs
from sser_hpc.planning.plan import Plan, Step
from sser_hpc.planning.planner import PlannedExperiment
from sser_hpc.spec.sampling import count_trials


@dataclass(frozen=True)
class StageEstimate:
    """The total and cached work of one stage."""

    name: str
    unit: str  # what is counted: shard, run, trial or model
    total_count: int
    cached_count: int
    cache_miss_reasons: dict[str, int]  # the number of steps for each reason


@dataclass(frozen=True)
class JobEstimate:
    """The resource request and sbatch script of one job."""

    name: str
    request: JobRequest
    script: str


@dataclass(frozen=True)
class DryRun:
    """The stages and jobs that a launch would run."""

    stages: list[StageEstimate]
    jobs: list[JobEstimate]  # for a local launch, those that a SLURM cluster would get
    max_requeues: int
    local_cpu_count: int
    local_gpu_count: int

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours used if every job runs once to its time limit."""
        requests = (job.request for job in self.jobs)
        return sum(request.array * request.ranks * request.gpus * request.minutes for request in requests) / 60

    @property
    def max_gpu_hours(self) -> float:
        """The GPU-hours used if every job is also requeued `max_requeues` times."""
        return self.gpu_hours * (self.max_requeues + 1)


def _estimate_stages(
    plan: Plan, experiment: PlannedExperiment, pending_steps: dict[str, list[Step]]
) -> list[StageEstimate]:
    stages = [
        ("extract", "shard", list(experiment.shard_steps.values())),
        ("train", "run", [step for step in experiment.steps if step.kind in ("run", "sweep")]),
        ("explain", "model", [step for step in experiment.steps if step.kind == "explain"]),
    ]
    estimates = []
    for name, unit, steps in stages:
        if not steps:
            continue
        reasons = Counter(job_submission.describe_cache_miss(step, experiment) for step in pending_steps.get(name, []))
        if name == "train" and plan.spec.sweep:
            trial_count = count_trials(plan.spec)
            finished_count = sum(trial.exists() for trial in step_outputs.list_trial_directories(plan.directory))
            estimates.append(StageEstimate(name, "trial", trial_count, min(trial_count, finished_count), reasons))
        else:
            estimates.append(StageEstimate(name, unit, len(steps), len(steps) - reasons.total(), reasons))
    return estimates


def _estimate_jobs(
    plan: Plan, experiment: PlannedExperiment, pending_steps: dict[str, list[Step]]
) -> list[JobEstimate]:
    if plan.backend == "slurm":
        limits = slurm.get_limits(slurm.select_cluster(plan.site))
        stages = plan.stages
    else:
        limits = slurm.ClusterLimits()
        steps = [*pending_steps.get("train", ()), *pending_steps.get("explain", ())] or pending_steps["extract"]
        stages = job_packing.build_stages(experiment, steps, plan.spec, plan.site, limits, 0)
    jobs: list[JobEstimate] = []
    for name, request in job_packing.build_job_requests(stages, plan.site, limits).items():
        dependencies = [f"{job.name.upper()}_JOB" for job in jobs]
        script = render_script(name, request, plan.site, plan.code, plan.logs, dependencies)
        jobs.append(JobEstimate(name, request, script))
    return jobs


def compute_dry_run(plan: Plan, experiment: PlannedExperiment) -> DryRun:
    """Count the cached and pending steps of `experiment`, and build the jobs that `plan` needs."""
    pending_steps: dict[str, list[Step]] = {}
    for stage in plan.stages:
        pending_steps.setdefault(stage.name.partition("-")[0], []).extend(stage.steps)
    stages = _estimate_stages(plan, experiment, pending_steps)
    jobs = _estimate_jobs(plan, experiment, pending_steps) if plan.stages else []
    return DryRun(stages, jobs, plan.site.max_requeues, machine.get_cpu_count(), machine.get_gpu_count())
