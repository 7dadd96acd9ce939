"""The `export` command and its files, on stored models."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import sser_hpc
from sser_hpc.cli.main import app
from sser_hpc.errors import UserError
from sser_hpc.features.onnx_runtime import create_session
from sser_hpc.inference.export import writer
from sser_hpc.methods.linear.predictor import LinearPredictor
from tests.helpers import ROOT, generate_tone

STORED_DIRECTORY = ROOT / "tests/stored/1"
RECORDED_PROBABILITIES = json.loads((STORED_DIRECTORY / "probabilities.json").read_text())
RECORDED_WAVEFORM = (generate_tone(220, 1) + np.random.default_rng(0).normal(0, 0.05, 16_000)).astype(np.float32)
PROBE_DIRECTORY = STORED_DIRECTORY / "models/probe"


def invoke_export(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_metadata(session):
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


def copy_probe(directory, **fields):
    description_path = shutil.copytree(PROBE_DIRECTORY, directory) / "model.json"
    description_path.write_text(json.dumps(json.loads(description_path.read_text()) | fields))
    return directory


@pytest.fixture(scope="module")
def probe_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "emotion.onnx"
    assert f"Wrote {path}" in invoke_export(PROBE_DIRECTORY, path)
    return path


@pytest.mark.parametrize(
    "name", [name if "hda" in name else pytest.param(name, marks=pytest.mark.slow) for name in RECORDED_PROBABILITIES]
)
def test_an_exported_stored_model_gives_its_recorded_probabilities_and_reveals_no_source(name, tmp_path, capfd):
    model = sser_hpc.load(STORED_DIRECTORY / name)
    result = model.export(tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == [result.path]
    session = create_session(result.path)
    inputs = (
        {"waveform": RECORDED_WAVEFORM}
        if result.accepts_waveform
        else model.extract_features(RECORDED_WAVEFORM, 16_000)
    )
    metadata = read_metadata(session)
    actual = dict(zip(metadata["classes"], session.run(["probabilities"], inputs)[0], strict=True))
    assert actual == pytest.approx(RECORDED_PROBABILITIES[name], abs=1e-3)
    assert (metadata["format"], metadata["sample_rate"], metadata["privacy"]) == (1, 16_000, model.privacy)
    content = result.path.read_bytes()
    assert [
        text for text in (str(ROOT), sys.prefix, "site-packages", "stack_trace", "unseen") if text.encode() in content
    ] == []


def test_the_documented_example_runs_without_torch_or_sser_hpc(probe_path):
    example = re.search(r"```python\n(.+?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    soundfile.write(probe_path.with_name("clip.wav"), RECORDED_WAVEFORM, 16_000, "FLOAT")
    script = f"import sys\nsys.modules.update(torch=None, sser_hpc=None, onnx=None)\n{example}"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=probe_path.parent, text=True)
    assert json.loads(output.replace("'", '"')) == pytest.approx(RECORDED_PROBABILITIES["models/probe"], abs=1e-3)


def test_an_unusable_waveform_gives_nan(probe_path):
    session = create_session(probe_path)
    waveforms = {
        "empty": RECORDED_WAVEFORM[:0],
        "too short": RECORDED_WAVEFORM[:1599],
        "too long": np.resize(RECORDED_WAVEFORM, 600 * 16_000 + 1),
        "silent": RECORDED_WAVEFORM * 1e-5,
        "zeros": RECORDED_WAVEFORM * 0,
        "nan": np.append(RECORDED_WAVEFORM, np.float32("nan")),
        "infinite": np.append(RECORDED_WAVEFORM, np.float32("inf")),
        "shortest usable": RECORDED_WAVEFORM[:1600],
    }
    outputs = {name: session.run(None, {"waveform": waveform})[0] for name, waveform in waveforms.items()}
    assert [name for name, values in outputs.items() if not np.isnan(values).all()] == ["shortest usable"]


def test_the_graph_has_the_classes_of_the_corpus_and_the_temperature(tmp_path):
    directory = copy_probe(
        tmp_path / "model", corpus_classes={"calls": ["anger", "sadness"]}, calibration={"temperature": 2}
    )
    assert "never predicts" in invoke_export(directory, tmp_path / "model.onnx", "--corpus", "calls")
    [actual] = create_session(tmp_path / "model.onnx").run(None, {"waveform": RECORDED_WAVEFORM})
    unrestricted = sser_hpc.load(PROBE_DIRECTORY).predict(RECORDED_WAVEFORM, 16_000, require_speech=False).probabilities
    expected = np.sqrt([value if name in ("anger", "sadness") else 0 for name, value in unrestricted.items()])
    assert actual == pytest.approx(expected / expected.sum(), abs=1e-3)


def test_large_weights_go_to_a_data_file_that_moves_with_the_graph(probe_path, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_EMBEDDED_BYTES", 1000)
    (tmp_path / "first").mkdir()
    assert "model.onnx.data" in invoke_export(PROBE_DIRECTORY, tmp_path / "first/model.onnx")
    directory = (tmp_path / "first").rename(tmp_path / "second")
    assert (directory / "model.onnx.data").stat().st_size > (directory / "model.onnx").stat().st_size
    actual, expected = (
        create_session(path).run(None, {"waveform": RECORDED_WAVEFORM})[0]
        for path in (directory / "model.onnx", probe_path)
    )
    assert actual == pytest.approx(expected)


def test_a_graph_that_differs_from_predict_does_not_replace_the_existing_file(tmp_path, monkeypatch):
    build_graph = LinearPredictor.build_graph
    monkeypatch.setattr(LinearPredictor, "build_graph", lambda *arguments: build_graph(*arguments) ** 1.02)
    (tmp_path / "model.onnx").write_text("an earlier export")
    with pytest.raises(UserError, match=r"its graph gives .* but `predict` gives"):
        sser_hpc.load(PROBE_DIRECTORY).export(tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier export"]


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, ["model/weights.safetensors"], "ends in .onnx"),
        ({}, ["missing/model.onnx"], "not a writable directory"),
        ({}, ["model.onnx", "--corpus", "other"], "has no corpus `other`"),
        ({"scaling": "speaker"}, ["model.onnx"], "scales by speaker and stores no scaling"),
    ],
)
def test_a_refused_export_names_its_cause_and_changes_no_file(fields, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = copy_probe(tmp_path / "model", **fields)
    assert message in invoke_export(directory, *arguments, exit_code=1)
    assert list(tmp_path.iterdir()) == [directory]
    assert (directory / "weights.safetensors").read_bytes() == (PROBE_DIRECTORY / "weights.safetensors").read_bytes()


def test_a_predictor_without_a_graph_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(LinearPredictor, "build_graph")
    assert "has no `build_graph`" in invoke_export(PROBE_DIRECTORY, tmp_path / "model.onnx", exit_code=1)


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    output = invoke_export(PROBE_DIRECTORY, tmp_path / "model.onnx", exit_code=1)
    assert output == "Error: Exporting needs the `export` extra: pip install 'sser-hpc[export]'\n"
