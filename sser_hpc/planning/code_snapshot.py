"""The package's source files, and a frozen copy of them for jobs to run."""

import secrets
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from sser_hpc.files import compute_key
from sser_hpc.fingerprints import Sources, hash_bytes
from sser_hpc.workspace import paths

PACKAGE_DIRECTORY = Path(__file__).parents[1]


@cache
def read_package_sources() -> Sources:
    """Read the package's files once per process, so that a snapshot matches the cache keys even after an edit."""
    files = (path for path in PACKAGE_DIRECTORY.rglob("[!.]*.*") if path.suffix in (".py", ".csv", ".html"))
    return {path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes() for path in files}


def get_snapshot_directory(output_directory: Path, plugin_sources: Mapping[str, bytes]) -> Path:
    """Return the directory in `output_directory` for a snapshot of this package and `plugin_sources`."""
    sources = {**read_package_sources(), **plugin_sources}
    key = compute_key({name: hash_bytes(content) for name, content in sources.items()})
    return output_directory / paths.CODE_DIRECTORY / key


def write_snapshot(directory: Path, plugin_sources: Mapping[str, bytes]) -> None:
    """Write this package and `plugin_sources` to `directory`, which is first on a job's import path."""
    _write_sources(directory, {**read_package_sources(), **plugin_sources})


def copy_snapshot(source: Path, destination: Path) -> None:
    """Copy the snapshot directory `source` to `destination`, unless that exists."""
    if not destination.exists():
        files = (file for file in source.rglob("*") if file.is_file())
        _write_sources(destination, {file.relative_to(source).as_posix(): file.read_bytes() for file in files})


def _write_sources(directory: Path, sources: Sources) -> None:
    if directory.exists():
        return
    temporary_directory = directory.with_name(f".{secrets.token_hex(4)}.tmp")
    try:
        for name, content in sources.items():
            file = temporary_directory / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        temporary_directory.rename(directory)
    except OSError:
        if not directory.exists():  # otherwise a concurrent launch has written it
            raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
