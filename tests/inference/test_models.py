import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml
from typer.testing import CliRunner

import sser_hpc
from sser_hpc.analysis.explanation.recordings import explain_recordings
from sser_hpc.cli.main import app
from sser_hpc.corpora.speech_synthesis import PROSODY, SAMPLE_RATE, synthesize_utterance
from sser_hpc.corpora.synthetic import DOMAINS
from sser_hpc.errors import UserError
from sser_hpc.features.pretrained import get_encoder_directory, pin_encoder
from sser_hpc.inference.ensemble_format import write_ensemble_model
from sser_hpc.inference.recordings import collect_clips
from sser_hpc.methods.registry import METHODS
from sser_hpc.spec.analysis import ExplainConfig
from sser_hpc.spec.encoder import EncoderConfig
from tests.helpers import TINY_HDA, launch_spec, read_csv, write_manifest

pytestmark = pytest.mark.xdist_group("models")
FEDERATION = {"features.set": "fedemonet", "federated": {"algorithm": "centralised", "rounds": 1, "pso.fit": "none"}}
PLUGIN_SOURCE = """
def compute_mean_distance(source, target, labels, probabilities):
    return (source.mean(0) - target.mean(0)).square().mean()
"""
# `finetune` needs an encoder, and has its own tests.
VARIANTS = {name: {"method": name} for name in METHODS if name not in ("extract", "finetune")} | {
    "custom": {"method": "custom", "plugins.loss": "mean_loss:compute_mean_distance"},
    "federated": {"method": "federated", **FEDERATION},
    "private_head": {"method": "private_head", "privacy.epsilon": 8, "federated.algorithm": "centralised"},
    "by speaker": {"method": "probe", "probe.scaling": "speaker"},
    "network by speaker": {"method": "source_only", "network.scaling": "speaker"},
    "whisper": {"method": "coral", "features.set": "encoder"},
}


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def write_recordings(directory, domain, speakers, labels):
    directory.mkdir()
    rng = np.random.default_rng(len(directory.name))
    rows = []
    for speaker in speakers:
        for label in labels:
            waveform = synthesize_utterance(PROSODY[label], DOMAINS[domain], rng.normal(size=2), rng)
            path = directory / f"{speaker}-{label}.wav"
            soundfile.write(path, waveform, SAMPLE_RATE)
            rows.append((path, speaker, label))
    return write_manifest(directory.with_suffix(".csv"), rows)


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """Return a directory with each variant's model, predictions and record, moved out of a deleted workspace."""
    models_directory = tmp_path_factory.mktemp("models")
    labels = ["anger", "fear", "sadness"]
    data = {
        "source": write_recordings(
            models_directory / "studio", "synthetic-studio", ["Ann", "Bo", "Cy", "03", "Ed"], labels
        ),
        "target": write_recordings(
            models_directory / "phones", "synthetic-phone", ["Fa", "Gil", "Hu"], ["anger", "neutral", "sadness"]
        ),
        "public": write_recordings(models_directory / "the-hall", "synthetic-hall", ["Ida", "Jo"], labels),
    }
    spec = {
        "method": "hda",
        "data": {key: str(path) for key, path in data.items()} | {"test": 0.4, "labels": labels},
        "features.encoder.model": str(
            get_encoder_directory(pin_encoder(EncoderConfig(model="openai/whisper-tiny"), download=True))
        ),
        "network.steps": 5,
        "federated.model": {"size": "small", "frames": 64},
        "grid": {"variants": VARIANTS},
    }
    (models_directory / "spec.yaml").write_text(yaml.safe_dump(spec))
    (models_directory / "mean_loss.py").write_text(PLUGIN_SOURCE)
    launch = launch_spec(models_directory / "spec.yaml", models_directory / "out", *TINY_HDA, cwd=models_directory)
    assert len(read_csv(launch.directory / "report/uar-side-by-side.csv")) == len(VARIANTS)
    for record in launch.results["runs"]:
        (launch.directory / record["model"]).rename(models_directory / record["variant"])
        (launch.directory / record["predictions"]).rename(models_directory / f"{record['variant']}.csv")
        (models_directory / f"{record['variant']}.json").write_text(json.dumps(record))
    shutil.rmtree(models_directory / "out")
    return models_directory


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_moved_model_reproduces_its_runs_predictions(models_directory, tmp_path, variant):
    expected_rows = read_csv(models_directory / f"{variant}.csv")
    columns = ["p_anger", "p_fear", "p_sadness"]
    rows = [(row["path"], row["speaker"], "", row["corpus"]) for row in expected_rows]
    manifest = write_manifest(tmp_path / "unlabelled.csv", rows, ("path", "speaker", "label", "corpus"))
    output = invoke_cli("predict", models_directory / variant, manifest, "--csv").stdout
    actual_rows = {row["path"]: row for row in csv.DictReader(io.StringIO(output))}
    assert output.startswith(f"path,predicted,{','.join(columns)}\n")
    assert {row["corpus"] for row in expected_rows} == {"studio", "phones"}
    # An encoder in bfloat16 rounds differently in a batch of another size.
    tolerance = 0.02 if variant == "whisper" else 1e-4
    for row in expected_rows:
        actual_row = actual_rows[row["path"]]
        expected = [float(row[column]) for column in columns]
        assert [float(actual_row[column]) for column in columns] == pytest.approx(expected, abs=tolerance)
        assert actual_row["predicted"] == row["predicted"]


def test_a_class_aware_model_predicts_a_clip_without_its_speaker(models_directory, target_row):
    model = sser_hpc.load(models_directory / "by speaker")
    assert model.description["format"] == 3  # release 0.2.0 reads up to 2
    assert sum(model.predict(target_row["path"]).probabilities.values()) == pytest.approx(1)


def test_the_api_warns_only_when_files_without_a_speaker_are_scaled_together(models_directory, recwarn):
    model = sser_hpc.load(models_directory / "by speaker")
    for source in "phones.csv", "phones/Fa-anger.wav":
        model.predict(models_directory / source)
    assert not [warning for warning in recwarn if "scaled together" in str(warning.message)]
    with pytest.warns(UserWarning, match="scaled together") as warnings:
        model.predict(models_directory / "phones")
    assert warnings[0].filename == __file__


@pytest.fixture
def hda_model(models_directory):
    return sser_hpc.load(models_directory / "hda")


@pytest.fixture
def target_row(models_directory):
    """Return the run's prediction for one clip of the target."""
    return read_csv(models_directory / "hda.csv")[0]


def find_prediction(predictions, path):
    return next(prediction for prediction in predictions if prediction.path == path)


def test_a_file_a_directory_and_arrays_are_all_scaled_as_the_target(models_directory, hda_model, target_row):
    path = target_row["path"]
    samples, rate = soundfile.read(path, dtype="int16")
    arrays = (
        samples,
        samples / 2**15,
        np.stack([samples, samples]),
        torch.tensor(samples / 2**15, requires_grad=True)[:, None],
    )
    predictions = [hda_model.predict(path), find_prediction(hda_model.predict(models_directory / "phones"), path)]
    predictions += [hda_model.predict(array, rate) for array in arrays]
    for prediction in predictions:
        assert prediction.probabilities["anger"] == pytest.approx(float(target_row["p_anger"]), abs=1e-4)


def test_fit_scaling_and_corpus_override_the_default_corpus(models_directory, hda_model, target_row):
    path = target_row["path"]
    default = find_prediction(hda_model.predict(models_directory / "phones"), path)
    fitted = find_prediction(hda_model.predict(models_directory / "phones", fit_scaling=True), path)
    assert fitted.probabilities["fear"] > 0 == default.probabilities["fear"]
    assert hda_model.predict(path, corpus="studio").probabilities != default.probabilities


def test_an_array_without_a_valid_rate_is_refused(hda_model, target_row):
    samples, rate = soundfile.read(target_row["path"], dtype="int16")
    with pytest.raises(UserError, match="needs its sample rate"):
        hda_model.predict(samples)
    for arguments in ((samples, rate),), ([samples, samples], rate), (samples, 16):
        with pytest.raises(UserError, match="rate"):
            hda_model.predict(*arguments)


def test_an_array_of_paths_is_treated_as_a_list(hda_model, target_row):
    assert hda_model.predict(np.array([target_row["path"]])) == [hda_model.predict(target_row["path"])]


def test_an_unusable_recording_is_named_and_the_others_are_still_predicted(models_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(models_directory / "phones/Fa-anger.wav", "=1+1.wav")
    Path("empty.wav").touch()
    result = invoke_cli("predict", models_directory / "hda", "empty.wav", "=1+1.wav", "--csv", exit_code=1)
    assert result.stdout.splitlines()[1].startswith("'=1+1.wav,")
    assert "Left out: empty.wav: unreadable" in result.stderr
    assert "scaled as phones, and so never fear" in result.stderr
    manifest = write_manifest(tmp_path / "listed.csv", [("gone.wav", "a", ""), ("=1+1.wav", "a", "")])
    result = invoke_cli("predict", models_directory / "hda", manifest, "--csv", exit_code=1)
    assert len(result.stdout.splitlines()) == 2
    assert "gone.wav: No such file" in result.stderr


@pytest.mark.parametrize(
    ("model_name", "options", "message"),
    [
        ("network by speaker", [], "Give a CSV manifest"),
        ("hda", ["--corpus", "x"], "Its corpora are: studio, phones"),
        ("phones", [], "is not a model"),
    ],
)
def test_predict_refuses_invalid_arguments_with_the_cause(models_directory, model_name, options, message):
    assert (
        message
        in invoke_cli(
            "predict", models_directory / model_name, models_directory / "phones/Fa-anger.wav", *options, exit_code=1
        ).stderr
    )


def test_pickled_weights_are_refused_and_not_run(models_directory, tmp_path):
    class MarkerPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(MarkerPayload(), shutil.copytree(models_directory / "probe", tmp_path / "model") / "weights.safetensors")
    with pytest.raises(UserError, match="damaged"):
        sser_hpc.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("variant", ["hda", "federated", "private_head", "by speaker"])
def test_evaluate_reproduces_the_runs_scores_and_refuses_its_training_speakers(models_directory, variant):
    scores = json.loads((models_directory / f"{variant}.json").read_text())["scores"]
    assert (
        "trained or validated on"
        in invoke_cli("evaluate", models_directory / variant, models_directory / "studio.csv", exit_code=1).stderr
    )
    held_out = json.loads(
        invoke_cli(
            "evaluate", models_directory / variant, models_directory / "studio.csv", "--skip-seen", "--json"
        ).stdout
    )
    target = json.loads(
        invoke_cli("evaluate", models_directory / variant, models_directory / "phones.csv", "--json").stdout
    )
    assert (held_out["confusion"], target["confusion"]) == (
        scores["studio"]["confusion"],
        scores["phones"]["confusion"],
    )
    assert target["protocol"].startswith("Zero-shot" if variant in ("federated", "private_head") else "Not zero-shot")


@pytest.mark.parametrize("file", ["other.csv", "phones.csv"])  # the second has the name of the run's target
@pytest.mark.parametrize("variant", ["probe", "private_head"])
def test_a_training_speaker_is_recognized_in_another_manifest_and_spelling(models_directory, tmp_path, variant, file):
    [name, *_] = json.loads((models_directory / f"{variant}.json").read_text())["protocol"]["speakers"]["train"][
        "studio"
    ]
    rows = [
        (models_directory / f"phones/Fa-{label}.wav", name.upper().lstrip("0"), label) for label in ("anger", "sadness")
    ]
    arguments = "evaluate", models_directory / variant, write_manifest(tmp_path / file, rows)
    assert "--distinct-speakers" in invoke_cli(*arguments, exit_code=1).stderr
    assert "1 speaker, too few for an interval" in invoke_cli(*arguments, "--distinct-speakers").stdout


def test_a_private_model_of_two_manifests_is_scored_on_the_test_speakers_of_one(models_directory, tmp_path):
    file = shutil.copytree(models_directory / "private_head", tmp_path / "model") / "model.json"
    description = json.loads(file.read_text())
    description["sources"]["second"] = {"seen": None, "unseen": ["Zed"]}
    file.write_text(json.dumps(description))
    evaluation = json.loads(
        invoke_cli("evaluate", file, models_directory / "studio.csv", "--skip-seen", "--json").stdout
    )
    assert {row["speaker"] for row in evaluation["predictions"]} == set(description["sources"]["studio"]["unseen"])


def test_explain_scales_a_manifests_clip_as_predict_does(models_directory, tmp_path):
    rows = [(models_directory / "studio/Ann-fear.wav", "Ann", "fear", "studio")]
    manifest = write_manifest(tmp_path / "mixed.csv", rows, ("path", "speaker", "label", "corpus"))
    model = sser_hpc.load(models_directory / "hda")
    [record] = explain_recordings(model, [str(manifest)], None, None, ExplainConfig())[0]["clips"]
    assert record["probability"] == pytest.approx(model.predict(manifest)[0].probabilities["fear"])


def test_evaluate_scores_only_the_test_split_and_reports_the_public_corpus(models_directory, tmp_path):
    rows = [
        [*row.values(), "test" if row["speaker"] == "Jo" else "train"]
        for row in read_csv(models_directory / "the-hall.csv")
    ]
    manifest = write_manifest(tmp_path / "the-hall.csv", rows, ("path", "speaker", "label", "split"))
    evaluation = json.loads(
        invoke_cli("evaluate", models_directory / "private_head", manifest, "--distinct-speakers", "--json").stdout
    )
    assert ({row["speaker"] for row in evaluation["predictions"]}, len(evaluation["left_out"])) == ({"Jo"}, 3)
    assert "was the public corpus" in evaluation["protocol"]


def test_explain_writes_a_page_for_one_clip(models_directory, tmp_path):
    page = tmp_path / "why.html"
    clip = models_directory / "phones/Fa-anger.wav"
    result = invoke_cli("explain", models_directory / "federated", clip, "--to", page, "--samples", 400)
    [record] = json.loads((tmp_path / "why/explanation.json").read_text())["clips"]
    assert record["explained"] == sser_hpc.load(models_directory / "federated").predict(clip).predicted
    assert sum(record["branches"].values()) == pytest.approx(1, abs=1e-3)
    assert read_csv(tmp_path / "why/feature-importance.csv")[0]["feature"] in result.stdout
    assert "Fa-anger.wav" in page.read_text()


def test_explain_refuses_a_model_without_named_features(models_directory, tmp_path):
    result = invoke_cli(
        "explain",
        models_directory / "probe",
        models_directory / "phones/Fa-anger.wav",
        "--to",
        tmp_path / "why.html",
        exit_code=1,
    )
    assert "no named features" in result.stderr


@pytest.mark.parametrize(
    ("variant", "message"), [("hda", "an ensemble of 2 models.*Explain a member"), ("probe", "no named features")]
)
def test_explain_refuses_an_ensemble_and_suggests_a_member_only_if_that_would_work(
    models_directory, tmp_path, variant, message
):
    write_ensemble_model(tmp_path, [models_directory / variant] * 2, None)
    with pytest.raises(UserError, match=message):
        explain_recordings(sser_hpc.load(tmp_path), [str(models_directory / "phones")], None, None, ExplainConfig())


def test_clips_are_collected_from_a_directory_and_from_a_manifest_of_paths(tmp_path):
    for name in "a.AIFF", "b.aac", "notes.txt":
        (tmp_path / name).touch()
    (tmp_path / "new.csv").write_text("Path\na.AIFF\nb.aac\n")
    for path in tmp_path, tmp_path / "new.csv":
        assert [Path(clip.path).name for clip in collect_clips([path], [])] == ["a.AIFF", "b.aac"]
