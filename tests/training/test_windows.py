import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sser_hpc.training.windows import Windows


def numbered(lengths, memory):
    """Each frame holds its clip's number and its own."""

    def read(clip):
        return np.stack([np.full(lengths[clip], clip), np.arange(lengths[clip])], axis=1).astype(np.float32)

    return Windows(read, lengths, torch.device("cpu"), memory)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), st.integers(1, 30), st.booleans())
def test_evaluation_sees_every_frame_of_each_clip_and_no_other(lengths, length, overlap):
    seen = set()

    def network(x, clips):
        seen.update(map(tuple, x.flatten(0, 1).int().tolist()))
        return x[:, 0, :1]

    means = numbered(lengths, 1e9).average(np.arange(len(lengths)), length, network, batch=5, overlap=overlap)
    assert seen == {(clip, frame) for clip, frames in enumerate(lengths) for frame in range(frames)}
    assert means.flatten().tolist() == list(range(len(lengths)))


@given(st.lists(st.integers(1, 90), min_size=1, max_size=6))
def test_streamed_windows_equal_held_ones(lengths):
    clips = np.arange(len(lengths)).repeat(2)
    held, streamed = (numbered(lengths, memory) for memory in (1e9, 0))
    positions = held.draw_positions(clips, 16, np.random.default_rng(1), 0.1)
    batch_sizes = [1, 0, len(clips) - 1]
    for batches in zip(*(windows.iterate(positions, 16, batch_sizes) for windows in (held, streamed)), strict=True):
        assert torch.equal(*batches)
