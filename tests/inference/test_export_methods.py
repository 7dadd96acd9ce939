"""Each kind of predictor, feature set and label, trained on tones and exported. The encoders are random."""

import json

import numpy as np
import onnx
import pytest
import soundfile

import sser_hpc
from sser_hpc.errors import UserError
from sser_hpc.features import encoder
from sser_hpc.features.onnx_runtime import create_session
from sser_hpc.inference.ensemble_format import write_ensemble_model
from tests.features.padded_cases import save_random_model
from tests.methods.finetune_contexts import ToneExperiment, finish_run, write_corpus

pytestmark = pytest.mark.slow
LOGMEL = "features.set=logmel"
ENCODER = "features={set: encoder, encoder: {model: ./encoder, layers: [1, 2, 3]}}"
TARGET = "data.target=target.csv"
REGRESSION = "data.dimensions=[arousal]"
HDA = ["method=hda", "hda={steps: 4, batch_size: 4, window_segments: 4, frame_width: 8, segment_width: 16}"]
NETWORK = ["method=source_only", "network.steps=4"]
FEDERATED = ["method=federated", "federated={algorithm: centralised, rounds: 1, pso.fit: none, degraded_copies: 0}"]
FEDERATED += ["federated.model={size: small, frames: 32}"]
FINETUNE = [ENCODER, "finetune={steps: 4, batch_size: 5, rank: 2, learning_rate: 0.003, keep: average}"]
VARIANTS = {
    "hda on encoder frames": [*HDA, ENCODER, TARGET],
    "hda regression": [*HDA, LOGMEL, REGRESSION],
    "network on frames": [*NETWORK, LOGMEL, "network.window=16", "features.trim_db=null"],
    "network on an encoder": [*NETWORK, ENCODER],
    "probe regression": ["method=probe", LOGMEL, REGRESSION],
    "probe on two sets": ["method=probe", ENCODER, "features.extra={mel: {set: logmel, mel_bands: 20}}"],
    "probe on fedemonet features": ["method=probe", LOGMEL, "features.extra={paper: {set: fedemonet}}"],
    "subspace": ["method=jdar", LOGMEL, TARGET],
    "federated on encoder frames": [*FEDERATED, ENCODER, "features.encoder.output=frames"],
    "federated on a pooled encoder": [*FEDERATED, ENCODER, "features.encoder.output=pooled"],
    "all weights fine-tuned": [*FINETUNE, "finetune={weights: full, keep: finetuned}"],
}
PLUGIN_SOURCE = """
from torch import nn

class Recurrent(nn.Module):
    def __init__(self, feature_count):
        super().__init__()
        self.layer = nn.GRU(feature_count, 8, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0].mean(dim=1)

class Branching(Recurrent):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""


@pytest.fixture
def train_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, "source", 4)
    write_corpus(tmp_path, "target", 2)
    experiment = ToneExperiment(tmp_path)
    experiment.overrides = ["data.source=[source.csv]"]

    def train_model(*overrides, family="whisper", name="run"):
        if ENCODER in overrides:
            save_random_model(tmp_path / "encoder", family)
        finish_run(experiment.create_context(tmp_path / name, *overrides))
        return sser_hpc.load(tmp_path / name)

    return train_model


def assert_export_matches_predict(model, directory, corpus=None):
    """Compare on a clip of the corpus, on the shortest input, and on three segments with unequal lengths."""
    result = model.export(directory / "model.onnx", corpus=corpus)
    onnx.checker.check_model(result.path, full_check=True)
    assert str(directory).encode() not in result.path.read_bytes()
    session = create_session(result.path)
    clips = [soundfile.read(path, dtype="float32")[0] for path in sorted(directory.glob("target-*.wav"))]
    reference = type(model)(model.directory, force_float32=True)
    for wave in clips[0], clips[-1][:1600], np.resize(np.concatenate(clips), 61 * 16_000 + 161):
        [actual] = session.run(
            None, {"waveform": wave} if result.accepts_waveform else model.extract_features(wave, 16_000)
        )
        prediction = reference.predict(wave, 16_000, corpus=corpus, require_speech=False)
        assert actual == pytest.approx([*prediction.probabilities.values(), *prediction.values.values()], rel=2e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_model_matches_predict(variant, train_model, tmp_path):
    assert_export_matches_predict(train_model(*VARIANTS[variant]), tmp_path)


@pytest.mark.parametrize("family", ["whisper", "wav2vec2-layer-norm", "hubert-batch-norm", "wavlm-group-norm"])
def test_each_fine_tuned_encoder_matches_predict(family, train_model, tmp_path):
    assert_export_matches_predict(train_model(*FINETUNE, family=family), tmp_path)


def test_a_model_is_exported_in_float32_on_hardware_with_bfloat16(train_model, tmp_path, monkeypatch):
    model = train_model(*FINETUNE)
    monkeypatch.setattr(encoder, "has_bfloat16", lambda device: True)
    assert_export_matches_predict(sser_hpc.load(model.directory), tmp_path)


def test_a_calibrated_ensemble_of_equal_and_different_architectures_matches_predict(train_model, tmp_path):
    members = [
        train_model(*NETWORK, LOGMEL, f"seed={seed}", f"network.width={width}", name=f"run-{seed}").directory
        for seed, width in enumerate([16, 16, 8])
    ]
    write_ensemble_model(tmp_path / "ensemble", members, None)
    description_path = tmp_path / "ensemble/model.json"
    description_path.write_text(
        json.dumps(json.loads(description_path.read_text()) | {"calibration": {"temperature": 0.4}})
    )
    assert_export_matches_predict(sser_hpc.load(tmp_path / "ensemble"), tmp_path)


def test_a_class_aware_model_by_speaker_needs_a_corpus(train_model, tmp_path):
    model = train_model("method=self_training", LOGMEL, TARGET, "probe={scaling: speaker, class_aware_scaling: true}")
    with pytest.raises(UserError, match="Give --corpus with one of: source, target"):
        model.export(tmp_path / "model.onnx")
    assert_export_matches_predict(model, tmp_path, corpus="target")


def test_a_plugin_network_is_exported_only_if_it_traces(train_model, tmp_path, monkeypatch, capfd):
    (tmp_path / "export_networks.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = [*NETWORK, LOGMEL, "network.window=8"]
    branching_model = train_model(*overrides, "plugins.model=export_networks:Branching", name="branching")
    capfd.readouterr()
    with pytest.raises(UserError, match="must not branch on a tensor's values"):
        branching_model.export(tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "model.onnx").exists()
    assert_export_matches_predict(train_model(*overrides, "plugins.model=export_networks:Recurrent"), tmp_path)
