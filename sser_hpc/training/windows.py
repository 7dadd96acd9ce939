"""Fixed-length windows of clips' frames, from the device's memory or streamed from the shards.

A window's position is three integers: its clip's index, its first frame and its stride. The last two are in fixed
point, so that the host and the device select the same frames.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sser_hpc.training.devices import upload_array

_FRAME = 1 << 16  # one frame in fixed point
_UPLOAD_BYTES = 1 << 26  # the most that the host holds while it fills a GPU
_GPU_BATCH_FACTOR = 8  # a GPU waits for Python on the batches that suit a CPU's cache


def _make_positions(clips: np.ndarray, starts: np.ndarray | float, strides: np.ndarray | float = 1) -> np.ndarray:
    columns = np.broadcast_arrays(clips, (starts + 0.5) * _FRAME, strides * _FRAME)
    return np.stack(columns, axis=-1).astype(np.int64)


class Windows:
    """A clip shorter than the window repeats, so no window needs padding."""

    def __init__(
        self, read: Callable[[int], np.ndarray], lengths: Sequence[int], device: torch.device, memory: float
    ) -> None:
        """`read(i)` gives clip i as (frames, bands).

        All clips are held on the device if they fit in `memory` bytes or, on a GPU, in a quarter of its free memory.
        With `memory` 0 they are always streamed.
        """
        self._read = read
        self._device = device
        self.lengths = np.asarray(lengths)
        self._offsets = np.cumsum(self.lengths) - self.lengths
        self.bands = read(0).shape[1]
        if device.type == "cuda" and memory:
            memory = torch.cuda.mem_get_info(device)[0] / 4
        self._frames = self._load_frames() if 4 * self.bands * int(self.lengths.sum()) <= memory else None

    def _load_frames(self) -> Tensor:
        frames = torch.empty(int(self.lengths.sum()), self.bands, device=self._device)
        part_indices = 4 * self.bands * self._offsets // _UPLOAD_BYTES
        for clips in np.split(np.arange(len(self.lengths)), np.flatnonzero(np.diff(part_indices)) + 1):
            rows = np.concatenate([self._read(clip) for clip in clips.tolist()], dtype=np.float32)
            frames.narrow(0, int(self._offsets[clips[0]]), len(rows)).copy_(torch.from_numpy(rows))
        return frames

    def draw_positions(
        self, clips: np.ndarray, length: int, rng: np.random.Generator, stretch: float = 0.0
    ) -> np.ndarray:
        """Return (*clips.shape, 3): one random window of each clip, at a speed of up to exp(±`stretch`)."""
        speeds = np.exp(rng.uniform(-stretch, stretch, clips.shape))
        spare_frames = np.maximum(self.lengths[clips] - length * speeds, 0)
        return _make_positions(clips, rng.random(clips.shape) * spare_frames, speeds)

    def iterate(self, positions: np.ndarray, length: int, batch_sizes: int | list[int]) -> Iterator[Tensor]:
        """Yield the windows at (window_count, 3) `positions` in batches, each (batch_size, length, bands)."""
        clips = positions[:, 0]
        columns = np.column_stack([positions[:, 1:], self.lengths[clips], self._offsets[clips]])
        table = torch.from_numpy(columns) if self._frames is None else upload_array(columns, self._device)
        starts, strides, lengths, offsets = table.split(1, dim=1)
        frame_indices = (starts + strides * torch.arange(length, device=table.device)) // _FRAME % lengths
        if self._frames is None:
            parts = torch.from_numpy(clips).split(batch_sizes), frame_indices.split(batch_sizes)
            for own_clips, own_indices in zip(*parts, strict=True):
                yield self._stream_windows(own_clips.numpy(), own_indices.numpy())
        else:
            for rows in (frame_indices + offsets).split(batch_sizes):
                yield self._frames.index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def _stream_windows(self, clips: np.ndarray, frame_indices: np.ndarray) -> Tensor:
        windows = np.empty((*frame_indices.shape, self.bands), np.float32)
        for clip in set(clips.tolist()):
            windows[clips == clip] = self._read(clip)[frame_indices[clips == clip]]
        return upload_array(windows, self._device)

    def iterate_first_frames(self, clips: np.ndarray, batch_sizes: int | list[int]) -> Iterator[Tensor]:
        """Yield (batch_size, bands) batches, for features that have one row for each clip."""
        return (windows[:, 0] for windows in self.iterate(_make_positions(clips, 0), 1, batch_sizes))

    def _cover_clips(self, clips: np.ndarray, length: int, overlap: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return evenly spaced windows that cover each clip: their positions, and their indices in `clips`."""
        spare_frames = np.maximum(self.lengths[clips] - length, 0)
        counts = 1 + -(-(1 + overlap) * spare_frames // length)
        owners = np.repeat(np.arange(len(clips)), counts)
        ranks = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
        return _make_positions(clips[owners], ranks * spare_frames[owners] // np.maximum(counts[owners] - 1, 1)), owners

    def cover_clips(self, clips: np.ndarray, length: int) -> tuple[Tensor, np.ndarray]:
        """Return windows that cover each clip and overlap by half or more, and each one's index in `clips`."""
        positions, owners = self._cover_clips(clips, length, overlap=True)
        return next(self.iterate(positions, length, len(owners))), owners

    def average(
        self,
        clips: np.ndarray,
        length: int,
        network: Callable[[Tensor, np.ndarray], Tensor],
        batch: int = 128,
        overlap: bool = True,
    ) -> Tensor:
        """For each clip, the mean of `network(windows, their clips)` over windows that cover it."""
        positions, owners = self._cover_clips(clips, length, overlap)
        if self._device.type == "cuda":
            batch *= _GPU_BATCH_FACTOR
        outputs = []
        for part in np.split(positions, range(batch, len(positions), batch)):
            outputs.append(network(next(self.iterate(part, length, batch)), part[:, 0]))
        stacked = torch.cat(outputs).float().cpu()
        sums = torch.zeros(len(clips), stacked.shape[1]).index_add_(0, torch.from_numpy(owners), stacked)
        return sums / torch.from_numpy(np.bincount(owners))[:, None]
