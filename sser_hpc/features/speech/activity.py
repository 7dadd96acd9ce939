"""Marking the frames of a stream that may be speech, whatever the recording's level."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sser_hpc.features import audio
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech.silero import FRAME_LENGTH, VoiceActivityDetector, split_frames
from sser_hpc.features.speech.streams import iterate_chunks

FRAME_SECONDS = FRAME_LENGTH / audio.SAMPLE_RATE
_CHUNK_SECONDS = 4  # a whole number of frames
_CONTEXT_FRAME_COUNT = 32  # a frame's level and background are measured over this many frames on each side
_TARGET_PEAK = 0.15
_CLICK_FRAME_COUNT = 2
_CLICK_RATIO = 4  # of a click's amplitude to that of the other frames in its context
_MIN_PROBABILITY = 0.4
# The network gives screams and whispers low probabilities, so a prominent frame has a lower threshold.
_MIN_PROMINENT_PROBABILITY = 0.02
_PROMINENT_LEVEL_RATIO = 10**-1.5  # such a frame is within 15 dB of the loudest in its context
_PROMINENT_BACKGROUND_RATIO = 10**1.2  # and 12 dB above the quietest


class ChunkActivity(NamedTuple):
    """A chunk of a stream, and a value for each of its frames."""

    chunk: Block
    is_active: np.ndarray
    powers: np.ndarray


def _convert_to_frames(chunk: Block) -> np.ndarray:
    """Return the mono 16 kHz frames of `chunk`, without its DC offset."""
    samples = chunk.samples
    if len(samples) < chunk.rate:  # the last chunk may be shorter than a usable clip
        samples = np.pad(samples, ((0, chunk.rate - len(samples)), (0, 0)), mode="edge")
    wave = audio.convert_to_mono_16k(samples, chunk.rate)[: -(-len(chunk.samples) * audio.SAMPLE_RATE // chunk.rate)]
    return split_frames(wave - wave.mean())


def _compute_contexts(values: np.ndarray, previous_count: int, frame_count: int) -> np.ndarray:
    """Return a row of neighbouring `values` for each of the `frame_count` that follow the first `previous_count`."""
    padded = np.pad(values, _CONTEXT_FRAME_COUNT, mode="edge")
    return sliding_window_view(padded, 2 * _CONTEXT_FRAME_COUNT + 1)[previous_count : previous_count + frame_count]


def _compute_sustained_maxima(contexts: np.ndarray, max_ratio: float) -> np.ndarray:
    """Return the maximum of each row of `contexts`. Where a click exceeds the rest by `max_ratio`, that of the rest."""
    index = -_CLICK_FRAME_COUNT - 1
    maxima_without_click = np.partition(contexts, index, axis=1)[:, index]
    maxima = contexts.max(axis=1)
    return np.where(maxima > max_ratio * maxima_without_click, maxima_without_click, maxima)


def iterate_activity(blocks: Iterable[Block]) -> Iterator[ChunkActivity]:
    """Yield the activity of `blocks` in chunks of a fixed length, so that it does not depend on their sizes."""
    detector = VoiceActivityDetector()
    framed_chunks = ((chunk, _convert_to_frames(chunk)) for chunk in iterate_chunks(blocks, _CHUNK_SECONDS))
    previous_frames = np.zeros((0, FRAME_LENGTH), np.float32)
    for current, following in pairwise(chain(framed_chunks, [None])):
        assert current is not None
        chunk, frames = current
        following_frames = following[1][:_CONTEXT_FRAME_COUNT] if following else frames[:0]
        extended = np.concatenate([previous_frames, frames, following_frames])
        peak_contexts = _compute_contexts(np.abs(extended).max(axis=1), len(previous_frames), len(frames))
        power_contexts = _compute_contexts(extended.var(axis=1), len(previous_frames), len(frames))
        previous_frames = frames[-_CONTEXT_FRAME_COUNT:]

        gains = _TARGET_PEAK / np.maximum(_compute_sustained_maxima(peak_contexts, _CLICK_RATIO), audio.SILENT_PEAK)
        probabilities = detector.compute_probabilities(np.clip(frames * gains[:, None], -1, 1))
        powers = power_contexts[:, _CONTEXT_FRAME_COUNT]
        is_prominent = powers > np.maximum(
            _PROMINENT_LEVEL_RATIO * _compute_sustained_maxima(power_contexts, _CLICK_RATIO**2),
            _PROMINENT_BACKGROUND_RATIO * power_contexts.min(axis=1),
        )
        thresholds = np.where(is_prominent, _MIN_PROMINENT_PROBABILITY, _MIN_PROBABILITY)
        yield ChunkActivity(chunk, probabilities >= thresholds, powers)
