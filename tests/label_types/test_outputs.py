"""Records, summaries and reports of regressions, votes and official splits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score

from sser_hpc.cli.summary import print_results
from sser_hpc.corpora.clips import Clip
from sser_hpc.execution.averaging import write_average
from sser_hpc.execution.listing import find_best_score
from sser_hpc.execution.objectives import evaluate_check
from sser_hpc.execution.run_progress import format_progress
from sser_hpc.workspace.metrics_log import read_run_progress
from tests.helpers import read_csv
from tests.label_types.experiments import CLASSES, STORED_MODEL, ScoredExperiment, make_regression_task, make_task
from tests.label_types.test_definitions import compute_reference_ccc


@pytest.fixture
def experiment(tmp_path):
    return ScoredExperiment(tmp_path)


def add_noise(labels, deviation, seed):
    return labels + np.random.default_rng(seed).normal(0, deviation, labels.shape)


def compute_mean_ccc(labels, predicted):
    return np.mean(list(map(compute_reference_ccc, labels.T, predicted.T)))


def make_official_task(speaker_overlap, get_speaker=lambda index: f"s{index % 6}"):
    """Return a task with two test sets, its class indices, and probabilities that are all correct on Test1 alone."""
    labels = np.tile([0, 0, 0, 1, 2], 12)
    clips = [
        Clip("talks", f"{index:03}.wav", get_speaker(index), CLASSES[label], test_set=f"Test{1 + index // 30}")
        for index, label in enumerate(labels)
    ]
    predicted = np.concatenate([labels[:30], np.random.default_rng(0).integers(3, size=30)])
    return (
        make_task(CLASSES, clips, is_official_split=True, speaker_overlap=speaker_overlap),
        labels,
        np.eye(3)[predicted],
    )


def read_summary(experiment, capsys):
    print_results(experiment.results, experiment.directory)
    return " ".join(capsys.readouterr().out.split())


def test_a_regression_is_shown_by_ccc_everywhere(experiment, capsys):
    task, labels = make_regression_task()
    predicted = add_noise(labels, 1, seed=1)
    run_directory = experiment.add_run(None, task, predicted)
    expected = compute_mean_ccc(labels, predicted)
    expected_valence = compute_reference_ccc(labels[:, 1], predicted[:, 1])
    summary = read_summary(experiment, capsys)
    assert f"talks: CCC {expected:.3f}," in summary
    assert f"valence: CCC {expected_valence:.3f}," in summary
    [row] = experiment.results.to_dataframe().to_dict("records")
    assert (row["ccc"], row["ccc_valence"]) == pytest.approx((expected, expected_valence))
    assert find_best_score(experiment.results).value == pytest.approx(expected)
    assert "UAR" not in summary + experiment.write_report()
    [scores] = experiment.read_table("scores")
    assert float(scores["95% low"]) < float(scores["CCC"]) < float(scores["95% high"])
    assert float(scores["CCC"]) == pytest.approx(expected, abs=1e-4)
    assert float(experiment.read_table("scores-by-dimension")[1]["CCC"]) == pytest.approx(expected_valence, abs=1e-4)
    assert json.loads((run_directory / "run.json").read_text())["format"] == 2


def test_regressions_are_tested_by_speaker_and_seeds_are_not_scored_as_an_ensemble(experiment):
    task, labels = make_regression_task()
    scores = {"noisy": [], "accurate": []}
    for variant, deviation in ("noisy", 1.5), ("accurate", 0.3):
        for seed in range(1, 4):
            predicted = add_noise(labels, deviation, seed)
            experiment.add_run(variant, task, predicted, seed=seed)
            scores[variant].append(compute_mean_ccc(labels, predicted))
    experiment.write_report()
    [row] = experiment.read_table("paired-tests")
    assert float(row["Δ CCC"]) == pytest.approx(np.mean(scores["accurate"]) - np.mean(scores["noisy"]), abs=0.01)
    assert float(row["p"]) < 0.05


def test_runs_with_other_labels_are_not_paired(experiment):
    task, labels = make_regression_task()
    shifted_clips = [
        replace(clip, values={name: value + 1 for name, value in clip.values.items()}) for clip in task.test
    ]
    experiment.add_run("first", task, labels)
    experiment.add_run("shifted", replace(task, test=shifted_clips), labels)
    experiment.write_report()
    assert "differ from the baseline's" in experiment.read_table("paired-tests")[0]["why no test"]


def test_variants_with_different_metrics_get_a_table_each(experiment):
    experiment.add_run("values", *make_regression_task())
    task, _, probabilities = make_official_task("none")
    experiment.add_run("classes", task, probabilities)
    experiment.write_report()
    assert [row["variant"] for row in experiment.read_table("scores-ccc")] == ["values"]
    assert {row["variant"] for row in experiment.read_table("scores-uar")} == {"classes"}


def average_runs(experiment, task, predictions):
    directories = [experiment.add_run(None, task, values) for values in predictions]
    for directory in directories:
        shutil.copytree(STORED_MODEL, directory / "model")
    return write_average(experiment.directory / "mean", directories)[0]


def test_an_ensemble_of_regressions_scores_the_mean_values(experiment):
    task, labels = make_regression_task()
    predictions = [add_noise(labels, 1, seed) for seed in (1, 2)]
    scores = average_runs(experiment, task, predictions)
    assert scores["talks"].ccc == pytest.approx(compute_mean_ccc(labels, np.mean(predictions, axis=0)), abs=1e-5)
    rows = read_csv(experiment.directory / "mean/predictions.csv")
    assert [float(row["label_valence"]) for row in rows] == labels[:, 1].tolist()


def test_an_ensemble_keeps_the_votes_and_ties(experiment):
    clips = [Clip("talks", "1.wav", "s", "anger", votes={"anger": 3, "fear": 1})]
    clips.append(Clip("talks", "2.wav", "s", "", votes={"fear": 2, "sadness": 2}))
    predictions = np.array([[[1, 0, 0], [0, 1, 0]], [[0.5, 0.5, 0], [0, 0, 1]]])  # their mean equals the votes
    [scores] = average_runs(experiment, make_task(CLASSES, clips), predictions).values()
    assert (scores.uar, scores.clips, scores.vote_clips) == (1, 1, 2)
    assert (scores.js_divergence, scores.cosine_similarity) == pytest.approx((0, 1), abs=1e-6)
    experiment.write_report()
    assert float(experiment.read_table("against-the-listeners-votes")[0]["JS divergence"]) > 0.1


def test_test_sets_are_scored_apart_by_the_primary_metric(experiment):
    task, labels, probabilities = make_official_task("none")
    experiment.add_run(None, task, probabilities, metric="weighted_f1")
    expected = {
        "talks/Test1": 1,
        "talks/Test2": f1_score(labels[30:], probabilities[30:].argmax(1), average="weighted"),
    }
    [run] = experiment.results.runs
    assert {name: run.get_score(name) for name in run.scores} == pytest.approx(expected)
    assert run.is_source("talks/Test2")
    assert "weighted F1 on talks/Test2" in experiment.write_report()
    rows = experiment.read_table("scores")
    assert {row["scored on"]: float(row["weighted F1"]) / 100 for row in rows} == pytest.approx(expected, abs=1e-5)
    assert float(rows[1]["95% low"]) < float(rows[1]["weighted F1"]) < float(rows[1]["95% high"])


@pytest.mark.parametrize(
    ("overlap", "get_speaker", "notice"),
    [
        ("shared", lambda index: f"s{index % 6}", "speakers shared with training"),
        ("unknown", lambda index: f"s{index % 6}" if index % 7 else "", "speaker ids missing"),
    ],
)
def test_every_score_names_a_speaker_overlap_and_statistics_abstain(experiment, capsys, overlap, get_speaker, notice):
    task, _, probabilities = make_official_task(overlap, get_speaker)
    for variant, seed in ("a", 0), ("a", 1), ("b", 0), ("b", 1):
        experiment.add_run(variant, task, np.roll(probabilities, seed + (variant == "b"), axis=0), seed=seed)
    assert set(experiment.results.to_dataframe().speaker_overlap) == {overlap}
    assert f"clips ({notice})" in read_summary(experiment, capsys)
    assert f"{overlap}_speakers" in find_best_score(experiment.results).caveats
    experiment.write_report()
    assert {(row["official split"], "95% low" in row) for row in experiment.read_table("scores")} == {(notice, False)}
    assert {("p" in row, "official split" in row["why no test"]) for row in experiment.read_table("paired-tests")} == {
        (False, True)
    }


def test_identified_test_speakers_keep_their_interval_when_only_training_ids_are_missing(experiment):
    task, _, probabilities = make_official_task("unknown")
    experiment.add_run(None, task, probabilities)
    experiment.write_report()
    assert {(row["official split"], "95% low" in row) for row in experiment.read_table("scores")} == {
        ("speaker ids missing", True)
    }


def test_the_report_names_the_release_and_the_encoders_revision(experiment):
    model_directory = experiment.add_run(None, *make_regression_task()) / "model"
    model_directory.mkdir()
    (model_directory / "model.json").write_text('{"features": {"encoder": {"model": "org/net", "revision": "abc123"}}}')
    page = experiment.write_report()
    assert "org/net, revision abc123" in page
    assert "sser_hpc 0.1.0" in page  # the stored experiment's


@pytest.mark.parametrize(
    ("select", "split"), [("validation", "validation"), ("label_free", "validation"), ("oracle", "target")]
)
def test_a_regression_sweep_reads_target_labels_only_as_an_oracle(select, split):
    task, labels = make_regression_task()
    task = replace(task, validation=task.test, target=task.test)
    predictions = {"validation": add_noise(labels, 1, seed=1), "target": add_noise(labels, 3, seed=2)}
    check = evaluate_check(task, predictions, select, adapts=True)
    assert check["objective"] == pytest.approx(compute_mean_ccc(labels, predictions[split]))


def test_the_objective_and_status_follow_the_primary_metric(tmp_path):
    task, labels, probabilities = make_official_task("none")
    task = replace(task, validation=task.test[30:])
    check = evaluate_check(task, {"validation": probabilities[30:]}, "validation", adapts=False, metric="weighted_f1")
    expected = f1_score(labels[30:], probabilities[30:].argmax(axis=1), average="weighted")
    assert check["objective"] == pytest.approx(expected)
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "steps": 2, "seconds": 1} | check) + "\n")
    assert f"validation weighted F1 {100 * expected:.1f}" in format_progress(
        read_run_progress(tmp_path, is_private=False)
    )
