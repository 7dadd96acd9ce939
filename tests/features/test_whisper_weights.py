"""Whisper checkpoints as transformers saves them."""

import json

import numpy as np
import pytest
import torch
import transformers

from sser_hpc.errors import UserError
from sser_hpc.features.whisper import PackedWhisper
from sser_hpc.features.whisper_weights import load_whisper_encoder
from tests.features.padded_cases import generate_waves, save_random_model

SIZES = {"d_model": 16, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "num_mel_bins": 128}
SIZES |= {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}


@pytest.mark.parametrize("head", ["WhisperModel", "WhisperForConditionalGeneration", "WhisperForAudioClassification"])
@pytest.mark.parametrize("layout", ["single", "sharded", "float16", "pickle", "legacy pickle"])
def test_each_checkpoint_layout_gives_the_encoders_weights(tmp_path, head, layout):
    model = getattr(transformers, head)(transformers.WhisperConfig(**SIZES))
    if layout.endswith("pickle"):
        model.config.save_pretrained(tmp_path)
        is_zip = layout == "pickle"
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    elif layout == "sharded":
        model.save_pretrained(tmp_path, max_shard_size="20KB")
    else:
        model.to(torch.float16 if layout == "float16" else torch.float32).save_pretrained(tmp_path)
    expected = getattr(model, "model", model).encoder.float().state_dict()
    expected = {name: value for name, value in expected.items() if not name.startswith(("layers.2", "layer_norm"))}
    torch.testing.assert_close(load_whisper_encoder(tmp_path, 2).state_dict(), expected, atol=0, rtol=0)


def test_a_spectrogram_of_128_bands_equals_transformers(tmp_path):
    transformers.WhisperModel(transformers.WhisperConfig(**SIZES)).save_pretrained(tmp_path)
    network = PackedWhisper(load_whisper_encoder(tmp_path, 1), torch.device("cpu"), torch.float32)
    [wave] = generate_waves([5_001])
    expected = transformers.WhisperFeatureExtractor(feature_size=128)(wave, sampling_rate=16_000, padding="longest")
    np.testing.assert_allclose(network._compute_log_mel([wave])[0].T, expected.input_features[0], atol=1e-4)


@pytest.mark.parametrize(
    ("config_overrides", "message"),
    [
        ({"encoder_layers": 4}, "lacks 15 weights"),
        ({"d_model": 32}, "size mismatch"),
        ({"activation_function": "relu"}, "relu"),
    ],
)
def test_a_configuration_that_does_not_match_is_rejected(tmp_path, config_overrides, message):
    save_random_model(tmp_path, "whisper")
    config = json.loads((tmp_path / "config.json").read_text()) | config_overrides
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        load_whisper_encoder(tmp_path, config["encoder_layers"])
