"""The audio and the waveform envelope of a page, from one streaming pass over a recording."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import av
import numpy as np
import soxr

from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech.streams import iterate_chunks
from sser_hpc.inference.timelines.sources import TimelineProgress, TimelineProgressCallback
from sser_hpc.inference.timelines.timeline import Timeline

ENVELOPE_RATE = 100  # levels per second
ENVELOPE_STEP_DB = 0.5  # a level is one byte: 255 is full scale, and 0 is silence
_CHUNK_SECONDS = 10
_TARGET_PEAK = 0.9
_BIT_RATE_BY_LAYOUT = {"mono": 20_000, "stereo": 32_000}
_OPUS_OPTIONS = {"compression_level": "0", "frame_duration": "60"}  # five times as fast as level 5


def _iterate_padded_chunks(blocks: Iterator[Block], gain: float) -> Iterator[Block]:
    """Yield `blocks` times `gain`, as chunks from time 0 with the first block's channel count."""
    first_block = next(blocks)
    channel_count = first_block.samples.shape[1]
    origin = Block(0, first_block.samples[:0], first_block.rate)  # a video's sound may start after its picture
    for chunk in iterate_chunks(itertools.chain([origin, first_block], blocks), _CHUNK_SECONDS):
        samples = np.clip(np.nan_to_num(chunk.samples * np.float32(gain)), -1, 1)
        yield chunk._replace(samples=samples[:, np.arange(channel_count) % samples.shape[1]])


def _compute_levels(chunk: Block, channel: int | None) -> bytes:
    """Return the peak level of each envelope bin of `channel` of `chunk`. None takes the loudest channel."""
    samples = chunk.samples if channel is None else chunk.samples[:, [channel % chunk.samples.shape[1]]]
    bin_count = -(-len(samples) * ENVELOPE_RATE // chunk.rate)
    bin_starts = np.arange(bin_count) * chunk.rate // ENVELOPE_RATE
    amplitudes = (np.maximum.reduceat(samples, bin_starts) - np.minimum.reduceat(samples, bin_starts)).max(axis=1) / 2
    decibels = 20 * np.log10(np.maximum(amplitudes, 1e-10))
    return np.clip(np.round(255 + decibels / ENVELOPE_STEP_DB), 0, 255).astype(np.uint8).tobytes()


def _fold_channels(samples: np.ndarray) -> np.ndarray:
    """Return at most two channels. Channels beyond those, such as a surround mix's centre, are added to both."""
    if samples.shape[1] <= 2:
        return samples
    return (samples[:, :2] + samples[:, 2:].sum(axis=1, keepdims=True)) / 2


def _encode_opus(chunks: Iterator[Block], file: IO[bytes]) -> None:
    first_chunk = next(chunks)
    channel_count = min(first_chunk.samples.shape[1], 2)
    layout = "mono" if channel_count == 1 else "stereo"
    resampler = soxr.ResampleStream(first_chunk.rate, SAMPLE_RATE, channel_count, quality="MQ")
    with av.open(file, "w", format="webm") as container:
        stream = container.add_stream(
            "libopus", SAMPLE_RATE, _OPUS_OPTIONS | {"b": str(_BIT_RATE_BY_LAYOUT[layout])}, layout=layout
        )
        sample_count = 0

        def encode_samples(samples: np.ndarray, is_last: bool = False) -> None:
            nonlocal sample_count
            resampled = resampler.resample_chunk(np.ascontiguousarray(_fold_channels(samples)), last=is_last)
            if len(resampled):
                frame = av.AudioFrame.from_ndarray(np.clip(resampled, -1, 1).reshape(1, -1), "flt", layout)
                frame.rate = SAMPLE_RATE
                frame.pts = sample_count
                sample_count += len(resampled)
                container.mux(stream.encode(frame))

        for chunk in itertools.chain([first_chunk], chunks):
            encode_samples(chunk.samples)
        encode_samples(first_chunk.samples[:0], is_last=True)
        container.mux(stream.encode(None))


def encode_playback(
    timeline: Timeline, file: IO[bytes], on_progress: TimelineProgressCallback | None = None
) -> Sequence[bytearray]:
    """Write the recording of `timeline` to the seekable `file`, as Opus in WebM.

    Return the envelope of each of the timeline's channels, with one byte for each level.
    """
    envelopes = [bytearray() for _ in timeline.channels]

    def measure_chunks(chunks: Iterable[Block]) -> Iterator[Block]:
        for chunk in chunks:
            for envelope, channel in zip(envelopes, timeline.channels, strict=True):
                envelope += _compute_levels(chunk, channel)
            if on_progress:
                seconds = chunk.end_index / chunk.rate
                on_progress(TimelineProgress("encoding", timeline.path, None, seconds, timeline.duration))
            yield chunk

    # Prediction ignores the level, so a recording may be far quieter than full scale, or floats far beyond it.
    gain = _TARGET_PEAK / timeline.speech_peak if timeline.speech_peak else 1.0
    _encode_opus(measure_chunks(_iterate_padded_chunks(timeline.source.iterate_blocks(), gain)), file)
    return envelopes
