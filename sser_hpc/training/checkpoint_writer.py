"""Writing large checkpoints in order, from a background thread, at the disk's own speed.

Most of the time of an ordinary write goes to filling the page cache, allocating blocks and freeing the replaced file's.
So each checkpoint keeps its previous version, and the next write overwrites that file in place, with direct I/O.
"""

import errno
import json
import os
import shutil
import struct
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sser_hpc.files import replace_atomically
from sser_hpc.training import checkpoints

_BUFFER_COUNT = 2  # one is filled while the other is written
_BLOCK_SIZE = 4096  # direct I/O requires addresses, offsets and lengths that are multiples of it
_DIRECT_IO_FLAG = getattr(os, "O_DIRECT", 0)


def get_previous_path(path: Path) -> Path:
    """Return the path of the version before `path`. It exists from the end of one write to the start of the next."""
    return path.with_name(f"{path.name}.previous")


def delete_checkpoint(path: Path) -> None:
    """Delete both versions of the checkpoint at `path`."""
    get_previous_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _round_up_to_block(byte_count: int) -> int:
    return byte_count + -byte_count % _BLOCK_SIZE


def _allocate_buffer(byte_count: int, *, pinned: bool = False) -> Tensor:
    size = byte_count + _BLOCK_SIZE
    # numpy requests huge pages, and torch does not.
    buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True) if pinned else torch.from_numpy(np.empty(size, "u1"))
    offset = -buffer.data_ptr() % _BLOCK_SIZE
    return buffer[offset : offset + byte_count]


def _encode_header(tensors: Mapping[str, Tensor], state: Any) -> Tensor:
    """Return the safetensors header of consecutive float32 `tensors`. The library cannot write into a given buffer."""
    entries: dict[str, Any] = {"__metadata__": checkpoints.create_metadata(tensors, state)}
    offset = 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(entries).encode()
    header = _allocate_buffer(_round_up_to_block(8 + len(text)))
    text_size = len(header) - 8
    header.numpy().data[:] = struct.pack("<Q", text_size) + text.ljust(text_size)
    return header


def _overwrite_file(path: Path, buffers: list[Tensor], file_size: int, flags: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb", buffering=0) as file:
        for buffer in buffers:
            remaining = buffer.numpy().data
            while remaining:
                remaining = remaining[file.write(remaining) :]
        file.truncate(file_size)
        os.fsync(file.fileno())


def _flush_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems do not implement it
            raise
    finally:
        os.close(descriptor)


def _write_checkpoint(path: Path, header: Tensor, data: Tensor, data_size: int) -> None:
    """Replace `path` atomically and durably. `data` is padded to whole blocks from `data_size` bytes."""
    previous_path = get_previous_path(path)
    with replace_atomically(path, flush=False) as temporary_path:
        with suppress(FileNotFoundError):
            # After a kill between the link and the rename below, both names refer to the current version.
            if previous_path.stat().st_nlink == 1:
                previous_path.rename(temporary_path)
            else:
                previous_path.unlink()
        try:
            _overwrite_file(temporary_path, [header, data], len(header) + data_size, _DIRECT_IO_FLAG)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):  # direct I/O is unsupported
                raise
            _overwrite_file(temporary_path, [header, data], len(header) + data_size, 0)
        if path.exists():
            try:
                previous_path.hardlink_to(path)
            except OSError:
                shutil.copyfile(path, previous_path)
    _flush_directory(path.parent)


class CheckpointWriter:
    """Runs writes in the order of submission, and none after one has failed.

    So the disk always holds a prefix of the writes. Host memory is two buffers of the largest checkpoint's size.
    On leaving the context every write is durable, or its error has been raised.
    """

    def __init__(self) -> None:
        self._checksum_thread = ThreadPoolExecutor(1)
        self._write_thread = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        self._buffers_in_use: deque[tuple[Tensor, Future[None]]] = deque()
        self._buffer_size = 0

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._write_thread.shutdown()
        self._checksum_thread.shutdown()
        self._buffers_in_use.clear()
        if error_type in (None, GeneratorExit):
            self.flush()

    def flush(self) -> None:
        """Wait until all submitted writes are durable. Raises the error of the first that failed."""
        if self._last_write:
            self._last_write.result()

    def submit(self, write: Callable[[], None]) -> Future[None]:
        """Call `write` in the background, after all earlier writes have succeeded."""
        earlier_write = self._last_write

        def write_unless_failed() -> None:
            if earlier_write:
                earlier_write.result()
            write()

        self._last_write = self._write_thread.submit(write_unless_failed)
        return self._last_write

    def save(self, path: Path, tensors: Mapping[str, Tensor], state: Any) -> None:
        """Snapshot float32 `tensors` and submit their write. Blocks while both buffers are in use."""
        if other_dtypes := {tensor.dtype for tensor in tensors.values()} - {torch.float32}:
            raise ValueError(f"tensors must be float32, not {other_dtypes}.")
        sizes = [tensor.nbytes for tensor in tensors.values()]
        data_size = sum(sizes)
        padded_size = _round_up_to_block(data_size)
        buffer = self._acquire_buffer(padded_size, pinned=any(tensor.is_cuda for tensor in tensors.values()))
        # A synchronous copy takes milliseconds, and keeps CUDA calls out of the other threads.
        snapshot = {
            name: region.view(torch.float32).view(tensor.shape).copy_(tensor.detach())
            for (name, tensor), region in zip(tensors.items(), buffer[:data_size].split(sizes), strict=True)
        }
        header = self._checksum_thread.submit(_encode_header, snapshot, state)
        write = self.submit(lambda: _write_checkpoint(path, header.result(), buffer[:padded_size], data_size))
        self._buffers_in_use.append((buffer, write))

    def _acquire_buffer(self, byte_count: int, *, pinned: bool) -> Tensor:
        self._buffer_size = max(self._buffer_size, byte_count)
        if len(self._buffers_in_use) == _BUFFER_COUNT:
            buffer, write = self._buffers_in_use.popleft()
            write.result()
            if len(buffer) >= byte_count:
                return buffer
        return _allocate_buffer(self._buffer_size, pinned=pinned)
