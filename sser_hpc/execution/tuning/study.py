"""A sweep's Optuna study. Its journal is rebuilt from the trial directories at each start."""

import itertools
from pathlib import Path
from typing import Any

import optuna
from optuna import distributions
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from sser_hpc.cluster.claims import get_partial_directory
from sser_hpc.errors import UserError
from sser_hpc.files import compute_key, write_json
from sser_hpc.planning.step_outputs import (
    list_trial_directories,
    read_metrics,
    read_trial_params,
    resolve_output_directory,
)
from sser_hpc.privacy.schedule import ACCOUNTING_KEYS
from sser_hpc.spec.expansion import resolve_search_space
from sser_hpc.spec.loader import apply_overrides
from sser_hpc.spec.sampling import count_trials, generate_parameter_sets
from sser_hpc.spec.schema import Spec
from sser_hpc.spec.search import SearchRange
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import RunRecord, RunStatus, read_run_record

_TRIAL_STATES = {
    RunStatus.DONE: TrialState.COMPLETE,
    RunStatus.PRUNED: TrialState.PRUNED,
    RunStatus.FAILED: TrialState.FAIL,
}


def _create_distribution(search_range: SearchRange) -> distributions.BaseDistribution:
    if search_range.choices is not None:
        return distributions.CategoricalDistribution(search_range.choices)
    is_integer = isinstance(search_range.low, int)
    distribution_type: Any = distributions.IntDistribution if is_integer else distributions.FloatDistribution
    return distribution_type(search_range.low, search_range.high, log=search_range.log)


def read_checks(trial: Path) -> list[dict[str, Any]]:
    """Return the metrics.jsonl lines of the trial directory `trial` that have an objective."""
    return [line for line in read_metrics(resolve_output_directory(trial)) if "objective" in line]


class Study:
    """The search state of the sweep of `spec`, restored from the trials in the experiment `directory`."""

    def __init__(self, spec: Spec, directory: Path) -> None:
        assert spec.sweep is not None
        self._spec = spec
        self._sweep = spec.sweep
        self._directory = directory
        self._space = {key: _create_distribution(values) for key, values in resolve_search_space(spec).items()}
        for stale_file in directory.glob(f"{paths.STUDY_JOURNAL_FILE}*"):
            stale_file.unlink()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        storage = JournalStorage(JournalFileBackend(str(directory / paths.STUDY_JOURNAL_FILE)))
        directions: Any = ["maximize", "minimize"] if spec.sweep.has_privacy_objective else ["maximize"]
        self._study = optuna.create_study(storage=storage, study_name=spec.name, directions=directions)
        self._running_trials: dict[Path, optuna.Trial] = {}
        self._used_keys: set[str] = set()
        self._random_sets: list[dict[str, Any]] = []
        self._interrupted_trials = []
        self.earlier_trials = list_trial_directories(directory)
        for trial in self.earlier_trials:
            self._register_trial(trial, read_trial_params(trial))
            if trial.exists():
                self.record_outcome(trial)
            else:
                self._interrupted_trials.append(trial)
        self.remaining_count = count_trials(spec) - len(self.earlier_trials) + len(self._interrupted_trials)

    def _register_trial(self, trial: Path, params: dict[str, Any]) -> None:
        self._used_keys.add(compute_key(params))
        self._study.enqueue_trial(params)
        self._running_trials[trial] = self._study.ask(self._space)
        self._running_trials[trial].set_user_attr("folder", trial.name)  # a stored key of the journal

    def _get_random_set(self, index: int) -> dict[str, Any]:
        """Ray Tune pickles the study, so it cannot hold the generator. It holds a prefix, doubled as needed."""
        if index >= len(self._random_sets):
            self._random_sets = list(itertools.islice(generate_parameter_sets(self._spec), 2 * (index + 1)))
        return self._random_sets[index]

    def _propose_params(self, trial: Path, fixed_params: dict[str, Any]) -> dict[str, Any]:
        """Ask TPE in a copy of the study, so that a rejected proposal does not enter the journal."""
        # Seeded for each trial, so that an interruption does not make the search repeat its first draws.
        sampler = optuna.samplers.TPESampler(
            seed=int(compute_key(self._spec.seed, trial.name)[:8], 16),
            n_startup_trials=self._sweep.random_trials,
            multivariate=True,
            constant_liar=True,
        )
        study = optuna.create_study(sampler=sampler, directions=self._study.directions)
        study.add_trials(self._study.get_trials(deepcopy=False))
        if fixed_params:
            study.enqueue_trial(fixed_params)
        return study.ask(self._space).params

    def _is_new_and_valid(self, params: dict[str, Any]) -> bool:
        try:
            apply_overrides(self._spec, params)
        except UserError:
            return False
        return compute_key(params) not in self._used_keys

    def _choose_params(self, trial: Path, index: int) -> dict[str, Any]:
        """Return TPE's proposal or, if that is a repeat or invalid, the first unused random parameter set.

        Under privacy, the keys that decide a trial's cost come from random set `index`. TPE has seen private outputs,
        and the sweep's total would not be a valid bound if it chose them.
        """
        fixed_keys = ACCOUNTING_KEYS & self._space.keys() if self._spec.privacy else set()
        fixed_params = {key: self._get_random_set(index)[key] for key in fixed_keys}
        random_sets = map(self._get_random_set, itertools.count())
        candidates = itertools.chain([self._propose_params(trial, fixed_params)], random_sets)
        params = next(
            candidate
            for candidate in candidates
            if fixed_params.items() <= candidate.items() and self._is_new_and_valid(candidate)
        )
        return {key: params[key] for key in self._space}

    def suggest_trial(self) -> Path:
        """Return the directory of an interrupted trial, or else of a new one, whose parameters are then stored."""
        if self._interrupted_trials:
            return self._interrupted_trials.pop(0)
        used_indices = {paths.get_trial_index(trial.name) for trial in list_trial_directories(self._directory)}
        index = next(index for index in itertools.count() if index not in used_indices)
        trial = paths.get_trial_directory(self._directory, index)
        params = self._choose_params(trial, index)
        self._register_trial(trial, params)
        get_partial_directory(trial).mkdir(exist_ok=True)
        write_json(get_partial_directory(trial) / paths.TRIAL_FILE, {"params": params})
        return trial

    def record_outcome(self, trial: Path) -> None:
        """Record the outcome of the trial in the directory `trial`. One with no output has failed."""
        optuna_trial = self._running_trials.pop(trial)
        record = read_run_record(trial) or RunRecord(status=RunStatus.FAILED)
        values = None
        if record.is_done:
            assert record.objective is not None
            values = [record.objective]
        if not self._sweep.has_privacy_objective:
            for check in read_checks(trial):
                optuna_trial.report(check["objective"], check["step"])
        elif values:
            assert record.privacy is not None
            values.append(record.privacy.epsilon)
        self._study.tell(optuna_trial, values, _TRIAL_STATES[record.status])
