"""A click changes neither the trimmed span nor the level."""

import numpy as np
import pytest

from sser_hpc.features import audio

SAMPLE_INDICES = np.arange(1600)
CLICKS = {
    "ringing": np.sin(1.1 * SAMPLE_INDICES[:160]) * np.exp(-SAMPLE_INDICES[:160] / 40),
    "one-sample": np.ones(1),
    "one-sided": np.ones(160),
    "knock": np.sin(0.3 * SAMPLE_INDICES) * np.exp(-SAMPLE_INDICES / 160),
}
POSITIONS = {"first": 0, "before": 1_100, "within": 20_050, "after": 45_000}


def generate_syllables(peak):
    """Return 2 s of a modulated tone between two 0.5 s pauses, over faint noise."""
    seconds = np.arange(32_000) / 16_000
    speech = np.sin(2 * np.pi * 200 * seconds) * (0.6 + 0.4 * np.sin(2 * np.pi * 4 * seconds))
    noise = np.random.default_rng(0).normal(0, 1e-3, 48_000)
    return (peak * (np.pad(speech, 8_000) + noise)).astype(np.float32)


def add_click(wave, click, position):
    return wave + np.pad(click, (position, len(wave) - position - len(click))).astype(np.float32)


def assert_same_span_and_level(wave, clean, trim_db=35):
    actual = audio.trim_and_level(wave, trim_db)
    expected = audio.trim_and_level(clean, trim_db)
    assert len(actual) == pytest.approx(len(expected), abs=160)
    assert actual.std() == pytest.approx(expected.std(), rel=0.05)


@pytest.mark.parametrize("click", CLICKS)
@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("trim_db", [35, None])
def test_a_loud_click_changes_neither_span_nor_level_of_quiet_speech(click, position, trim_db):
    clean = generate_syllables(0.03)
    assert_same_span_and_level(add_click(clean, 0.95 * CLICKS[click], POSITIONS[position]), clean, trim_db)


@pytest.mark.parametrize("click", CLICKS)
@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("amplitude", [0.25, 0.95])
def test_a_click_about_as_loud_as_the_speech_is_trimmed_away(click, position, amplitude):
    clean = generate_syllables(0.5)
    assert_same_span_and_level(add_click(clean, amplitude * CLICKS[click], POSITIONS[position]), clean)


def test_several_clicks_of_different_amplitudes_change_neither_span_nor_level():
    wave = clean = generate_syllables(0.03)
    for position, amplitude in (1_100, 0.9), (20_050, 0.3), (30_000, 0.6), (44_000, 0.05):
        wave = add_click(wave, amplitude * CLICKS["ringing"], position)
    assert_same_span_and_level(wave, clean)


def test_a_plosive_twice_as_loud_as_the_vowels_is_kept():
    wave = add_click(generate_syllables(0.4), CLICKS["ringing"], 7_500)
    centered = wave - wave.mean()
    assert np.array_equal(audio.trim_and_level(wave, None), centered / np.abs(centered).max())


@pytest.mark.parametrize("noise_level", [0, 1e-3])
@pytest.mark.parametrize("positions", [[5_000], [5_000, 25_000]])
def test_clicks_without_speech_are_silent(noise_level, positions):
    wave = np.random.default_rng(0).normal(0, noise_level, 32_000).astype(np.float32)
    for position in positions:
        wave = add_click(wave, CLICKS["ringing"], position)
    with pytest.raises(audio.UnusableAudioError, match="silent"):
        audio.trim_and_level(wave, 35)
