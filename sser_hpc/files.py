"""Atomic file writes, CSV and JSON serialisation, and content hashes."""

import csv
import hashlib
import io
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sser_hpc.errors import UserError

_HASH_BLOCK_BYTES = 120 * 1024  # below the size from which malloc maps new pages
_FORMULA_PREFIXES = tuple("=+-@\t\r")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` in `path`, which a shell does not do after `=`. An unknown `~name` is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def replace_atomically(path: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block raises no exception.

    With `flush=False` a power failure may corrupt the file: use it only for files that are validated before use and
    can be regenerated.
    """
    temporary_path = path.with_name(f".{path.name:.60}.{secrets.token_hex(4)}.tmp")  # at most 255 bytes of UTF-8
    try:
        yield temporary_path
        if flush:
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def strip_common_directory(paths: Sequence[Path]) -> list[Path]:
    """Return each of `paths` relative to the deepest directory that contains them all."""
    absolute_paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    directory = os.path.commonpath([path.parent for path in absolute_paths])
    return [path.relative_to(directory) for path in absolute_paths]


def write_bytes(path: Path, content: bytes | memoryview, *, flush: bool = True) -> None:
    """Write `content` to `path` atomically. `flush` is as in `replace_atomically`."""
    with replace_atomically(path, flush=flush) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as JSON, atomically. NaN and infinity raise ValueError."""
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def escape_csv_cell(cell: str) -> str:
    """Return `cell`, with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return `header` and `rows` as CSV. Text cells pass through `escape_csv_cell`."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows)
    )
    return text.getvalue()


def unescape_csv_cell(cell: str) -> str:
    """Remove the apostrophe that `format_csv` added to `cell`."""
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `header` and `rows` to `path` atomically, escaped as in `format_csv`."""
    write_bytes(path, format_csv(header, rows).encode(errors="surrogateescape"))


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`, or None if the file does not exist."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


def check_format(path: Path, version: int, supported_version: int) -> None:
    """Raise UserError if `version`, the format version of the file `path`, exceeds `supported_version`."""
    if version > supported_version:
        raise UserError(
            f"{path} has format {version}, and this version reads up to {supported_version}: upgrade sser_hpc."
        )


def compute_key(*parts: Any) -> str:
    """Return a short hash of the JSON-serialisable `parts`, which is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path | str) -> str:
    """Return a truncated SHA-256 digest of the file `path`."""
    digest = hashlib.sha256()
    # Without a Path, a file object or a zeroed buffer, each of which costs as much as hashing a short clip.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, _HASH_BLOCK_BYTES):
            digest.update(block)
    finally:
        os.close(descriptor)
    return digest.hexdigest()[:24]


def hash_to_unit_interval(*parts: Any) -> float:
    """Return a pseudorandom number in [0, 1) that depends only on `parts`."""
    return int(compute_key(*parts)[:13], 16) / 16**13
