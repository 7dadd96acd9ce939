import sys

import numpy as np
import pytest

from sser_hpc.errors import UserError
from sser_hpc.features.augmentation import DEFAULT_RANGES, RANGES_BY_EMOTION, augment_waveform, shift_and_stretch

RATE = 16_000
TONE = np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE).astype(np.float32)


def compute_power_spectrum(wave):
    return np.abs(np.fft.rfft(wave * np.hanning(len(wave)), 8 * RATE)) ** 2


def measure_semitone_shift(wave):
    return 12 * np.log2(compute_power_spectrum(wave).argmax() / 8 / 440)


@pytest.mark.parametrize(("semitones", "speed"), [(2, 1), (0, 1.15), (-1.7, 0.85), (0.37, 1.07), (0, 1)])
def test_pitch_and_duration_change_independently(semitones, speed):
    shifted = shift_and_stretch(TONE, semitones=semitones, speed=speed)
    assert measure_semitone_shift(shifted) == pytest.approx(semitones, abs=0.05)
    assert len(shifted) == round(RATE / speed)
    assert shifted[-1000:].std() > 0.6 * shifted.std()


@pytest.mark.parametrize("label", [*RANGES_BY_EMOTION, "wistful"])
def test_copies_stay_within_their_emotions_ranges(label):
    ranges = RANGES_BY_EMOTION.get(label, DEFAULT_RANGES)
    rng = np.random.default_rng(0)
    for _ in range(4):
        copy = augment_waveform(TONE, label, rng)
        assert copy.dtype == np.float32
        assert np.abs(copy).max() == pytest.approx(1)
        assert ranges.semitones[0] - 0.15 <= measure_semitone_shift(copy) <= ranges.semitones[1] + 0.15
        assert ranges.speed[0] - 1e-3 <= RATE / len(copy) <= ranges.speed[1] + 1e-3
        power = compute_power_spectrum(copy)
        assert 24 < 10 * np.log10(power.mean() / power[len(power) // 2 :].mean()) < 41


def test_fear_raises_pitch_and_speed_and_sadness_lowers_them():
    fear, sadness = (augment_waveform(TONE, label, np.random.default_rng(0)) for label in ("fear", "sadness"))
    assert measure_semitone_shift(sadness) < 0 < measure_semitone_shift(fear)
    assert len(fear) < RATE < len(sadness)


def test_a_copy_is_never_shorter_than_the_minimum_duration():
    assert len(augment_waveform(TONE[:1600], "fear", np.random.default_rng(0))) == 1600


def test_the_seed_determines_the_copy():
    first, same_seed, other_seed = (augment_waveform(TONE, "anger", np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


def test_a_failed_torchaudio_import_raises_user_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    with pytest.raises(UserError, match="not a CPU-only build"):
        augment_waveform(TONE, "anger", np.random.default_rng(0))
