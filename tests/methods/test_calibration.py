from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import sser_hpc
from sser_hpc.execution import ensembles, runs
from sser_hpc.execution.averaging import write_average
from sser_hpc.execution.calibration import collect_uncalibrated_outputs
from sser_hpc.execution.tuning.agreement import read_target_probabilities
from sser_hpc.methods.interface import TrainingResult
from sser_hpc.spec.loader import apply_overrides
from sser_hpc.training import ridge
from sser_hpc.workspace.records import read_run_record
from tests.helpers import read_csv

PROBE = "jobs/hda.yaml", "method=probe", "features.set=logmel"


def finish_run(context, **task_changes):
    list(runs.perform_run_alone(replace(context, task=replace(context.task, **task_changes)), synthetic=True))
    return read_run_record(context.directory)


def read_probabilities(directory):
    rows = read_csv(directory / "predictions.csv")
    return np.array([[float(value) for key, value in row.items() if key.startswith("p_")] for row in rows])


def run_without_calibration(context, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runs, "collect_uncalibrated_outputs", lambda *arguments: None)
        return finish_run(context)


def drop_errors(scores):
    return {corpus: item.replace(ece=None) for corpus, item in scores.items()}


@pytest.mark.parametrize("overrides", [[], ["data.validation=0"], ["data.validation=0", "probe.discriminant=true"]])
def test_calibration_changes_probabilities_and_no_score_or_selection_input(create_context, monkeypatch, overrides):
    context, plain_context = (create_context(*PROBE, *overrides) for _ in range(2))
    record = finish_run(context)
    plain_record = run_without_calibration(plain_context, monkeypatch)
    assert drop_errors(record.scores) == drop_errors(plain_record.scores)
    assert not np.allclose(*(read_probabilities(item.directory) for item in (context, plain_context)), atol=1e-3)
    np.testing.assert_allclose(
        *(read_target_probabilities(item.directory) for item in (context, plain_context)), atol=1e-6
    )
    model, plain_model = (sser_hpc.load(item.directory) for item in (context, plain_context))
    assert (model.temperature, model.description["format"]) == (record.temperature, 3)
    assert (plain_model.temperature, plain_model.description["format"]) == (None, 1)


def test_test_and_target_labels_do_not_change_the_temperature(create_context):
    context, other_context = (create_context(*PROBE) for _ in range(2))
    splits = {
        split: [replace(clip, label="anger") for clip in getattr(context.task, split)] for split in ("test", "target")
    }
    assert finish_run(context).temperature == finish_run(other_context, **splits).temperature > 1


def test_a_probe_with_two_speakers_and_no_validation_is_not_calibrated(create_context):
    context = create_context(*PROBE, "data.validation=0", "data.test=0.5")
    assert finish_run(context).temperature is None


def test_private_voted_and_regression_runs_are_not_calibrated(create_context):
    context = create_context(*PROBE)
    task = context.task
    arrays = {
        split: np.ones((len(getattr(task, split)), len(task.classes))) for split in ("validation", "test", "target")
    }
    result = TrainingResult(arrays, {}, {})
    private_spec = apply_overrides(context.spec, {"method": "federated", "features": None, "privacy.epsilon": 1})
    voted_task = replace(task, train=[replace(clip, votes={clip.label: 2}) for clip in task.train])
    assert collect_uncalibrated_outputs(context.spec, task, result)
    assert not collect_uncalibrated_outputs(private_spec, task, result)
    assert not collect_uncalibrated_outputs(context.spec, voted_task, result)
    assert not collect_uncalibrated_outputs(context.spec, replace(task, label_type="regression"), result)


def test_an_ensemble_calibrates_the_mean_of_its_uncalibrated_members(create_context, monkeypatch, tmp_path):
    contexts, plain_contexts = (
        [create_context(*PROBE, f"probe.penalty={penalty}") for penalty in (0.01, 100)] for _ in range(2)
    )
    for context, plain_context in zip(contexts, plain_contexts, strict=True):
        finish_run(context)
        run_without_calibration(plain_context, monkeypatch)
    scores, temperature = write_average(tmp_path / "calibrated", [context.directory for context in contexts])
    plain_scores, _ = write_average(tmp_path / "plain", [context.directory for context in plain_contexts])
    assert drop_errors(scores) == drop_errors(plain_scores)
    model = sser_hpc.load(tmp_path / "calibrated")
    assert model.temperature == temperature != 1
    clips = sorted(context.task.test + context.task.target, key=lambda clip: (clip.corpus, clip.path))
    powers = sser_hpc.load(tmp_path / "plain").predict_probabilities(clips, context.store) ** (1 / temperature)
    expected = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict_probabilities(clips, context.store), expected, atol=1e-6)
    np.testing.assert_allclose(read_probabilities(tmp_path / "calibrated"), expected, atol=1e-4)


def test_a_heads_held_out_logits_equal_those_of_a_refit_without_the_speaker():
    rows = np.random.default_rng(0).normal(size=(30, 8)).astype(np.float32)
    labels = np.arange(30) % 3
    head = ridge.fit_head(rows, labels, 3, 1.0, np.arange(30) // 6)
    design = np.column_stack([rows, np.ones(30)])
    targets = np.eye(3)[labels] - 1 / 3
    full, refitted = (Ridge(fit_intercept=False).fit(design[start:], targets[start:]) for start in (0, 6))
    scale = np.linalg.norm(head.weights) / np.linalg.norm(full.coef_)
    np.testing.assert_allclose(head.held_out_logits[:6], scale * refitted.predict(design[:6]), atol=1e-3)


def test_a_discriminants_held_out_logits_are_at_chance_on_noise():
    labels = np.arange(80) % 8
    accuracies = []
    for seed in range(20):
        rows = np.random.default_rng(seed).normal(size=(80, 40)).astype(np.float32)
        head = ridge.fit_discriminant_head(rows, labels, 8, np.arange(80) // 16, 100.0)
        accuracies.append(np.mean(head.held_out_logits.argmax(axis=1) == labels))
    assert np.mean(accuracies) == pytest.approx(1 / 8, abs=0.04)


@pytest.mark.parametrize("has_target", [True, False])
def test_the_temperature_of_a_run_or_ensemble_with_a_target_does_not_raise_confidence(
    create_context, monkeypatch, tmp_path, has_target
):
    def collect_error_free_outputs(*arguments):
        outputs = collect_uncalibrated_outputs(*arguments)
        return replace(outputs, fit_labels=outputs.fit_probabilities.argmax(axis=1))

    monkeypatch.setattr(runs, "collect_uncalibrated_outputs", collect_error_free_outputs)
    context = create_context(*PROBE, *([] if has_target else ["data.target=null"]))
    temperature = finish_run(context).temperature
    _, ensemble_temperature = write_average(tmp_path / "ensemble", [context.directory] * 2)
    assert ensemble_temperature == pytest.approx(temperature, rel=1e-3)
    assert temperature == 1 if has_target else temperature < 1


def test_an_ensemble_is_rebuilt_only_after_its_code_changes(create_context, monkeypatch, tmp_path):
    context = create_context(*PROBE)
    finish_run(context)
    arguments = tmp_path, [context.directory] * 2, None
    temperature = ensembles._build_ensemble(*arguments)["temperature"]
    monkeypatch.setattr("sser_hpc.execution.averaging.fit_temperature", lambda *arguments, **options: 7.0)
    assert ensembles._build_ensemble(*arguments)["temperature"] == temperature != 7.0
    monkeypatch.setattr(ensembles, "get_ensemble_versions", lambda: {"ensemble code": "edited"})
    assert ensembles._build_ensemble(*arguments)["temperature"] == 7.0
