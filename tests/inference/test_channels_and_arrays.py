"""A channel of a file, and an integer array, get the prediction of a file that holds only those samples."""

import csv
import io

import numpy as np
import pytest
import soundfile
import torch
import typer

import sser_hpc
from sser_hpc.cli.predict import predict
from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import UserError
from sser_hpc.features.items import ExtractionItem
from sser_hpc.inference import model as model_module
from sser_hpc.inference.recordings import convert_to_samples
from tests.helpers import generate_tone


class LoudestBandPredictor:
    """Two classes, with the index of the loudest mel band as the logit."""

    scales_by = "source"
    scaled_corpora = ()

    def predict_probabilities(self, clips, store):
        bands = np.array([store.read(clip.digest, "frames").mean(axis=0).argmax() for clip in clips])
        high = 1 / (1 + np.exp((20 - bands) / 10))
        return np.stack([1 - high, high], axis=1)


@pytest.fixture
def model(tmp_path, monkeypatch):
    description = {
        "features": {},
        "classes": ["low", "high"],
        "corpus_classes": {},
        "privacy": None,
        "synthetic": False,
    }
    monkeypatch.setattr(model_module, "find_model", lambda path: path)
    monkeypatch.setattr(model_module, "read_model", lambda *_, **__: (description, LoudestBandPredictor()))
    return sser_hpc.load(tmp_path)


def write_call(directory, channels):
    soundfile.write(directory / "call.wav", np.stack([generate_tone(200, 1), generate_tone(4000, 1)], axis=1), 16_000)
    manifest = directory / "call.csv"
    manifest.write_text("path,channel\n" + "".join(f"call.wav,{channel}\n" for channel in channels))
    return manifest


def test_each_row_is_predicted_from_its_channel(model, tmp_path):
    predictions = model.predict(write_call(tmp_path, [1, 0]), require_speech=False)
    assert [(prediction.predicted, prediction.channel) for prediction in predictions] == [("high", 1), ("low", 0)]


def test_the_csv_names_each_rows_channel(model, tmp_path, capsys):
    with pytest.raises(typer.Exit):
        predict(tmp_path, [write_call(tmp_path, [0, 1])], as_csv=True, allow_non_speech=True)
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [(row["channel"], row["predicted"]) for row in rows] == [("0", "low"), ("1", "high")]


def test_a_channel_that_the_file_lacks_is_named(model, tmp_path):
    [prediction] = model.predict(write_call(tmp_path, [2]))
    assert prediction.reason == "`channel` is 2, but the file has channels 0 to 1"


def test_copies_of_a_clip_read_its_channel():
    clip = Clip("calls", "call.wav", "agent", "anger", channel=1)
    assert (
        ExtractionItem.from_clip(clip, copy=1).channel == ExtractionItem.from_degraded_clip(clip, copy=1).channel == 1
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", ">i2"])
def test_an_integer_array_has_the_samples_of_a_pcm_file(tmp_path, dtype):
    levels = np.arange(-128, 128)
    soundfile.write(tmp_path / "ramp.wav", (levels * 256).astype(np.int16), 16_000, "PCM_U8")
    limits = np.iinfo(dtype)
    array = np.array([limits.min + (level << (limits.bits - 8)) for level in range(256)], dtype)
    assert np.array_equal(
        convert_to_samples(array, 16_000)[:, 0], soundfile.read(tmp_path / "ramp.wav", dtype="float32")[0]
    )


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_one_step_of_dither_is_silent(model, convert):
    dither = np.random.default_rng(0).integers(-1, 2, 16_000).astype(np.int16)
    with pytest.raises(UserError, match="silent"):
        model.predict(convert(dither), 16_000)


def test_16_bit_samples_in_a_wider_dtype_are_refused_with_the_remedy(model):
    with pytest.raises(UserError, match="convert them to int16"):
        model.predict((generate_tone(200, 1) * 2**15).astype(np.int64), 16_000)
