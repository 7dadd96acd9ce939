import json
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from scipy.special import softmax

import sser_hpc
from benchmarks.selection import compute_regrets
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.splits import assign_split_roles
from sser_hpc.errors import UserError
from sser_hpc.execution.objectives import evaluate_check
from sser_hpc.execution.tuning import trials
from sser_hpc.files import read_json, write_json
from sser_hpc.methods.interface import TrainingResult
from sser_hpc.planning.plan import load_plan
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.planning.stacking import WorkerAllocation
from sser_hpc.spec.data import DataConfig
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.training.stack_scheduler import train_alone
from sser_hpc.workspace.uncalibrated import read_uncalibrated_outputs
from tests.helpers import ROOT, TINY_FEDERATION, TINY_HDA, generate_tone, launch_spec, read_csv

pytestmark = pytest.mark.xdist_group("ensembles")

SWEEP = "sweeps/hda_lambdas.yaml"
REPEAT_OVERRIDES = [*TINY_HDA, "sweep={trials: 2, seeds: [0, 1], folds: 2, prune: false}", "ensemble.trials=2"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return launch_spec(SWEEP, tmp_path_factory.mktemp("sweep"), *REPEAT_OVERRIDES)


def predict_tone(model_directory):
    return list(
        sser_hpc.load(model_directory).predict(generate_tone(), 16_000, require_speech=False).probabilities.values()
    )


def scale_logits(probabilities, factor):
    return softmax(factor * np.log(probabilities), axis=-1)


def read_probabilities(directory):
    rows = read_csv(directory / "predictions.csv")
    return np.array([[float(value) for key, value in row.items() if key.startswith("p_")] for row in rows])


def start_trial(sweep, directory):
    """Return a generator that trains the sweep's first trial again, in `directory`."""
    partial_directory = directory / "trial-000.partial"
    partial_directory.mkdir(exist_ok=True)
    write_json(partial_directory / "trial.json", {"params": sweep.results["runs"][0]["params"]})
    plan = load_plan(next(sweep.directory.glob("launches/*/plan.json")).parent)
    return train_alone(trials.perform_trial(plan, directory / "trial-000", WorkerAllocation(1, 1, 1)))


def test_a_sweeps_ensemble_predicts_the_mean_of_all_repeats(sweep, tmp_path):
    [ensemble] = sweep.results["ensembles"]
    members = list(sweep.directory.glob("trial-*/repeat-*/model"))
    assert len(members) == 8
    member_probabilities = [scale_logits(predict_tone(member), sser_hpc.load(member).temperature) for member in members]
    expected = scale_logits(np.mean(member_probabilities, axis=0), 1 / ensemble["temperature"])
    assert predict_tone(sweep.directory) == pytest.approx(expected)
    model_copy = shutil.copytree(sweep.directory / ensemble["model"], tmp_path / "copy")
    assert predict_tone(model_copy) == pytest.approx(expected)
    mean_rows = np.mean([read_uncalibrated_outputs(member.parent).predictions for member in members], axis=0)
    expected_rows = scale_logits(mean_rows, 1 / ensemble["temperature"])
    assert read_probabilities(sweep.directory / ensemble["id"]) == pytest.approx(expected_rows, abs=2e-6)


def test_the_summary_and_the_report_name_a_sweeps_ensemble(sweep):
    assert "Ensemble of the 2 best trials" in sweep.text
    assert "the 2 best trials" in (sweep.directory / "report.html").read_text()


def test_a_trial_equals_the_mean_of_the_same_runs_in_a_grid(sweep):
    variants = {f"fold {fold}": {"data.validation_fold": fold} for fold in range(2)}
    overrides = ["data.validation_folds=2", "grid.seeds=[0,1]", f"grid.variants={json.dumps(variants)}"]
    grid = launch_spec(sweep.directory / "winner.yaml", sweep.directory.parent, *overrides)
    [best_run] = (run for run in sweep.results["runs"] if run["id"] == sweep.results["best"])
    probabilities = [read_uncalibrated_outputs(grid.directory / run["id"]).predictions for run in grid.results["runs"]]
    assert read_uncalibrated_outputs(sweep.directory / best_run["id"]).predictions == pytest.approx(
        np.mean(probabilities, axis=0), abs=1e-5
    )
    objectives = []
    for values in probabilities:
        is_collapsed = np.bincount(values.argmax(axis=1)).max() >= (0.8 + 0.2 / values.shape[1]) * len(values)
        norm = np.linalg.svd(values, compute_uv=False).sum() / np.sqrt(values.size)
        objectives.append(norm / values.shape[1] if is_collapsed else norm)
    assert best_run["objective"] == pytest.approx(fmean(objectives), abs=1e-5)


def test_an_interrupted_trial_resumes_to_the_same_result(sweep, tmp_path):
    generator = start_trial(sweep, tmp_path)
    reported_steps = [next(generator)["step"], next(generator)["step"]]
    generator.close()
    partial_directory = tmp_path / "trial-000.partial"
    for log_file in partial_directory.glob("repeat-*/metrics.jsonl"):
        assert [json.loads(line)["step"] for line in log_file.read_text().splitlines()] == reported_steps
    (partial_directory / "repeat-01" / "checkpoint.safetensors").unlink()
    list(start_trial(sweep, tmp_path))
    expected = sweep.directory / "trial-000"
    assert read_probabilities(partial_directory) == pytest.approx(read_probabilities(expected), abs=1e-5)
    objectives = [
        [json.loads(line)["objective"] for line in (directory / "metrics.jsonl").read_text().splitlines()]
        for directory in (partial_directory, expected)
    ]
    assert objectives[0] == pytest.approx(objectives[1], abs=1e-5)


def test_shuffled_target_labels_change_no_objective(sweep, tmp_path, monkeypatch):
    def evaluate_with_shuffled_labels(task, *arguments):
        labels = np.random.default_rng(0).permutation([clip.label for clip in task.target])
        target = [replace(clip, label=str(label)) for clip, label in zip(task.target, labels, strict=True)]
        return evaluate_check(replace(task, target=target), *arguments)

    monkeypatch.setattr("sser_hpc.execution.runs.evaluate_check", evaluate_with_shuffled_labels)
    *_, last_check = start_trial(sweep, tmp_path)
    assert last_check["objective"] == pytest.approx(sweep.results["runs"][0]["objective"], abs=1e-5)


def test_the_selection_benchmark_scores_a_trial_by_the_mean_of_its_repeats(sweep):
    uars = [
        fmean(100 * score["uar"] for repeat in run["repeats"] for score in repeat["scores"].values())
        for run in sweep.results["runs"]
    ]
    assert compute_regrets(sweep.directory)["at random"] == pytest.approx(max(uars) - fmean(uars))


@pytest.mark.slow
def test_a_private_grid_gains_an_ensemble_without_retraining(tmp_path):
    arguments = ["jobs/federated_private.yaml", tmp_path, *TINY_FEDERATION, "grid.seeds=[0,1]"]
    assert "ensembles" not in launch_spec(*arguments).results
    model_times = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/*/model/*")}
    outcome = launch_spec(*arguments, "ensemble={}")
    [ensemble] = outcome.results["ensembles"]
    model_times |= {file: file.stat().st_mtime_ns for file in (outcome.directory / ensemble["model"]).iterdir()}
    launch_spec(*arguments, "ensemble={}")
    assert {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/*/model/*")} == model_times
    description = read_json(outcome.directory / ensemble["model"] / "model.json")
    runs = outcome.results["runs"]
    assert description["privacy"]["epsilon"] == outcome.results["privacy"]["epsilon"] > runs[0]["privacy"]["epsilon"]
    assert [source["seen"] for source in description["sources"].values()] == [None] * len(description["sources"])
    expected = np.mean([predict_tone(outcome.directory / run["model"]) for run in runs], axis=0)
    assert predict_tone(outcome.directory) == pytest.approx(expected)


def test_a_method_warning_without_a_code_is_refused(sweep, tmp_path, monkeypatch):
    def train_with_string_warning(context):
        yield from ()
        return TrainingResult({}, {}, {}, warnings=["no code"])

    monkeypatch.setattr("sser_hpc.execution.runs.start_training", train_with_string_warning)
    with pytest.raises(UserError, match=r"`hda` returned 'no code' in TrainingResult\.warnings"):
        list(start_trial(sweep, tmp_path))


@pytest.mark.parametrize("settings", [{}, {"folds": 5, "fold": 2}])
def test_validation_folds_partition_the_non_test_speakers(settings):
    clips = [Clip("corpus", f"{index}.wav", f"speaker{index}", "anger") for index in range(10)]
    base_roles = assign_split_roles("corpus", clips, DataConfig(source="corpus", **settings))
    folds = [
        assign_split_roles(
            "corpus", clips, DataConfig(source="corpus", validation_folds=3, validation_fold=index, **settings)
        )
        for index in range(3)
    ]
    assert base_roles.count("test") == 2
    for base_role, *roles in zip(base_roles, *folds, strict=True):
        assert sorted(roles) == (["test"] * 3 if base_role == "test" else ["train", "train", "validation"])


@pytest.mark.parametrize(
    ("spec", "override", "message"),
    [
        ("sweeps/dp_noise.yaml", "sweep.seeds=[0,1]", "each repeat would spend the budget"),
        (SWEEP, "sweep.seeds=[1,1]", "must be distinct"),
        (SWEEP, "sweep.folds=50", "too few for 50 validation folds"),
        ("jobs/hda.yaml", "ensemble={}", "two or more `grid.seeds`"),
    ],
)
def test_invalid_repeats_and_ensembles_are_refused(tmp_path, spec, override, message):
    with pytest.raises(UserError, match=message):
        plan_experiment(load_spec(ROOT / spec, [override]), SiteConfig(), tmp_path, save=False)
