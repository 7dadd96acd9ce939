"""A file or an array, as a stream of blocks that can be read more than once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sser_hpc.errors import AudioError
from sser_hpc.features.audio import ffmpeg
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech.streams import iterate_span_blocks
from sser_hpc.reasons import ExclusionCode

_ARRAY_BLOCK_SECONDS = 10


@dataclass(frozen=True)
class TimelineProgress:
    """The position of one pass over a recording."""

    stage: str  # `predicting`, or `encoding` for the audio of a page
    path: str | None  # None for an array
    channel: int | None
    seconds: float
    total_seconds: float | None  # an estimate; None if the file declares no duration


TimelineProgressCallback = Callable[[TimelineProgress], None]


@dataclass(frozen=True)
class FileSource:
    """The sound track with index `track` of the file at the absolute `path`."""

    path: Path
    track: int = 0

    def iterate_blocks(self, channel: int | None = None) -> Iterator[Block]:
        """Yield the track's samples, with only `channel` if it is given."""
        return iterate_span_blocks(self.path, channel=channel, track=self.track)

    def iterate_tracks(self) -> Iterator["FileSource"]:
        """Yield a source for each of the file's sound tracks, in order."""
        yield FileSource(self.path)  # before counting, since reading gives the more specific errors
        yield from (FileSource(self.path, track) for track in range(1, ffmpeg.count_tracks(self.path)))

    def estimate_seconds(self) -> float | None:
        """Return the duration in the file's header, or None if it has none or is unreadable."""
        try:
            return ffmpeg.read_duration(self.path)
        except (AudioError, OSError):
            return None


@dataclass(frozen=True, eq=False)
class ArraySource:
    """Float32 (sample_count, channel_count) `samples` at `rate` Hz. The methods are those of `FileSource`."""

    samples: np.ndarray = field(repr=False)
    rate: int

    def iterate_blocks(self, channel: int | None = None) -> Iterator[Block]:
        if not len(self.samples):
            raise AudioError("it has no samples", ExclusionCode.TOO_SHORT)
        samples = self.samples if channel is None else self.samples[:, channel : channel + 1]
        block_length = _ARRAY_BLOCK_SECONDS * self.rate
        for start_index in range(0, len(samples), block_length):
            yield Block(start_index, samples[start_index : start_index + block_length], self.rate)

    def iterate_tracks(self) -> Iterator["ArraySource"]:
        yield self

    def estimate_seconds(self) -> float:
        return len(self.samples) / self.rate


AudioSource = FileSource | ArraySource
