"""The limits of a usable clip, and the errors for clips outside them."""

import math

from sser_hpc.errors import AudioError
from sser_hpc.reasons import ExclusionCode

SAMPLE_RATE = 16_000
MIN_SECONDS = 0.1
MAX_SECONDS = 600
SILENT_PEAK = 1e-4  # three quantisation steps of 16-bit audio
_SPAN_TOLERANCE_SECONDS = 0.5  # annotations often end slightly after the last sample
_STREAMING_SIZE_BYTES = 0x7F00_0000
_MIN_PLACEHOLDER_BYTES = 2**24


class UnusableAudioError(AudioError):
    """A clip from which no features can be extracted. The message is the reason, without the file name."""


def create_unreadable_error(cause: str) -> UnusableAudioError:
    """Return the error for a file that cannot be decoded because of `cause`."""
    return UnusableAudioError(f"unreadable: {cause}", ExclusionCode.UNREADABLE)


def create_truncation_error() -> UnusableAudioError:
    """Return the error for a file that holds less than its header declares."""
    return UnusableAudioError("cut off: the file ends before its sound does. Copy it again", ExclusionCode.TRUNCATED)


def is_placeholder_size(byte_count: int) -> bool:
    """Return whether a header's `byte_count` of PCM data stands for an unknown length.

    A program that writes to a pipe declares about 2 or 4 GiB, or another large power of two less its header.
    """
    if byte_count < _MIN_PLACEHOLDER_BYTES:
        return False
    return byte_count >= _STREAMING_SIZE_BYTES or abs(byte_count - 2 ** round(math.log2(byte_count))) <= 64


def check_duration(seconds: float) -> None:
    """Raise if a clip of `seconds` exceeds `MAX_SECONDS`."""
    if seconds > MAX_SECONDS:
        raise UnusableAudioError(
            f"longer than {MAX_SECONDS} s: use `predict --segments`, or cut it with `start` and `end` columns in a "
            "manifest, which `corpus segment` writes",
            ExclusionCode.TOO_LONG,
        )


def check_span(start: float, end: float | None, seconds: float) -> None:
    """Raise if the span from `start` to `end` is outside a recording of `seconds`."""
    if start > seconds or (end is not None and end > seconds + _SPAN_TOLERANCE_SECONDS):
        raise UnusableAudioError(
            f"`start` or `end` is past the recording's {seconds:.2f} s: times are in seconds",
            ExclusionCode.INVALID_SPAN,
        )
