"""A client's ledger file. Format 1 has the fields of `Ledger`. Release 0.2.0 wrote it without the key `format`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sser_hpc.files import check_format, read_json, write_json
from sser_hpc.privacy.accounting import Ledger

FORMAT = 1


def write_ledger(path: Path, ledger: Ledger) -> None:
    """Write `ledger` to `path`."""
    write_json(path, {"format": FORMAT, **asdict(ledger)})


def read_ledger(path: Path) -> dict[str, Any]:
    """Return the fields of the ledger at `path`, which are empty if there is no such file."""
    fields = read_json(path) or {}
    check_format(path, fields.pop("format", 1), FORMAT)
    return fields
