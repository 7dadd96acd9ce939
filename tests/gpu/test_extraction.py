"""Encoder features on a GPU."""

import numpy as np
import pytest
import torch

from sser_hpc.features import encoder
from sser_hpc.features.batching import BatchedEncoder
from sser_hpc.features.whisper import PaddedWhisper
from sser_hpc.features.whisper_weights import load_whisper_encoder
from sser_hpc.spec.encoder import EncoderConfig
from tests.features.padded_cases import PaddedBatchCases, generate_waves, save_random_model

pytestmark = pytest.mark.cuda


class TestPaddedBatches(PaddedBatchCases):
    device = "cuda"
    float32_tolerance = 1e-2  # cuDNN convolves in TF32


@torch.inference_mode()
def test_whisper_batches_are_queued_without_host_synchronisation(tmp_path):
    device = torch.device("cuda")
    with torch.inference_mode(False):
        save_random_model(tmp_path, "whisper")
        network = PaddedWhisper(load_whisper_encoder(tmp_path, 2), device, torch.bfloat16)
    batched_encoder = BatchedEncoder(network, [1, 2], True, device)
    waves = generate_waves([16_000, 12_345, 4_000, 2_399])
    batched_encoder._encode_sorted(waves)  # creates the FFT plans
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = batched_encoder._encode_sorted(waves)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [batch.frame_counts for batch in batches] == [[50, 39], [13, 7]]


def test_a_real_memory_limit_gives_the_same_features(tmp_path):
    save_random_model(tmp_path, "whisper")
    settings = EncoderConfig(model=str(tmp_path), layers=[1, 2], precision="float32")
    waves = generate_waves([48_000] * 100)
    encoder.extract_encoder_features(waves[:1], settings, "cuda")
    torch.cuda.empty_cache()
    baseline = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    expected = encoder.extract_encoder_features(waves, settings, "cuda")
    limit = (baseline + torch.cuda.max_memory_reserved()) / 2 - 32 * 2**20
    torch.cuda.empty_cache()
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = encoder.extract_encoder_features(waves, settings, "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count
    np.testing.assert_allclose(
        [arrays["pooled"] for arrays in actual], [arrays["pooled"] for arrays in expected], atol=1e-3
    )
