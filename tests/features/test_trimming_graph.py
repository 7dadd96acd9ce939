"""The graph of trimming and levelling against the numpy code."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from sser_hpc.features.audio import UnusableAudioError, trim_and_level
from sser_hpc.features.audio.impulses import attenuate_impulses
from sser_hpc.features.graphs.trimming import build_trimmed_waveform
from sser_hpc.features.onnx_runtime import create_session
from sser_hpc.graphs.builder import GraphBuilder


def create_trimming_session(trim_db):
    graph = GraphBuilder()
    wave, is_usable = build_trimmed_waveform(graph.add_input("waveform", np.float32, ["sample_count"]), trim_db)
    model = graph.build_model("trimmed", np.where(is_usable, wave, np.nan), ["trimmed_count"], {})
    return create_session(ir.to_proto(model).SerializeToString())


def generate_wave(rng):
    """Return background noise with a DC offset, and random bursts from a sample to a syllable in length."""
    wave = rng.normal(rng.normal(0, 0.01), 10 ** rng.uniform(-5.5, -2), rng.integers(1600, 30_000))
    for min_length, max_length, level in (1500, 6000, 0.03), (1, 1200, 0.15):
        for _ in range(rng.integers(4)):
            burst = wave[rng.integers(len(wave)) :][: rng.integers(min_length, max_length)]
            envelope = np.exp(-np.linspace(0, rng.uniform(0, 6), len(burst)))
            burst += rng.normal(0, level * rng.lognormal(), len(burst)) * envelope
    return wave.astype(np.float32)


@pytest.mark.parametrize("trim_db", [35.0, pytest.param(None, marks=pytest.mark.slow)])
def test_the_graph_trims_levels_and_rejects_as_numpy_does(trim_db):
    session = create_trimming_session(trim_db)
    rng = np.random.default_rng(0)
    case_counts = Counter()
    for _ in range(400):
        wave = generate_wave(rng)
        [actual] = session.run(None, {"waveform": wave})
        try:
            expected = trim_and_level(wave, trim_db)
        except UnusableAudioError:
            case_counts["unusable"] += 1
            assert np.isnan(actual).all()
            continue
        case_counts["plain" if attenuate_impulses(wave) is wave else "impulse"] += 1
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() < 1e-4
    assert min(case_counts[case] for case in ("unusable", "plain", "impulse")) >= 3
