import numpy as np
import pytest

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.execution import results
from sser_hpc.execution.objectives import evaluate_check
from sser_hpc.files import write_csv, write_json
from tests.execution.test_privacy_totals import plan_test_experiment

CONFLICTING_TRIALS = [[0, 0, 1, 1], [0.9, 0.9, 0.1, 0.1], [0.9, 0.9, 0.1, 0.9]]


def collect_sweep(output_directory, first_class_probabilities, *overrides):
    """Write a finished trial for each list of probabilities, repeated to 12 target clips, and collect the results."""
    plan, inputs = plan_test_experiment(output_directory, "sweeps/hda_lambdas.yaml", *overrides)
    task = Task(["a", "b"], {}, [], [], [], [Clip("target", "", "", "")] * 12, [], [])
    objectives = []
    for index, values in enumerate(first_class_probabilities):
        trial = plan.directory / f"trial-{index:03}"
        trial.mkdir()
        probabilities = np.array([[value, 1 - value] for value in values * 3])
        rows = [["target", *row] for row in probabilities.tolist()] + [["=source", 1, 0]] * 9
        write_csv(trial / "predictions.csv", ["corpus", "p_a", "p_b"], rows)
        objectives.append(evaluate_check(task, {"target": probabilities}, "label_free", adapts=True)["objective"])
        run = {"format": 1, "status": "done", "objective": objectives[-1], "classes": task.classes}
        write_json(trial / "run.json", {**run, "protocol": {"speakers": {"test": {"=source": ["1"]}}}})
        write_json(trial / "trial.json", {"params": {}})
    collected = results.collect_results(plan, inputs, {}).to_json()
    assert [run["objective"] for run in collected["runs"]] == objectives
    return collected


def test_with_agreement_a_confident_trial_that_the_others_contradict_does_not_win(tmp_path):
    collected = collect_sweep(tmp_path, CONFLICTING_TRIALS, "sweep.use_agreement=true")
    assert [run["agreement"] for run in collected["runs"]] == [0.25, 0.75, 1]
    assert collected["runs"][0]["selection_score"] == pytest.approx((1 + 0.25) / 2)
    assert collected["best"] == "trial-002"


def test_without_agreement_the_most_confident_trial_wins(tmp_path):
    assert collect_sweep(tmp_path, CONFLICTING_TRIALS)["best"] == "trial-000"


@pytest.mark.parametrize("use_agreement", ["true", "false"])
def test_confident_collapsed_trials_lose_to_one_unconfident_trial(tmp_path, use_agreement):
    trials = [[1, 1, 1, 1], [1, 1, 1, 1], [0.55, 0.55, 0.45, 0.45]]
    collected = collect_sweep(tmp_path, trials, f"sweep.use_agreement={use_agreement}")
    assert collected["best"] == "trial-002"
    assert [run["agreement"] for run in collected["runs"]] == [0, 0, 1]
    assert [run["objective"] for run in collected["runs"]] == pytest.approx([0.5**0.5 / 2] * 2 + [0.55])
