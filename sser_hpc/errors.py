"""The errors that are shown without a traceback."""

import errno
import traceback

from sser_hpc.reasons import ExclusionCode, ExclusionReason

DISK_FULL_MESSAGE = (
    "the disk or your quota is full. Finished work and the last checkpoint are intact: free space, relaunch."
)


class UserError(Exception):
    """An error that the user can correct. The message names the cause and, where there is one, the fix."""


class NonRetryableError(UserError):
    """A failure that the same settings would reproduce, so it is stored as the run's result and not retried."""


class ConnectionLostError(UserError):
    """The connection to the task `peer_rank` has closed or timed out."""

    def __init__(self, message: str, peer_rank: int) -> None:
        super().__init__(message)
        self.peer_rank = peer_rank


class AudioError(UserError):
    """An error about one recording. `reason` says why it is excluded, and does not name the file."""

    def __init__(self, text: str, code: ExclusionCode = ExclusionCode.OTHER, *, message: str | None = None) -> None:
        """`text` and `code` make up `reason`. `message` is what the error displays, by default `text`."""
        super().__init__(message or text)
        self.reason = ExclusionReason(code, text)


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. torch has an error type only for its own GPU allocator."""
    message_fragments = "out of memory", "can't allocate memory", "_ALLOC_FAILED"
    return isinstance(error, MemoryError) or any(fragment in str(error) for fragment in message_fragments)


def describe_error(error: BaseException) -> str:
    """Return a one-line message for `error`. The traceback of an unexpected error is printed to stderr."""
    if isinstance(error, UserError):
        return str(error)
    if is_disk_full(error):
        return DISK_FULL_MESSAGE
    traceback.print_exception(error)
    if is_out_of_memory(error):
        return "out of memory. Raise memory_gb under `resources`, or lower the batch size or runs_per_gpu."
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
