import json
import shutil

import numpy as np
import pytest
import soundfile
from safetensors.numpy import load_file

import sser_hpc
from sser_hpc.errors import UserError
from sser_hpc.features.pretrained import pin_encoder
from sser_hpc.spec.encoder import EncoderConfig
from tests.helpers import ROOT, write_manifest, write_utterance

STORED_DIRECTORY = ROOT / "tests/stored/1"
MODEL_DIRECTORIES = [STORED_DIRECTORY / "hda", *sorted(STORED_DIRECTORY.glob("models/*"))]


@pytest.fixture(scope="module")
def model():
    return sser_hpc.load(STORED_DIRECTORY / "hda")


@pytest.fixture
def files(tmp_path):
    """Three recordings in sorted order, of which the second is silent."""
    files = [write_utterance(tmp_path / "audio" / f"{index}.wav", seed=index) for index in range(3)]
    soundfile.write(files[1], np.zeros(16_000), 16_000)
    return files


@pytest.mark.parametrize("source_type", ["list", "directory", "manifest"])
def test_a_silent_recording_keeps_its_index_and_does_not_affect_the_others(model, files, tmp_path, source_type, call):
    manifest = write_manifest(tmp_path / "clips.csv", [[file] for file in files], ["path"])
    source = {"list": files, "directory": files[0].parent, "manifest": manifest}[source_type]
    first, silent, last = call(model.predict, source)
    assert [first.path, silent.path, last.path] == list(map(str, files))
    assert (silent.predicted, silent.probabilities, silent.reason_code) == (None, {}, "silent")
    assert "silent" in silent.reason
    for prediction in first, last:
        assert prediction.reason_code is None
        assert prediction.probabilities == pytest.approx(model.predict(prediction.path).probabilities, abs=1e-5)


def test_a_missing_file_in_a_list_is_an_unusable_recording(model, files, tmp_path):
    predictions = model.predict([tmp_path / "absent.wav", files[0]])
    assert [prediction.reason_code for prediction in predictions] == ["unreadable", None]


def test_a_single_unusable_file_raises(model, files):
    with pytest.raises(UserError, match=r"1\.wav: silent"):
        model.predict(files[1])


@pytest.mark.parametrize(("device", "message"), [("gpu", "is not a torch device"), ("cuda:99", "is unavailable")])
def test_an_invalid_device_is_named_in_the_error(device, message):
    with pytest.raises(UserError, match=f"device='{device}' {message}"):
        sser_hpc.load(STORED_DIRECTORY / "hda", device)


def test_embed_raises_for_an_unusable_recording(model, files):
    with pytest.raises(UserError, match=r"1\.wav: silent"):
        model.embed(files)


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=lambda directory: directory.name)
def test_an_embedding_is_the_same_in_a_list_alone_and_from_an_array(directory, files, call_in_thread):
    sser_hpc.load(directory)  # importing scikit-learn sets KMP_ environment variables
    model = call_in_thread(sser_hpc.load, directory)
    embeddings = call_in_thread(model.embed, [files[2], files[0]])
    assert (embeddings.ndim, len(embeddings), embeddings.dtype) == (2, 2, np.float32)
    assert not np.allclose(*embeddings, atol=1e-3)
    np.testing.assert_allclose(model.embed(files[2]), embeddings[:1], atol=1e-3)
    np.testing.assert_allclose(model.embed(*soundfile.read(files[0])), embeddings[1:], atol=1e-3)


def test_the_stored_classifier_maps_an_embedding_to_the_predicted_probabilities(model, files):
    weights = load_file(model.directory / "weights.safetensors")
    [logits] = model.embed(files[0]) @ weights["classifier.weight"].T + weights["classifier.bias"]
    probabilities = np.array(list(model.predict(files[0]).probabilities.values()))
    scores = np.exp(logits) * (probabilities > 0)
    np.testing.assert_allclose(probabilities, scores / scores.sum(), atol=1e-4)


def test_an_encoder_that_is_rewritten_gets_another_revision_in_the_same_process(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "whisper"}))
    shutil.copy(tmp_path / "config.json", tmp_path / "preprocessor_config.json")
    revisions = set()
    for content in b"first", b"second":
        (tmp_path / "model.safetensors").write_bytes(content)
        revisions.add(pin_encoder(EncoderConfig(model=str(tmp_path)), download=False).revision)
    assert len(revisions) == 2
