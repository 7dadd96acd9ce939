"""The key-value store through which the tasks of a process group exchange their addresses.

torch's `FileStore` needs `flock`, which some cluster file systems lack. Its `TCPStore` accepts any user's connection.
"""

import hashlib
import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from sser_hpc.cluster.machine import wait_until
from sser_hpc.files import write_bytes


def _get_file_name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class DirectoryStore(dist.Store):
    """A store with one file for each key in `directory`, which appears by an atomic rename. It takes no lock.

    A process group does not keep this Python object alive, so its creator must.
    """

    def __init__(self, directory: Path, timeout: timedelta) -> None:
        super().__init__()
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._timeout = timeout
        self.set_timeout(timeout)

    def clone(self) -> "DirectoryStore":
        """Return this store, which is thread-safe."""
        return self

    def set(self, key: str, value: str | bytes) -> None:
        """Store `value` under `key`. Each key has one writer."""
        write_bytes(self._directory / _get_file_name(key), value.encode() if isinstance(value, str) else value)

    def check(self, keys: Sequence[str]) -> bool:
        """Return whether all `keys` are set."""
        # NFS caches a failed lookup for up to a minute, but revalidates a directory that is opened.
        return set(map(_get_file_name, keys)) <= set(os.listdir(self._directory))  # noqa: PTH208

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Block until all `keys` are set. Raises TimeoutError after `timeout`, by default the store's."""
        timeout_seconds = (timeout or self._timeout).total_seconds()
        if not wait_until(lambda: self.check(keys), timeout_seconds):
            raise TimeoutError(f"no task set the keys {list(keys)} in {self._directory} within {timeout_seconds:g} s.")

    def get(self, key: str) -> bytes:
        """Block until `key` is set, and return its value."""
        self.wait([key])
        return (self._directory / _get_file_name(key)).read_bytes()
