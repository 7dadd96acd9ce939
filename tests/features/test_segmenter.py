import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from sser_hpc.features.audio import decode_audio
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech import activity
from sser_hpc.features.speech.segmenter import segment_blocks, segment_file
from tests.helpers import generate_tone, generate_utterance

RATE = 16_000
MARGINS = np.array([-0.28, 0.28])  # 0.38 s of padding, less the silence at each end of a generated utterance


class LevelDetector:
    def compute_probabilities(self, frames):
        return (np.abs(frames).max(axis=1) > 0.01).astype(float)


def join_utterances(gains, pause_seconds=1.5):
    """Return faint noise with an utterance at each of `gains`, and their (start, end) times."""
    parts = []
    for seed, gain in enumerate(gains):
        parts += [np.zeros(int(pause_seconds * RATE)), gain * generate_utterance(seed)]
    spans = np.cumsum([len(part) for part in parts]).reshape(-1, 2) / RATE
    wave = np.concatenate([*parts, np.zeros(RATE)])
    return (wave + np.random.default_rng(0).normal(0, 2e-5, len(wave))).astype(np.float32), spans


def split_blocks(wave, length):
    return (Block(index, wave[index : index + length, None], RATE) for index in range(0, len(wave), length))


def list_spans(segments):
    return [(segment.start, segment.end) for segment in segments]


def test_loud_and_quiet_utterances_are_found_and_a_tone_is_not():
    wave, expected = join_utterances([1, 0.003, 1, 0.03])
    wave = np.concatenate([wave, generate_tone(300, 1), np.zeros(RATE)]).astype(np.float32)
    np.testing.assert_allclose(list_spans(segment_blocks(split_blocks(wave, RATE))), expected + MARGINS, atol=0.2)


@pytest.mark.parametrize("block_length", [333, 64_000, 64_001])
def test_the_block_length_does_not_change_the_segments(block_length):
    wave, _ = join_utterances([1, 0.1, 1])
    expected = list(segment_blocks(split_blocks(wave, len(wave))))
    actual = list(segment_blocks(split_blocks(wave, block_length)))
    assert len(expected) == 3
    assert list_spans(actual) == list_spans(expected)


def test_short_pauses_are_bridged_and_long_speech_is_split_in_one(monkeypatch):
    # The network misses some synthetic syllables, so a level threshold stands in for it.
    monkeypatch.setattr(activity, "VoiceActivityDetector", LevelDetector)
    wave, utterances = join_utterances([1] * 5, pause_seconds=0.05)
    assert len(list(segment_blocks(split_blocks(wave, RATE), max_seconds=30))) == 1
    spans = list_spans(segment_blocks(split_blocks(wave, RATE), max_seconds=4.5))
    assert len(spans) > 1
    assert max(end - start for start, end in spans) <= 4.5
    for (_, end), (next_start, _) in itertools.pairwise(spans):
        assert end == next_start
        assert np.abs(utterances[:, 0] - end).min() < 0.15


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 44_100), ("a.flac", 8000), ("a.mp3", 22_050)])
def test_a_segment_of_a_span_and_channel_has_the_samples_of_its_manifest_row(tmp_path, name, rate):
    wave, utterances = join_utterances([0.5] * 3)
    wave = soxr.resample(wave, RATE, rate)
    soundfile.write(tmp_path / name, np.stack([0 * wave, wave], axis=1), rate)
    segments = list(segment_file(tmp_path / name, start=utterances[0, 1] + 0.5003, channel=1))
    np.testing.assert_allclose(list_spans(segments), utterances[1:] + MARGINS, atol=0.2)
    for segment in segments:
        np.testing.assert_array_equal(segment.samples, decode_audio(tmp_path / name, segment.start, segment.end, 1)[0])


def test_channels_of_opposite_polarity_do_not_cancel():
    wave, expected = join_utterances([1])
    segments = segment_blocks([Block(0, np.stack([wave, -wave], axis=1), RATE)])
    np.testing.assert_allclose(list_spans(segments), expected + MARGINS, atol=0.2)


def test_a_gap_between_blocks_keeps_later_times():
    wave, [span] = join_utterances([1])
    segments = segment_blocks([Block(0, wave[:, None], RATE), Block(20 * RATE, wave[:, None], RATE)])
    np.testing.assert_allclose(list_spans(segments), np.array([span, span + 20]) + MARGINS, atol=0.2)


@pytest.mark.parametrize("sample_count", [0, 1, 513, 64_001])
def test_silence_of_any_length_has_no_segment(sample_count):
    assert list(segment_blocks(split_blocks(np.zeros(sample_count, np.float32), RATE))) == []


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length():
    wave, _ = join_utterances([1, 1])

    def measure_peak_bytes(repeat_count):
        tracemalloc.start()
        blocks = (Block(index * len(wave), wave[:, None].copy(), RATE) for index in range(repeat_count))
        segment_count = sum(1 for _ in segment_blocks(blocks))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert segment_count >= 2 * repeat_count
        return peak_bytes

    assert measure_peak_bytes(20) < 1.2 * measure_peak_bytes(4)


@pytest.mark.parametrize("offset_seconds", [-0.9, 0.3, 0.8])
def test_a_click_does_not_hide_quiet_speech(offset_seconds):
    wave, [(start, end)] = join_utterances([0.003])
    wave[round((start + offset_seconds) * RATE) :][:8] = 1
    segments = list_spans(segment_blocks(split_blocks(wave, RATE)))
    assert any(segment_start <= start and end <= segment_end for segment_start, segment_end in segments)
