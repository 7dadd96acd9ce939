"""Reading a span or a channel of a long recording as a stream, and regrouping a stream into chunks of one length."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from sser_hpc.features.audio import iterate_blocks
from sser_hpc.features.audio.decoding import select_channel
from sser_hpc.features.audio.limits import check_span, create_unreadable_error
from sser_hpc.features.audio.spans import join_blocks
from sser_hpc.features.audio.timeline import Block


def count_channels(path: Path) -> int:
    """Return the number of channels at the start of the first sound track of `path`."""
    return next(iterate_span_blocks(path)).samples.shape[1]


def iterate_span_blocks(
    path: Path, start: float | None = None, end: float | None = None, channel: int | None = None, track: int = 0
) -> Iterator[Block]:
    """Yield the blocks of `track` of `path` from `start` to `end` seconds, with only `channel` if it is given.

    Their indices count from the start of the file.
    """
    block = None
    for block in iterate_blocks(path, track):
        first_index = max(round((start or 0) * block.rate), block.start_index)
        end_index = math.inf if end is None else round(end * block.rate)
        stop_index = min(end_index, block.end_index)
        if first_index < stop_index:
            samples = block.samples[first_index - block.start_index : int(stop_index) - block.start_index]
            yield Block(first_index, *select_channel((samples, block.rate), channel))
        if end_index <= block.end_index:
            return
    if block is None:
        raise create_unreadable_error("the sound track is empty")
    check_span(start or 0, end, block.end_index / block.rate)


def read_samples(blocks: Iterable[Block], start_index: int, end_index: int) -> np.ndarray:
    """Return the (sample_count, channel_count) samples of `blocks` from `start_index` to `end_index`. Gaps are zero."""
    overlapping = [block for block in blocks if block.start_index < end_index and block.end_index > start_index]
    if not overlapping:
        return np.zeros((end_index - start_index, 1), np.float32)
    return join_blocks(overlapping, start_index, end_index)


def iterate_chunks(blocks: Iterable[Block], chunk_seconds: int) -> Iterator[Block]:
    """Yield `blocks` as consecutive chunks of `chunk_seconds`, from the first block's start. The last is shorter."""
    pending: list[Block] = []
    start_index = None
    for block in blocks:
        if start_index is None:
            start_index = block.start_index
        pending.append(block)
        while block.end_index >= (end_index := start_index + chunk_seconds * block.rate):
            yield Block(start_index, read_samples(pending, start_index, end_index), block.rate)
            pending = [block] if block.end_index > end_index else []
            start_index = end_index
    if pending and start_index is not None:
        yield Block(start_index, read_samples(pending, start_index, pending[-1].end_index), pending[-1].rate)
