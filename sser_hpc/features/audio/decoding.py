"""Decoding an audio or video file: a whole clip, a span, or a stream of blocks."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from sser_hpc.errors import AudioError
from sser_hpc.features.audio import sound_files
from sser_hpc.features.audio.limits import MAX_SECONDS, UnusableAudioError, create_unreadable_error
from sser_hpc.features.audio.mixdown import select_speech_track
from sser_hpc.features.audio.spans import SpanReader
from sser_hpc.features.audio.timeline import Block
from sser_hpc.reasons import ExclusionCode

_MAX_OPEN_RECORDINGS = 4
_Audio = tuple[np.ndarray, int]  # float32 (sample_count, channel_count) samples, and their rate


def _open_file(path: Path) -> tuple[BinaryIO, bytes]:
    """Return `path` opened without a buffer, and its first bytes."""
    try:
        file = path.open("rb", buffering=0)
        return file, os.pread(file.fileno(), 32, 0)
    except OSError as error:
        # The error does not depend on the file's content, so it must not be cached as a rejected clip.
        text = f"{error.strerror}. Can this machine see the corpus?"
        raise AudioError(text, ExclusionCode.UNREADABLE, message=f"Cannot open {path}: {text}") from None


def _check_header(header: bytes) -> None:
    if not header:
        raise create_unreadable_error("the file is empty")
    if header.startswith(b"version https://git-lfs"):
        raise UnusableAudioError(
            "a Git LFS pointer, not audio: run `git lfs pull` in the corpus", ExclusionCode.UNREADABLE
        )


def _create_readers(path: Path, max_gap_seconds: float) -> list[SpanReader]:
    from sser_hpc.features.audio import ffmpeg

    tracks = range(ffmpeg.count_tracks(path))
    return [SpanReader(partial(ffmpeg.iterate_track_blocks, path, track, max_gap_seconds)) for track in tracks]


@lru_cache(_MAX_OPEN_RECORDINGS)
def _get_open_readers(path: Path, *_: int) -> list[SpanReader]:
    """The other arguments are part of the cache's key: the file's version, the process and the thread."""
    return _create_readers(path, math.inf)


def select_channel(audio: _Audio, channel: int | None) -> _Audio:
    """Return `audio` with only the channel of index `channel`, or with all if that is None."""
    samples, rate = audio
    if channel is None:
        return audio
    channel_count = samples.shape[1]
    if not 0 <= channel < channel_count:
        available = "only channel 0" if channel_count == 1 else f"channels 0 to {channel_count - 1}"
        raise UnusableAudioError(f"`channel` is {channel}, but the file has {available}", ExclusionCode.INVALID_CHANNEL)
    return samples[:, channel : channel + 1], rate


def _read_speech_track(readers: list[SpanReader], start: float, end: float | None, channel: int | None) -> _Audio:
    """Return the span of the track that holds speech. Raise the first track's error if none can be read."""
    tracks = []
    errors = []
    for reader in readers:
        try:
            tracks.append(select_channel(reader.read_span(start, end), channel))
        except UnusableAudioError as error:
            if error.reason.code in (ExclusionCode.TRUNCATED, ExclusionCode.TOO_LONG):
                raise
            errors.append(error)
    if not tracks:
        raise errors[0]
    return tracks[select_speech_track(tracks)]


def decode_audio(
    path: Path, start: float | None = None, end: float | None = None, channel: int | None = None
) -> tuple[np.ndarray, int]:
    """Return the float32 (sample_count, channel_count) samples of `path`, and their sample rate.

    `start` and `end` are presentation times in seconds. `channel` selects one channel by its index from 0. Of several
    sound tracks, the first with speech is returned. One thread's spans of a compressed file cost a single decode if it
    requests them in order of `start`.
    """
    file, header = _open_file(path)
    with file:
        _check_header(header)
        if sound_file := sound_files.open_regular_file(path, file, header):
            with suppress(soundfile.LibsndfileError), sound_file:  # FFmpeg skips a damaged frame
                return select_channel(sound_files.read_span(sound_file, start or 0.0, end), channel)
        status = os.fstat(file.fileno())
    if start is None and end is None:
        readers = _create_readers(path, MAX_SECONDS)
    else:
        version = status.st_ino, status.st_size, status.st_ctime_ns
        readers = _get_open_readers(path.absolute(), *version, os.getpid(), threading.get_ident())
    return _read_speech_track(readers, start or 0.0, end, channel)


def iterate_blocks(path: Path, track: int = 0) -> Iterator[Block]:
    """Yield the sound track with index `track` of `path` in order, in constant memory and at any length."""
    from sser_hpc.features.audio import ffmpeg

    file, header = _open_file(path)
    with file:
        _check_header(header)
        if sound_file := sound_files.open_regular_file(path, file, header):  # raises if it is truncated
            sound_file.close()
    yield from ffmpeg.iterate_track_blocks(path, track)
