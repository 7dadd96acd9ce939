"""Finding the speech segments of a recording of any length, in bounded memory."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sser_hpc.errors import UserError
from sser_hpc.features import audio
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech.activity import FRAME_SECONDS, iterate_activity
from sser_hpc.features.speech.detection import contains_speech
from sser_hpc.features.speech.streams import iterate_span_blocks, read_samples
from sser_hpc.spec.features import FeaturesConfig

DEFAULT_MAX_SECONDS = 10.0
_LOWEST_MAX_SECONDS = 1
_PADDING_FRAMES = 12  # training clips from a noisy room keep about this much background after trimming
_MAX_PAUSE_FRAMES = 15  # more than the padding, so that a span's end precedes the next onset
_SPLIT_SMOOTHING_FRAMES = 5
_TRIM_DB = FeaturesConfig().trim_db  # so that `predict` and `corpus check` reach the same verdict


@dataclass(frozen=True)
class SpeechSegment:
    """Speech from `start` to `end` seconds, with the samples that `decode_audio` returns for that span."""

    start: float
    end: float
    samples: np.ndarray  # float32 (sample_count, channel_count)
    rate: int

    def compute_waveform(self) -> np.ndarray:
        """Return the samples as mono at 16 kHz, neither trimmed nor levelled."""
        return audio.convert_to_mono_16k(self.samples, self.rate)


class _SpanTracker:
    """Turns the activity of consecutive frames into padded spans, each a (start, stop) pair of frame indices."""

    def __init__(self, max_frame_count: int) -> None:
        self._max_frame_count = max_frame_count
        self._powers = deque[float](maxlen=max_frame_count + 1)
        self._frame_count = 0
        self._start: int | None = None  # of the open span
        self._speech_stop = 0  # the index after the last frame of speech
        self._previous_stop = 0

    @property
    def first_required_index(self) -> int:
        """The earliest frame that a later span may include."""
        return self._frame_count - _PADDING_FRAMES if self._start is None else self._start

    def add_frame(self, is_active: bool, power: float) -> tuple[int, int] | None:
        """Take the next frame's activity and `power`, and return the span that it completes, if any."""
        self._powers.append(power)
        self._frame_count += 1
        if is_active:
            self._speech_stop = self._frame_count
            if self._start is None:
                self._start = max(self._frame_count - 1 - _PADDING_FRAMES, self._previous_stop)
        if self._start is None:
            return None
        if self._frame_count - self._speech_stop > _MAX_PAUSE_FRAMES:
            return self.close_span()
        if self._frame_count - self._start > self._max_frame_count:
            is_in_pause = self._speech_stop + _PADDING_FRAMES < self._frame_count
            return self.close_span() if is_in_pause else self._split_span(self._start)
        return None

    def _split_span(self, start: int) -> tuple[int, int]:
        """End the open span at the quietest frame of its second half, and open the next span there."""
        powers = np.convolve(self._powers, np.ones(_SPLIT_SMOOTHING_FRAMES), mode="valid")
        offset = len(powers) // 2
        stop = start + offset + int(powers[offset:].argmin()) + _SPLIT_SMOOTHING_FRAMES // 2
        self._start = stop if stop < self._speech_stop else None
        self._previous_stop = stop
        return start, stop

    def close_span(self) -> tuple[int, int] | None:
        """End the open span and return it, if there is one."""
        if self._start is None:
            return None
        self._previous_stop = min(self._speech_stop + _PADDING_FRAMES, self._frame_count)
        span = self._start, self._previous_stop
        self._start = None
        return span


def _cut_segment(chunks: deque[Block], origin_index: int, span: tuple[int, int]) -> SpeechSegment:
    """Return the frames `span` of `chunks`, counted from sample `origin_index`, with times in whole milliseconds."""
    rate = chunks[-1].rate
    origin_milliseconds = -(-origin_index * 1000 // rate)
    last_milliseconds = chunks[-1].end_index * 1000 // rate
    start, end = (
        min(origin_milliseconds + round(index * FRAME_SECONDS * 1000), last_milliseconds) / 1000 for index in span
    )
    return SpeechSegment(start, end, read_samples(chunks, round(start * rate), round(end * rate)), rate)


def _iterate_candidates(blocks: Iterable[Block], max_seconds: float) -> Iterator[SpeechSegment]:
    tracker = _SpanTracker(int(max_seconds / FRAME_SECONDS))
    chunks = deque[Block]()
    origin_index = 0
    for chunk, activity, powers in iterate_activity(blocks):
        if not chunks:
            origin_index = chunk.start_index
        chunks.append(chunk)
        for is_active, power in zip(activity.tolist(), powers.tolist(), strict=True):
            if span := tracker.add_frame(is_active, power):
                yield _cut_segment(chunks, origin_index, span)
        required_index = origin_index + (tracker.first_required_index - 1) * FRAME_SECONDS * chunk.rate
        while chunks[0].end_index < required_index:
            chunks.popleft()
    if span := tracker.close_span():
        yield _cut_segment(chunks, origin_index, span)


def _is_speech(segment: SpeechSegment) -> bool:
    try:
        return contains_speech(audio.trim_and_level(segment.compute_waveform(), _TRIM_DB))
    except audio.UnusableAudioError:  # silent or too short
        return False


def check_max_seconds(max_seconds: float) -> None:
    """Raise UserError unless `max_seconds` is a valid limit for the length of a segment."""
    if not _LOWEST_MAX_SECONDS <= max_seconds <= audio.MAX_SECONDS:
        raise UserError(
            f"A segment's maximum length must be from {_LOWEST_MAX_SECONDS} to {audio.MAX_SECONDS} s, "
            f"not {max_seconds:g}."
        )


def segment_blocks(blocks: Iterable[Block], max_seconds: float = DEFAULT_MAX_SECONDS) -> Iterator[SpeechSegment]:
    """Yield the speech segments of `blocks` in order. They do not overlap, and none exceeds `max_seconds`.

    Each passes `contains_speech`. The result does not depend on the sizes of the blocks.
    """
    check_max_seconds(max_seconds)
    return filter(_is_speech, _iterate_candidates(blocks, max_seconds))


def segment_file(
    path: Path,
    start: float | None = None,
    end: float | None = None,
    channel: int | None = None,
    max_seconds: float = DEFAULT_MAX_SECONDS,
) -> Iterator[SpeechSegment]:
    """Yield `segment_blocks` of the first sound track of `path` that has speech.

    `start`, `end` and `channel` are as in `decode_audio`. Times count from the start of the file.
    """
    from sser_hpc.features.audio.ffmpeg import count_tracks

    for track in itertools.count():
        has_speech = False
        for segment in segment_blocks(iterate_span_blocks(path, start, end, channel, track), max_seconds):
            has_speech = True
            yield segment
        if has_speech or track + 1 == count_tracks(path):
            return
