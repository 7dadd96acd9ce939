"""Padded batches against transformers on each clip alone. Subclasses choose the device. The models are random."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from sser_hpc.errors import UserError
from sser_hpc.features import encoder
from sser_hpc.features.batching import BatchedEncoder
from sser_hpc.spec.encoder import EncoderConfig

LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
MODELS = {
    "whisper": ("whisper", {}),
    "wav2vec2-group-norm": ("wav2vec2", {}),
    "wav2vec2-layer-norm": ("wav2vec2", LAYER_NORM),
    "hubert-group-norm": ("hubert", {}),
    "hubert-batch-norm": ("hubert", {"conv_pos_batch_norm": True}),
    "wavlm-group-norm": ("wavlm", {}),
    "wavlm-layer-norm": ("wavlm", LAYER_NORM),
}
# Unsorted, in three buckets, with odd and even frame counts, and ends within and beyond the last analysis window.
SAMPLE_COUNTS = [9_610, 16_000, 1_600, 12_345, 8_160, 4_000, 2_399]


def generate_waves(sample_counts):
    """Return noise with a rising envelope and a DC offset, so the last samples dominate. Each wave's level differs."""
    rng = np.random.default_rng(0)
    return [
        (
            (rng.normal(size=sample_count) * np.linspace(0.1, 1, sample_count) ** 3 + 0.05) * rng.uniform(0.02, 0.3)
        ).astype(np.float32)
        for sample_count in sample_counts
    ]


def save_random_model(directory, name):
    family, options = MODELS[name]
    if family == "whisper":
        sizes = {"d_model": 64, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
        sizes |= {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8, "init_std": 0.1}
        extractor = transformers.WhisperFeatureExtractor()
    else:
        sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
        sizes |= {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16, "initializer_range": 0.1}
        extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=family != "wavlm")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes, **options)).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # zero biases would hide padding that is not masked
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    extractor.save_pretrained(directory)
    return model, extractor


@torch.no_grad()
def compute_reference_states(model, extractor, wave):
    """Return layers 1 and 2 as (2, frames, width), on the CPU in float32."""
    inputs = extractor(wave, sampling_rate=16_000, padding="longest", return_tensors="pt")
    if model.config.model_type != "whisper":
        return torch.cat(model(inputs.input_values, output_hidden_states=True).hidden_states[1:3])
    network = model.encoder
    positions = network.embed_positions
    frame_count = (inputs.input_features.shape[2] + 1) // 2
    # transformers accepts only a full window of an even length: shorten the window, and pad inside conv1 instead.
    mel_count = inputs.input_features.shape[2]
    network.config.max_source_positions = frame_count
    network.embed_positions = torch.nn.Embedding.from_pretrained(positions.weight[:frame_count])
    with network.conv1.register_forward_hook(lambda module, arguments, output: output[..., :mel_count]):
        states = network(F.pad(inputs.input_features, (0, mel_count % 2)), output_hidden_states=True).hidden_states
    network.embed_positions = positions
    return torch.cat(states[1:3])


def assert_features_match(arrays, states, tolerance):
    normalized = F.layer_norm(states, states.shape[2:])
    pooled = torch.cat([normalized.mean(dim=1), normalized.std(dim=1, correction=0)]).reshape(1, -1)
    assert (arrays["pooled"].dtype, arrays["frames"].dtype) == (np.float32, np.float16)
    np.testing.assert_allclose(arrays["pooled"], pooled.numpy(), atol=tolerance)
    np.testing.assert_allclose(arrays["frames"], normalized.mean(dim=0).numpy(), atol=3 * tolerance, rtol=2e-3)


class PaddedBatchCases:
    device: str
    float32_tolerance: float

    def extract_features(self, waves, directory, precision="float32"):
        settings = EncoderConfig(model=str(directory), layers=[1, 2], output="frames", precision=precision)
        return encoder.extract_encoder_features(waves, settings, self.device, padded=True)

    @pytest.mark.parametrize("name", MODELS)
    def test_each_clip_of_a_batch_matches_transformers_on_that_clip_alone(self, tmp_path, name):
        model, extractor = save_random_model(tmp_path, name)
        waves = generate_waves(SAMPLE_COUNTS)
        for wave, arrays in zip(waves, self.extract_features(waves, tmp_path), strict=True):
            assert_features_match(arrays, compute_reference_states(model, extractor, wave), self.float32_tolerance)

    @pytest.mark.parametrize("name", MODELS)
    def test_bfloat16_differs_from_transformers_only_by_rounding(self, tmp_path, monkeypatch, name):
        monkeypatch.setattr(encoder, "has_bfloat16", lambda device: True)
        model, extractor = save_random_model(tmp_path, name)
        waves = generate_waves(SAMPLE_COUNTS[:2])
        for wave, arrays in zip(waves, self.extract_features(waves, tmp_path, "auto"), strict=True):
            assert_features_match(arrays, compute_reference_states(model, extractor, wave), 0.06)

    @pytest.mark.parametrize("name", ["whisper", "wav2vec2-group-norm"])
    def test_a_clip_over_30_s_is_pooled_over_all_its_segments(self, tmp_path, name):
        model, extractor = save_random_model(tmp_path, name)
        waves = generate_waves([4_000, 31 * 16_000 + 1, 5_000])
        segments = [compute_reference_states(model, extractor, half) for half in np.array_split(waves[1], 2)]
        arrays = self.extract_features(waves, tmp_path)[1]
        assert_features_match(arrays, torch.cat(segments, dim=1), self.float32_tolerance)

    def limit_batch_size(self, monkeypatch, max_size, message="CUDA out of memory"):
        """Return the list to which each attempted batch size is appended."""
        encode_batch = BatchedEncoder._encode_batch
        sizes = []

        def encode_or_fail(instance, waves):
            sizes.append(len(waves))
            if len(waves) > max_size:
                raise RuntimeError(message)
            return encode_batch(instance, waves)

        monkeypatch.setattr(BatchedEncoder, "_encode_batch", encode_or_fail)
        return sizes

    @pytest.mark.parametrize("message", ["CUDA out of memory", "cuFFT error: CUFFT_ALLOC_FAILED"])
    def test_running_out_of_memory_halves_the_batch_and_loses_no_clip(self, tmp_path, monkeypatch, message):
        model, extractor = save_random_model(tmp_path, "whisper")
        sizes = self.limit_batch_size(monkeypatch, 2, message)
        waves = generate_waves(range(4_000, 4_008))
        for wave, arrays in zip(waves, self.extract_features(waves, tmp_path), strict=True):
            assert_features_match(arrays, compute_reference_states(model, extractor, wave), self.float32_tolerance)
        assert sizes == [8, 4, 2, 2, 2, 2]

    def test_running_out_of_memory_on_one_clip_is_an_error(self, tmp_path, monkeypatch):
        save_random_model(tmp_path, "whisper")
        self.limit_batch_size(monkeypatch, 0)
        with pytest.raises(UserError, match=r"out of memory for a single clip of 0\.5 s"):
            self.extract_features(generate_waves([8_000] * 3), tmp_path)
