"""Which parameters a sweep draws, with synthetic objectives in place of training."""

import itertools

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from sser_hpc.cluster.claims import get_partial_directory
from sser_hpc.execution.tuning.study import Study
from sser_hpc.files import read_json, write_json
from sser_hpc.spec.loader import load_spec
from sser_hpc.workspace.paths import STUDY_JOURNAL_FILE
from tests.helpers import ROOT


def run_study(directory, spec_file, overrides, compute_objective, parallel_count=1):
    directory.mkdir(exist_ok=True)
    study = Study(load_spec(ROOT / spec_file, overrides), directory)
    parameter_sets = []
    for start in range(0, study.remaining_count, parallel_count):
        for trial in [study.suggest_trial() for _ in range(min(parallel_count, study.remaining_count - start))]:
            get_partial_directory(trial).rename(trial)
            params = read_json(trial / "trial.json")["params"]
            write_json(
                trial / "run.json",
                {
                    "status": "done",
                    "objective": compute_objective(params),
                    "privacy": {"unit": "utterance", "delta": 1e-5, "epsilon": 1},
                },
            )
            study.record_outcome(trial)
            parameter_sets.append(params)
    return parameter_sets


@pytest.mark.parametrize("parallel_count", [1, 4])
def test_a_finite_space_is_evaluated_once_and_then_ends_across_an_extension(tmp_path, parallel_count):
    space = "sweep.space={hda.lambda_f: [0, 1, 1.0, 2], hda.depth: {low: 1, high: 3}}"
    parameter_sets = []
    for trial_count in 4, 20:
        overrides = [space, f"sweep.trials={trial_count}", "sweep.random_trials=2"]
        parameter_sets += run_study(
            tmp_path, "jobs/hda.yaml", overrides, lambda params: params["hda.depth"], parallel_count
        )
    pairs = [(params["hda.lambda_f"], params["hda.depth"]) for params in parameter_sets]
    assert sorted(pairs) == list(itertools.product([0, 1, 2], [1, 2, 3]))
    journal = optuna.load_study(
        study_name="hda", storage=JournalStorage(JournalFileBackend(str(tmp_path / STUDY_JOURNAL_FILE)))
    )
    assert [trial.params for trial in journal.trials] == parameter_sets


def test_invalid_combinations_do_not_count_as_trials(tmp_path):
    space = "sweep.space={federated.model.cnn: [true, false], federated.model.tcn: [true, false]}"
    overrides = [space, "sweep.space.federated.model.dense=[true, false]"]
    parameter_sets = run_study(tmp_path, "jobs/federated.yaml", overrides, lambda params: 0.5)
    assert len({tuple(params.values()) for params in parameter_sets}) == len(parameter_sets) == 7
    assert all(any(params.values()) for params in parameter_sets)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("privacy.epsilon", "{low: 0.5, high: 8, log: true}"),
        ("federated.batch_size", "[16, 64, 128]"),
        ("federated.rounds", "{low: 1, high: 30}"),
    ],
)
def test_private_outputs_affect_the_learning_rate_but_never_a_trials_privacy_cost(tmp_path, key, values):
    space = f"sweep.space={{{key}: {values}, federated.learning_rate: {{low: 0.001, high: 0.1}}}}"
    overrides = [space, "sweep.trials=12", "sweep.random_trials=3"]
    increasing, decreasing = (
        run_study(
            tmp_path / str(sign),
            "jobs/federated_private.yaml",
            overrides,
            lambda params, sign=sign: sign * params[key] * params["federated.learning_rate"],
        )
        for sign in (1, -1)
    )
    assert [params[key] for params in increasing] == [params[key] for params in decreasing]
    assert len({params[key] for params in increasing}) > 2
    increasing_sum, decreasing_sum = (
        sum(params["federated.learning_rate"] for params in sets) for sets in (increasing, decreasing)
    )
    assert increasing_sum > decreasing_sum
