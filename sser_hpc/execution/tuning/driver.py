"""Running a sweep's remaining trials under Ray Tune.

Tune runs long-lived workers, each of which trains a stack of trials. After each of a worker's results the driver asks
Tune's ASHA which trials continue, and Optuna for new ones to fill the free slots.
"""

import math
import os
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler
from ray.tune.search import Searcher

from sser_hpc.cluster import heartbeat
from sser_hpc.cluster.machine import wait_until
from sser_hpc.cluster.memory import tune_memory
from sser_hpc.errors import UserError
from sser_hpc.execution.heartbeats import start_worker_heartbeats
from sser_hpc.execution.tuning.study import Study, read_checks
from sser_hpc.files import read_json, write_json
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import Plan, load_plan
from sser_hpc.planning.stacking import WorkerAllocation
from sser_hpc.spec.expansion import resolve_search_space
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace import paths

EARLIEST_PRUNING_PERCENT = 20
_NFS_TIMEOUT_SECONDS = 120  # for a file that another node wrote to appear
_MAX_WORKER_DEATHS = 2  # for one trial


class _Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        tune_memory()
        os.environ["HOME"] = config["home"]  # Ray's daemons have a private one
        os.umask(0o077)
        plan = load_plan(Path(config["launch"]))
        start_worker_heartbeats(plan)
        from sser_hpc.execution.tuning.trials import TrialWorker

        self._trials = TrialWorker(plan, WorkerAllocation(**config["allocation"]))
        heartbeat.set_state(heartbeat.WorkerState.BLOCKED)  # between steps, it waits for the driver

    def step(self) -> dict[str, Any]:
        file = paths.get_assignment_file(Path(self.config["directory"]), self.trial_id, self.iteration)
        wait_until(file.exists, _NFS_TIMEOUT_SECONDS)
        assigned_names = read_json(file)
        file.unlink()
        heartbeat.set_trial_names(assigned_names)
        with heartbeat.report_state(heartbeat.WorkerState.WORKING):
            updates = self._trials.advance(assigned_names)
        return {**updates, "done": not any(updates.values())}


def get_pruning_start(spec: Spec) -> float:
    """Return the percentage of a run of `spec` after which a trial may be pruned.

    That is not before the longest ramp ends: until the λs have reached their values, trials do not differ by them.
    """
    section = spec.sections[0]
    ramp_range = resolve_search_space(spec).get(f"{section}.ramp")
    if ramp_range is None:
        max_ramp = getattr(getattr(spec, section), "ramp", 0)
    else:
        max_ramp = max(ramp_range.choices or [ramp_range.high or 0])
    return max(EARLIEST_PRUNING_PERCENT, 100 * max_ramp)


class _Pruner:
    """Tune's ASHA over the sweep's trials, with the rungs of `earlier_trials` restored."""

    def __init__(self, spec: Spec, earlier_trials: list[Path]) -> None:
        assert spec.sweep is not None
        self._is_enabled = spec.sweep.prune and not spec.sweep.has_privacy_objective
        grace_percents = [get_pruning_start(spec)]
        # A scheduler's rungs are a factor of 4 apart, so from 25% it has only one. Another scheduler adds a second.
        if 25 <= grace_percents[0] < 50:
            grace_percents.append(2 * grace_percents[0])
        self._schedulers: list[Any] = [
            ASHAScheduler(
                time_attr="percent",
                metric="objective",
                mode="max",
                max_t=100,
                grace_period=percent,  # type: ignore[arg-type]
                reduction_factor=4,
            )
            for percent in grace_percents
        ]
        self._known_names: set[str] = set()
        if self._is_enabled:
            for trial in earlier_trials:
                for check in read_checks(trial):
                    self.should_prune(trial.name, check)

    def should_prune(self, name: str, check: dict[str, Any]) -> bool:
        """Record `check`, a line of the metrics of the trial `name`, and return whether that trial is to stop."""
        if not self._is_enabled:
            return False
        trial = SimpleNamespace(trial_id=name)
        if name not in self._known_names:
            self._known_names.add(name)
            for scheduler in self._schedulers:
                scheduler.on_trial_add(None, trial)
        result = {"objective": check["objective"], "percent": 100 * check["step"] / check["steps"]}
        return TrialScheduler.STOP in [scheduler.on_trial_result(None, trial, result) for scheduler in self._schedulers]


@dataclass
class _WorkerState:
    trial_names: list[str] = field(default_factory=list)  # assigned, and not yet reported as ended
    pruned_names: set[str] = field(default_factory=set)
    assignment_count: int = 0


class _Driver(Searcher):
    """A searcher that suggests workers to Tune, and keeps their stacks full."""

    def __init__(self, plan: Plan, directory: Path, stack_size: int) -> None:
        super().__init__(metric="objective", mode="max")
        self._plan = plan
        self._directory = directory
        self._stack_size = stack_size
        self._study = Study(plan.spec, plan.directory)
        self._pruner = _Pruner(plan.spec, self._study.earlier_trials)
        self._unstarted_count = self._study.remaining_count
        self._workers: dict[str, _WorkerState] = {}
        self._orphan_names: list[str] = []  # of trials whose worker died
        self._death_counts = Counter[str]()

    def suggest(self, trial_id: str) -> Any:
        if self._unstarted_count > 0 or self._orphan_names:
            self._workers[trial_id] = _WorkerState()
            self._assign_trials(trial_id)
            return {"directory": str(self._directory)}
        return None if self._workers else Searcher.FINISHED

    def on_trial_result(self, trial_id: str, result: dict) -> None:
        worker = self._workers[trial_id]
        for name, check in result["checks"]:
            if self._pruner.should_prune(name, check):
                worker.pruned_names.add(name)
        for name, has_output in result["ended"]:
            worker.trial_names.remove(name)
            if has_output:
                wait_until((self._plan.directory / name / paths.RUN_FILE).exists, _NFS_TIMEOUT_SECONDS)
            self._study.record_outcome(self._plan.directory / name)
        self._assign_trials(trial_id)

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Reassign or fail the trials that the worker `trial_id` still has: if there are any, it has died."""
        for name in self._workers.pop(trial_id).trial_names:
            self._death_counts[name] += 1
            failure_file = step_outputs.get_failure_file(self._plan.launch, Path(name))  # if the worker recorded why
            if self._death_counts[name] < _MAX_WORKER_DEATHS:
                failure_file.unlink(missing_ok=True)
                self._orphan_names.append(name)
                continue
            if not failure_file.exists():
                cause = "its worker died twice, which most often means out of memory"
                step_outputs.record_failure(self._plan.launch, Path(name), cause)
            self._study.record_outcome(self._plan.directory / name)

    def _assign_trials(self, worker_id: str) -> None:
        worker = self._workers[worker_id]
        while len(worker.trial_names) < self._stack_size:
            name = self._take_trial()
            if name is None:
                break
            worker.trial_names.append(name)
        # Tune passes nothing to a running worker. Each file has a new name, since NFS may cache one that is replaced.
        file = paths.get_assignment_file(self._directory, worker_id, worker.assignment_count)
        write_json(file, [name for name in worker.trial_names if name not in worker.pruned_names])
        worker.assignment_count += 1

    def _take_trial(self) -> str | None:
        if self._orphan_names:
            return self._orphan_names.pop(0)
        if self._unstarted_count <= 0:
            return None
        self._unstarted_count -= 1
        trial = self._study.suggest_trial()
        step_outputs.get_failure_file(self._plan.launch, trial).unlink(missing_ok=True)
        return trial.name

    def set_search_properties(self, *_: Any, **__: Any) -> bool:
        return True

    def save(self, checkpoint_path: str) -> None:
        """Write an empty file at `checkpoint_path`: all state is in the trial directories."""
        Path(checkpoint_path).touch()


def run_trials(
    plan: Plan,
    scratch_directory: Path,
    shared_directory: Path,
    allocation: WorkerAllocation,
    *,
    node_count: int,
    gpu_count: int,
) -> None:
    """Run the remaining trials. Ray must be connected, with a CPU for each of a node's workers.

    Args:
        plan: The launch.
        scratch_directory: A directory on this node, for Tune.
        shared_directory: An empty directory that every node sees.
        allocation: The number of workers on a node, and the threads and stack size of each.
        node_count: The number of nodes in the Ray cluster.
        gpu_count: The number of GPUs on each node.
    """
    os.environ["TUNE_DISABLE_STRICT_METRIC_CHECKING"] = "1"  # a worker's result has no objective
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(node_count * allocation.worker_count)  # so that they start together
    gpu_fraction = 1 / math.ceil(allocation.worker_count / gpu_count) if gpu_count else 0
    tune.Tuner(
        tune.with_resources(_Worker, {"cpu": 1, "gpu": int(gpu_fraction * 1000) / 1000}),
        param_space={"launch": str(plan.launch), "home": str(Path.home()), "allocation": asdict(allocation)},
        tune_config=tune.TuneConfig(
            search_alg=_Driver(plan, shared_directory, allocation.stack_size),
            num_samples=-1,
            max_concurrent_trials=node_count * allocation.worker_count,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(scratch_directory),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if not step_outputs.is_step_done(plan.steps[0], plan.spec):
        causes = [
            cause for name, cause in step_outputs.read_failures(plan).items() if name.startswith(paths.TRIAL_PREFIX)
        ]
        raise UserError(f"{len(causes)} of its trials failed: {causes[0]}" if causes else "Ray Tune stopped early.")
