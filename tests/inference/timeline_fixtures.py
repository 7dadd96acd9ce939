"""Synthetic recordings and stored models for the tests of timelines."""

import json
import shutil
from functools import cache

import numpy as np
import soundfile
from typer.testing import CliRunner

from sser_hpc.cli.main import app
from sser_hpc.corpora.speech_synthesis import PROSODY, SAMPLE_RATE, synthesize_utterance
from sser_hpc.corpora.synthetic import DOMAINS
from tests.helpers import ROOT

STORED_MODELS = ROOT / "tests/stored/1/models"
PROBE = STORED_MODELS / "probe"
SLOT_SECONDS = 3
ONSET_SECONDS = 0.5  # within a slot


@cache
def generate_utterance(label, seed=0):
    rng = np.random.default_rng(seed)
    return synthesize_utterance(PROSODY[label], DOMAINS["synthetic-studio"], np.zeros(2), rng).astype(np.float32)


def generate_recording(labels):
    """Return a slot of `SLOT_SECONDS` for each of `labels`, with an utterance unless that label is None."""
    slots = np.random.default_rng(0).normal(0, 3e-4, (len(labels), SLOT_SECONDS * SAMPLE_RATE)).astype(np.float32)
    onset_index = round(ONSET_SECONDS * SAMPLE_RATE)
    for index, label in enumerate(labels):
        if label:
            utterance = generate_utterance(label, index)
            slots[index, onset_index : onset_index + len(utterance)] += utterance
    return slots.ravel()


def write_recording(path, *channel_labels):
    """Write a channel of `generate_recording` for each of `channel_labels`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.stack([generate_recording(labels) for labels in channel_labels], axis=1)
    with path.open("wb") as file:
        soundfile.write(file, samples, SAMPLE_RATE, format="WAV")
    return path


def list_slots(segments):
    """Return the slot that contains each of `segments`, and assert that each lies within one."""
    slots = [int(segment.start // SLOT_SECONDS) for segment in segments]
    assert slots == [int(segment.end // SLOT_SECONDS) for segment in segments]
    return slots


def copy_probe(directory, **fields):
    """Copy the stored probe to `directory`, with `fields` replaced in its model.json."""
    shutil.copytree(PROBE, directory)
    description = json.loads((directory / "model.json").read_text()) | fields
    description["corpus_classes"] = dict.fromkeys(description["corpus_classes"], description["classes"])
    (directory / "model.json").write_text(json.dumps(description))
    return directory


def invoke_predict(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result
