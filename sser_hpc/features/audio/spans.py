"""Cutting spans from a stream of blocks. Decoding never seeks, so a span has exactly the samples of a whole decode."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from sser_hpc.features.audio.limits import UnusableAudioError, check_duration, check_span, create_unreadable_error
from sser_hpc.features.audio.timeline import Block

_RETAINED_BYTES = 32 * 2**20  # before the latest span's start: 87 s of 48 kHz stereo


def join_blocks(blocks: list[Block], start_index: int, end_index: int) -> np.ndarray:
    """Return the samples from `start_index` to `end_index`. A mono block among wider ones fills every channel."""
    channel_count = max(block.samples.shape[1] for block in blocks)
    joined = np.zeros((max(end_index - start_index, 0), channel_count), np.float32)
    for block in blocks:
        samples = block.samples[max(start_index - block.start_index, 0) : max(end_index - block.start_index, 0)]
        offset = max(block.start_index - start_index, 0)
        channels = slice(None if samples.shape[1] == 1 else samples.shape[1])
        joined[offset : offset + len(samples), channels] = samples
    return joined


class SpanReader:
    """One track, decoded as far as its spans have needed. Spans in order of their start cost one decode in all."""

    def __init__(self, open_blocks: Callable[[], Iterator[Block]]) -> None:
        """`open_blocks` starts decoding the track, and is called again for a span that precedes the retained blocks."""
        self._open_blocks = open_blocks
        self._restart()

    def _restart(self) -> None:
        self._stream = self._open_blocks()
        self._blocks: list[Block] = []
        self._retained_start = 0.0  # in seconds
        self._error: UnusableAudioError | None = None

    def _decode_block(self) -> bool:
        """Append the next block, and return whether there was one. A failed stream raises its error on every call."""
        if self._error:
            raise self._error.with_traceback(None)
        try:
            self._blocks.append(next(self._stream))
        except StopIteration:
            return False
        except UnusableAudioError as error:
            self._error = error
            raise
        except BaseException:  # the generator is finished, which the next span would take for the track's end
            self._restart()
            raise
        return True

    def _release_blocks(self, start_index: int) -> None:
        """Release the blocks that end over `_RETAINED_BYTES` before `start_index`, or before the last block."""
        last = self._blocks[-1]
        limit = min(start_index, last.start_index) - _RETAINED_BYTES // last.samples[0].nbytes
        if self._blocks[0].end_index < limit - last.rate:  # a second's worth at a time
            count = bisect_right(self._blocks, limit, key=lambda block: block.end_index)
            self._retained_start = self._blocks[count - 1].end_index / last.rate
            del self._blocks[:count]

    def read_span(self, start: float, end: float | None) -> tuple[np.ndarray, int]:
        """Return the (sample_count, channel_count) samples from `start` to `end` seconds, and their rate."""
        if start < self._retained_start:
            self._restart()
        if not self._blocks and not self._decode_block():
            raise create_unreadable_error("the sound track is empty")
        rate = self._blocks[0].rate
        start_index = round(start * rate)
        end_index = math.inf if end is None else round(end * rate)
        while True:
            available_index = int(min(self._blocks[-1].end_index, end_index))
            check_duration((available_index - start_index) / rate)
            self._release_blocks(start_index)
            if available_index == end_index or not self._decode_block():
                break
        check_span(start, end, self._blocks[-1].end_index / rate)
        first = bisect_right(self._blocks, start_index, key=lambda block: block.end_index)
        stop = bisect_right(self._blocks, available_index - 1, key=lambda block: block.start_index)
        blocks = self._blocks[first:stop] or [self._blocks[max(first - 1, 0)]]  # a span within a gap has none
        return join_blocks(blocks, start_index, available_index), rate
