"""The GPU's extraction path, run on the CPU."""

import threading

import numpy as np
import torch

from sser_hpc.features import extraction
from sser_hpc.features.batching import BatchedEncoder
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.whisper import PaddedWhisper
from sser_hpc.features.whisper_weights import load_whisper_encoder
from sser_hpc.spec.features import FeaturesConfig
from tests.features.padded_cases import SAMPLE_COUNTS, PaddedBatchCases, generate_waves, save_random_model


class TestPaddedBatches(PaddedBatchCases):
    device = "cpu"
    float32_tolerance = 1e-4


def test_whisper_batches_read_no_value_and_mix_no_devices(tmp_path):
    """A tensor on the meta device has no values, so any host read raises."""
    device = torch.device("meta")
    save_random_model(tmp_path, "whisper")
    network = PaddedWhisper(load_whisper_encoder(tmp_path, 2), device, torch.bfloat16)
    waves = generate_waves(sorted(SAMPLE_COUNTS, reverse=True))
    batches = BatchedEncoder(network, [1, 2], True, device)._encode_sorted(waves)
    assert [batch.statistics.shape for batch in batches] == [(4, 2, 128), (2, 2, 128), (1, 2, 128)]


def test_the_next_batch_is_decoded_while_the_gpu_encodes(monkeypatch):
    items = [ExtractionItem(str(index), "", None, None, 1) for index in range(201)]
    last_item_decoded = threading.Event()

    def prepare_waveform(item, samples, rate, settings):
        if item is items[-1]:
            last_item_decoded.set()
        return "", np.broadcast_to(np.float32(item.id), 10 * 16_000)

    def encode_batch(waves, settings, device):
        assert last_item_decoded.wait(timeout=30)
        batch_sizes.append(len(waves))
        return [{"pooled": wave[:1]} for wave in waves]

    batch_sizes = []
    monkeypatch.setattr(extraction, "_decode_item", lambda item: (None, 16_000))
    monkeypatch.setattr(extraction, "_prepare_waveform", prepare_waveform)
    monkeypatch.setattr(extraction, "compute_batch_features", encode_batch)
    entries = extraction.extract_entries(items, FeaturesConfig(set="encoder"), "cuda", cpu_count=2)
    assert [entry.arrays["pooled"][0] for entry in entries] == list(range(201))
    assert batch_sizes == [121, 80]
