"""A regression sweep and an official protocol through the command line, on tones whose pitch gives their labels."""

import csv
import io
import json

import pytest

import sser_hpc
from tests.corpora.trees import write_msp_podcast
from tests.helpers import launch_spec, run_cli, write_manifest, write_tone

pytestmark = pytest.mark.slow
HEADER = "path", "speaker", "arousal", "valence"
SPEC = """
method: source_only
data: {source: [%s], validation: 0.2, test: 0.5}
features: {set: logmel}
network: {steps: 100, batch_size: 16, width: 16}
sweep: {trials: 3, seeds: [0, 1], space: {network.learning_rate: {low: 0.003, high: 0.02, log: true}}}
ensemble: {trials: 2}
resources: {train: {cpus: 1}}
"""


def write_ratings(directory, speakers, offset=0):
    rows = [
        (
            write_tone(directory / f"{speaker}-{level}.wav", 200 + 40 * level + index + offset),
            speaker,
            10 * level,
            -level / 4,
        )
        for index, speaker in enumerate(speakers)
        for level in range(8)
    ]
    return write_manifest(directory / "ratings.csv", rows, HEADER)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regression")
    spec = directory / "regression.yaml"
    spec.write_text(SPEC % write_ratings(directory / "train", [f"s{index}" for index in range(12)]))
    return launch_spec(spec, directory / "runs", "report.figures=true", "sweep.prune=false")


def test_the_winner_has_the_best_validation_ccc_and_predicts_in_the_labels_units(sweep):
    results = sser_hpc.load_experiment(sweep.directory).load_results()
    assert results.best_run.objective == max(run.validation_score for run in results.runs)
    dimensions = results.best_run.scores["ratings"].dimensions
    assert min(scores.ccc for scores in dimensions.values()) > 0.8
    assert results.ensembles[0].scores["ratings"].ccc > 0.8
    assert "UAR" not in sweep.text


def test_the_report_has_scatter_plots_and_no_confusion_matrix(sweep):
    file_names = {path.name for path in (sweep.directory / "report").iterdir()}
    assert "predicted-against-true-values.pdf" in file_names
    assert not [name for name in file_names if "confusion" in name]


def test_predict_repeats_the_values_of_the_run(sweep):
    expected = sweep.read_predictions()[0]
    model = sweep.directory / sweep.results["best"] / "model"
    output = run_cli("predict", model, expected["path"], "--csv", "--allow-non-speech").text
    [actual] = csv.DictReader(io.StringIO(output))
    assert list(actual) == ["path", "predicted_arousal", "predicted_valence"]
    for column in "predicted_arousal", "predicted_valence":
        assert float(actual[column]) == pytest.approx(float(expected[column]), abs=0.01)
    prediction = sser_hpc.load(model).predict(expected["path"], require_speech=False)
    assert prediction.values["valence"] == pytest.approx(float(expected["predicted_valence"]), abs=0.001)
    assert json.loads((model / "model.json").read_text())["format"] == 3  # release 0.2.0 reads up to 2


def test_evaluate_scores_new_speakers_and_explain_refuses(sweep, tmp_path):
    manifest = write_ratings(tmp_path, list("abcde"), offset=12)
    evaluation = json.loads(run_cli("evaluate", sweep.directory, manifest, "--json").text)
    assert 0.8 < evaluation["interval"][0] <= evaluation["ccc"] <= evaluation["interval"][1]
    assert "needs a model of classes" in run_cli("explain", sweep.directory, manifest, status=None).text


def test_an_official_protocol_scores_each_split_apart_and_against_the_votes(tmp_path):
    write_msp_podcast(tmp_path)
    overrides = f"data.root={tmp_path}", "features.set=logmel", "data.votes=distribution"
    overrides += "method=source_only", "network={steps: 20, width: 16}"
    outcome = launch_spec("jobs/protocols/msp_podcast.yaml", tmp_path / "runs", *overrides)
    [run] = outcome.results["runs"]
    assert list(run["scores"]) == ["msp-podcast/Test1", "msp-podcast/Test2"]
    assert run["validation_score"] == run["validation_scores"]["msp-podcast"]["macro_f1"]
    assert "msp-podcast (validation): UAR" in outcome.text
    arguments = "evaluate", outcome.directory, "msp-podcast", "--root", tmp_path, "--skip-seen", "--json"
    test_sets = json.loads(run_cli(*arguments).text)["test_sets"]
    for name, scores in run["scores"].items():
        assert scores["speaker_overlap"] == test_sets[name]["speaker_overlap"] == "unknown"
        for metric in "uar", "js_divergence":
            assert test_sets[name][metric] == pytest.approx(scores[metric], abs=1e-4)
