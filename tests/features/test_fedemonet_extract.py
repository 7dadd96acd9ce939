import subprocess
import sys

import librosa
import numpy as np
import pytest
import scipy.stats

from benchmarks.peers import librosa_fedemonet
from sser_hpc.features import fedemonet_layout as layout
from sser_hpc.features.fedemonet import HANDCRAFTED_NAMES, extract_fedemonet_features

RATE = 16_000
TIME = np.arange(2 * RATE) / RATE
NOISE = np.random.default_rng(0).standard_normal(len(TIME))


def normalize_peak(wave):
    return (wave / np.abs(wave).max()).astype(np.float32)


def generate_sawtooth(hertz):
    phase = 2 * np.pi * np.cumsum(np.broadcast_to(hertz, TIME.shape)) / RATE
    return sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))


def extract_handcrafted_features(wave):
    values = extract_fedemonet_features(normalize_peak(wave), delay=21)["handcrafted"][0]
    return dict(zip(HANDCRAFTED_NAMES, values, strict=True))


@pytest.mark.parametrize(
    ("columns", "tolerance"), [(layout.MEL, 0.01), (layout.MFCC, 0.01), (layout.CHROMA, 1e-4), (layout.CONTRAST, 0.05)]
)
@pytest.mark.xdist_group("librosa")
def test_spectral_rows_match_librosa(columns, tolerance):
    wave = normalize_peak(generate_sawtooth(120 + 60 * TIME) * np.sin(5 * TIME) + 0.02 * NOISE)
    expected = librosa_fedemonet.extract_features(wave)["spectral"]
    np.testing.assert_allclose(
        extract_fedemonet_features(wave, delay=21)["spectral"][:, columns], expected[:, columns], atol=tolerance
    )


@pytest.mark.xdist_group("librosa")
def test_the_librosa_peer_returns_the_same_shapes():
    wave = normalize_peak(generate_sawtooth(150) + 0.02 * NOISE)
    actual = extract_fedemonet_features(wave, delay=21)
    expected = librosa_fedemonet.extract_features(wave)
    assert {key: value.shape for key, value in actual.items()} == {key: value.shape for key, value in expected.items()}


EDGE_CASE_WAVES = {
    "noise": NOISE,
    "tone": np.sin(2 * np.pi * 1000 * TIME),
    "hum": np.sin(2 * np.pi * 20 * TIME),
    "nyquist": (-1.0) ** np.arange(RATE),
    "click": np.eye(1, RATE, 8000)[0],
    "shortest voice": generate_sawtooth(600)[:1600],
    "shortest noise": NOISE[:1601],
    "digital silence inside": generate_sawtooth(100) * (np.abs(TIME - 1) > 0.8),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", EDGE_CASE_WAVES)
def test_edge_cases_give_finite_float32_of_the_documented_shapes(kind):
    wave = normalize_peak(EDGE_CASE_WAVES[kind])
    features = extract_fedemonet_features(wave, delay=21)
    shapes = {"spectral": (1 + len(wave) // 160, 96), "handcrafted": (1, 150), "phase": (1, 3, 16, 16, 16)}
    assert {key: value.shape for key, value in features.items()} == shapes
    assert all(value.dtype == np.float32 and np.isfinite(value).all() for value in features.values())
    np.testing.assert_allclose(features["phase"].sum(axis=(2, 3, 4)), 1, atol=1e-4)


def test_pitch_features_describe_a_glide_of_one_octave():
    features = extract_handcrafted_features(generate_sawtooth(110 * 2 ** (TIME / 2)))
    assert features["f0_mean"] == pytest.approx(18, abs=0.2)
    assert features["f0_std"] == pytest.approx(np.sqrt(12), abs=0.1)
    assert features["f0_rise_rate"] == pytest.approx(6, abs=0.5)
    assert features["f0_fifth5"] == pytest.approx(4.8, abs=0.2)
    assert features["f0_time_correlation"] > 0.99
    assert features["h1_minus_h2_mean"] == pytest.approx(20 * np.log10(2), abs=0.5)


def test_timing_features_count_bursts():
    features = extract_handcrafted_features(generate_sawtooth(200) * (TIME % 0.4 < 0.2) + 1e-3 * NOISE)
    assert features["voiced_run_rate"] == 2.5
    assert features["voiced_share"] == pytest.approx(0.5, abs=0.1)
    assert features["log_duration"] == pytest.approx(np.log(2))
    assert max((name for name in HANDCRAFTED_NAMES if name.startswith("rhythm")), key=features.get) == "rhythm_2_4hz"


@pytest.mark.xdist_group("librosa")
def test_wave_statistics_match_scipy_and_librosa():
    wave = np.exp(NOISE / 2) - np.exp(NOISE / 2).mean()
    features = extract_handcrafted_features(wave)
    assert features["wave_abs_skewness"] == pytest.approx(scipy.stats.skew(wave), rel=1e-3)
    assert np.exp(features["wave_log_kurtosis"]) == pytest.approx(scipy.stats.kurtosis(wave, fisher=False), rel=1e-3)
    assert features["zero_crossing_rate"] == pytest.approx(librosa.zero_crossings(wave).mean(), rel=1e-3)


def test_every_column_has_a_unique_name():
    assert len(set(HANDCRAFTED_NAMES)) == 150


@pytest.mark.parametrize(
    ("module", "slow_modules"),
    [("fedemonet_layout", {"scipy", "numba", "librosa"}), ("fedemonet", {"numba", "librosa"})],
)
def test_importing_loads_no_slow_library(module, slow_modules):
    code = f"import sys, sser_hpc.features.{module}; print(*sys.modules)"
    assert not slow_modules & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
