"""Whole fine-tuning runs in this process."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from sser_hpc.errors import UserError
from sser_hpc.execution.runs import perform_run_alone
from sser_hpc.inference.model import Model
from sser_hpc.methods.finetune import training
from sser_hpc.methods.finetune.batches import BatchSampler
from sser_hpc.methods.finetune.objective import ProbeObjective
from sser_hpc.methods.finetune.selection import choose_final_model
from sser_hpc.planning.planner import count_ranks
from sser_hpc.spec.loader import apply_overrides, load_spec
from sser_hpc.workspace.uncalibrated import read_uncalibrated_outputs
from tests.helpers import ROOT, read_csv
from tests.methods.finetune_contexts import ToneExperiment, finish_run, read_record, read_weights


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return ToneExperiment(tmp_path_factory.mktemp("tones")).write_files()


def read_probabilities(context):
    rows = read_csv(context.directory / "predictions.csv")
    return np.array([[float(row[f"p_{name}"]) for name in context.task.classes] for row in rows])


@pytest.mark.parametrize(("weights", "tensor_count"), [("lora", 24), ("full", 30)])
def test_the_saved_model_has_only_trained_weights_and_repeats_the_predictions(
    experiment, tmp_path, weights, tensor_count
):
    context = experiment.create_context(tmp_path, f"finetune.weights={weights}")
    finish_run(context)
    names = [name for name in read_weights(tmp_path) if name.startswith("encoder/")]
    assert len(names) == tensor_count  # of layers 2 and 3
    model = Model(tmp_path)
    assert model.description["features"]["encoder"]["revision"] == context.spec.features.encoder.revision
    paths = [row["path"] for row in read_csv(tmp_path / "predictions.csv")]
    probabilities = [
        list(prediction.probabilities.values()) for prediction in model.predict(paths, require_speech=False)
    ]
    np.testing.assert_allclose(probabilities, read_probabilities(context), atol=1e-4)
    np.testing.assert_array_equal(model.embed(paths[2:3])[0], model.embed(paths)[2])


def test_training_starts_from_the_probe_and_lowers_its_loss(experiment, tmp_path):
    overrides = "finetune={crop: 1, dropout: 0, label_smoothing: 0, batch_size: 16}"
    context = experiment.create_context(tmp_path, overrides)
    rng = np.random.default_rng(0)  # the probe already fits the true labels
    shuffled_clips = [replace(clip, label=rng.choice(context.task.classes)) for clip in context.task.train]
    context = replace(context, task=replace(context.task, train=shuffled_clips))
    probe = training.fit_probe(context)
    run = training.FinetuningRun(context, probe, training.Replicas())
    clips = context.task.train
    labels = [context.task.classes.index(clip.label) for clip in clips]

    def predict_training_clips():
        vectors = training.FinetunedVectors(run.network, context.store)
        vectors.add_entries(clip.digest for clip in clips)
        return probe.predict_probabilities(clips, vectors)

    initial = predict_training_clips()
    np.testing.assert_allclose(initial, probe.predict_probabilities(clips, context.store), atol=2e-3)
    run.train_until(4)
    initial_loss, final_loss = (
        -np.log(values[np.arange(len(clips)), labels]).mean() for values in (initial, predict_training_clips())
    )
    assert final_loss < 0.8 * initial_loss


def test_a_kept_probe_equals_the_probe_of_all_training_and_validation_speakers(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "choose_final_model", lambda *arguments: "probe")
    context = experiment.create_context(tmp_path / "finetune", "finetune.keep=auto")
    finish_run(context)
    probe_context = experiment.create_context(
        tmp_path / "probe", "method=probe", "data.validation=0", "features.encoder.output=states"
    )
    finish_run(probe_context)
    assert context.task.validation
    predictions = (read_uncalibrated_outputs(item.directory).predictions for item in (context, probe_context))
    np.testing.assert_allclose(*predictions, atol=1e-4)
    assert "probe_kept" in read_record(context.directory)["warning_codes"]
    assert all(name.startswith("probe/") for name in read_weights(context.directory))
    assert Model(context.directory).predictor.network is None


def test_refitting_changes_test_predictions_and_no_validation_score(experiment, tmp_path):
    contexts = [experiment.create_context(tmp_path / flag, f"finetune.refit={flag}") for flag in ("true", "false")]
    refitted, plain = (finish_run(context)[-1] for context in contexts)
    assert refitted["validation_loss"] == plain["validation_loss"]
    assert not np.allclose(*map(read_probabilities, contexts), atol=1e-4)


def test_a_resumed_run_with_fresh_augmentation_and_an_adversary_gives_the_same_weights(experiment, tmp_path):
    overrides = experiment.target_override, "finetune={loss: dann, augmentation: degradation, copies: null}"
    finish_run(experiment.create_context(tmp_path / "whole", *overrides))
    context = experiment.create_context(tmp_path / "resumed", *overrides)
    reports = perform_run_alone(context, synthetic=True)
    assert [next(reports)["step"], next(reports)["step"]] == [2, 4]
    reports.close()
    assert [line["step"] for line in finish_run(context)] == [4]
    torch.testing.assert_close(read_weights(context.directory), read_weights(tmp_path / "whole"), atol=0, rtol=0)


def compute_norm_loss(source, target, labels, predictions):
    return source.square().mean()


@pytest.mark.parametrize(
    ("loss", "protocol"),
    [
        ("finetune.loss=dan", "adaptation"),
        ("plugins={loss: 'tests.methods.test_finetune:compute_norm_loss', loss_needs_target: false}", "zero-shot"),
    ],
)
def test_the_weight_of_an_added_loss_changes_the_encoder(experiment, tmp_path, loss, protocol):
    weights = []
    for weight in "0.01", "10":
        overrides = experiment.target_override, "probe.scaling=source", loss, f"finetune.loss_weight={weight}"
        finish_run(experiment.create_context(tmp_path / weight, *overrides))
        weights.append(read_weights(tmp_path / weight)["encoder/layers.0.fc1.lora_B.default.weight"])
    assert not torch.allclose(*weights, atol=1e-3)
    assert read_record(tmp_path / "10")["protocol"]["target"] == protocol


@pytest.mark.parametrize("augmentation", ["prosody", "degradation"])
def test_a_cached_copy_equals_the_same_copy_computed_in_the_step(experiment, tmp_path, augmentation):
    overrides = f"finetune={{augmentation: {augmentation}, copies: 1, augmented_fraction: 1}}"
    context = experiment.create_context(tmp_path, overrides)
    clip_count = len(context.task.train)
    sampler = BatchSampler(context, np.full(clip_count, 1 / clip_count), reads_target=False)
    draws = sampler.draw_batch(np.random.default_rng(0))
    assert not {draw.item.id for draw in draws} & {clip.digest for clip in context.task.train}
    settings = context.spec.features.encoder
    computed_clips = sampler.load_states([replace(draw, is_cached=False) for draw in draws], settings)
    for cached, computed in zip(sampler.load_states(draws, settings), computed_clips, strict=True):
        np.testing.assert_array_equal(cached.states, computed.states)
        np.testing.assert_array_equal(cached.pooled.reshape(2, 3, -1)[:, 0], computed.pooled.reshape(2, -1))


def test_regression_predicts_in_the_labels_units(experiment, tmp_path):
    context = experiment.create_context(tmp_path, "data.dimensions=[arousal]", "finetune.keep=auto")
    lines = finish_run(context)
    assert lines[-1]["ccc_loss"] < 0.5
    predicted = Model(tmp_path).predictor.predict_probabilities(context.task.test, context.store)
    assert np.abs(predicted[:, 0] - [clip.values["arousal"] for clip in context.task.test]).mean() < 50


def test_minority_votes_enter_the_loss(experiment, tmp_path):
    context = experiment.create_context(tmp_path)
    probe = training.fit_probe(context)
    voted_clips = [
        replace(clip, votes={"neutral": 1, "anger": 1, "sadness": 1, clip.label: 2}) for clip in context.task.train
    ]
    clips = context.task.train[:5]
    vectors = torch.tensor(np.concatenate([context.store.read(clip.digest, "pooled") for clip in clips]))
    spec = apply_overrides(context.spec, {"finetune.dropout": 0, "finetune.label_smoothing": 0})
    voted_context = replace(context, spec=spec, task=replace(context.task, train=voted_clips))
    (loss,) = ProbeObjective(voted_context, probe)(vectors, list(range(5)))
    fractions = [[0.5 if name == clip.label else 0.25 for name in context.task.classes] for clip in clips]
    expected = -(np.log(probe.predict_probabilities(clips, context.store)) * fractions).sum(axis=1).mean()
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_a_diverging_run_fails_with_the_rate_to_lower(experiment, tmp_path):
    finish_run(experiment.create_context(tmp_path, "finetune.learning_rate=1e30"))
    assert "finetune.learning_rate" in json.dumps(read_record(tmp_path)["error"])


@pytest.mark.parametrize(
    ("probe_errors", "finetuned_errors", "expected"),
    [
        ([0, 1], [2, 3, 4, 5, 6, 7], "probe"),
        ([0, 1], [2, 3], "average"),
        ([0, 1], [2], "average"),
        ([0, 1], [], "average"),  # two clips are weak evidence
        (range(10), [], "finetuned"),
        ([], [], "probe"),
    ],
)
def test_the_final_model_by_each_models_wrong_clips(probe_errors, finetuned_errors, expected):
    targets = np.tile([1.0, 0.0], (40, 1))
    probe, finetuned = targets.copy(), targets.copy()
    probe[list(probe_errors)] = [0, 1]
    finetuned[finetuned_errors] = [0, 1]
    assert choose_final_model(probe, finetuned, targets, np.full(40, 1 / 40)) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("finetune.loss=dan", "adapts to a `data.target`"),
        ("finetune.loss=mmd", "Choose from: dan"),
        ("features.set=logmel", "needs `features.set: encoder`"),
        ("features.encoder.output=pooled", "output: states"),
        ("features.encoder={layers: [4], frozen_layers: 4}", "no layer is left to train"),
        ("resources.train.tasks=17", "cannot exceed finetune.batch_size"),
    ],
)
def test_an_invalid_spec_is_refused(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_spec(ROOT / "jobs/finetune.yaml", [override])


def test_only_finetune_runs_on_several_tasks():
    specs = (
        load_spec(ROOT / "jobs/finetune.yaml", ["resources.train.tasks=3", f"method={name}"])
        for name in ("finetune", "probe")
    )
    assert list(map(count_ranks, specs)) == [3, 1]
