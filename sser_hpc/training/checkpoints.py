"""Saving and loading a run's state, so that it resumes after any interruption.

A checkpoint is a safetensors file whose metadata holds `format`, a JSON `state`, and a checksum of that state and the
tensors: `xxh3` (128 bits) in format 2, and `crc32` in format 1.
"""

import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from sser_hpc.files import check_format, replace_atomically

FORMAT = 2


def _iterate_checksum_inputs(tensors: Mapping[str, Tensor], state_json: str) -> Iterator[bytes | memoryview]:
    yield state_json.encode()
    for name in sorted(tensors):
        yield name.encode()
        yield tensors[name].reshape(-1).view(torch.uint8).numpy().data


def _compute_xxh3(tensors: Mapping[str, Tensor], state_json: str) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in _iterate_checksum_inputs(tensors, state_json):
        hasher.update(chunk)
    return hasher.hexdigest()


def _compute_crc32(tensors: Mapping[str, Tensor], state_json: str) -> str:
    crc = 0
    for chunk in _iterate_checksum_inputs(tensors, state_json):
        crc = zlib.crc32(chunk, crc)
    return str(crc)


def create_metadata(tensors: Mapping[str, Tensor], state: Any) -> dict[str, str]:
    """Return the safetensors metadata for contiguous CPU `tensors` and a JSON-serializable `state`."""
    state_json = json.dumps(state)
    return {"format": str(FORMAT), "state": state_json, "xxh3": _compute_xxh3(tensors, state_json)}


def save_checkpoint(path: Path, tensors: Mapping[str, Tensor], state: Any) -> None:
    """Replace `path` atomically with a checkpoint of `tensors` and `state`."""
    host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = create_metadata(host_tensors, state)
    with replace_atomically(path) as temporary_path:
        try:
            safetensors.torch.save_file(host_tensors, temporary_path, metadata)  # `save` would copy them twice
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise


def load_checkpoint(path: Path) -> tuple[dict[str, Tensor], Any] | None:
    """Return the tensors and the state in `path`, or None if the file is missing or corrupt."""
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            version = int(metadata["format"])
            check_format(path, version, FORMAT)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        key, compute_checksum = ("crc32", _compute_crc32) if version == 1 else ("xxh3", _compute_xxh3)
        if compute_checksum(tensors, metadata["state"]) == metadata[key]:
            return tensors, json.loads(metadata["state"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    print(f"The checkpoint {path} is damaged.", file=sys.stderr)
    return None
