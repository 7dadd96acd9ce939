"""Recognising the files that a timeline wrote, which are the only ones that a later timeline may replace."""

import re
from functools import partial
from pathlib import Path

_MAX_LINE_LENGTH = 2**16
_CSV_HEADER = re.compile(
    r'path,(predicted,)?start,end(,channel)?(,"(p|predicted)_([^"]|"")*"|,(p|predicted)_[^,\n]*)+\n'
)
_LABEL_LINE = re.compile(r"\d+\.\d{6}\t\d+\.\d{6}\t[^\t]* -?\d+\.\d\d\n")
_PAGE_MARKER = '<meta name="generator" content="sser_hpc timeline">'  # in page.html


def _read_start(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_LINE_LENGTH)


def is_timeline_csv(path: Path) -> bool:
    """Return whether `path` has the columns of a timeline and no others, such as a user's `label`."""
    return bool(_CSV_HEADER.match(_read_start(path)))


def is_timeline_labels(path: Path) -> bool:
    """Return whether every line of `path` is a label that ends in a probability or a value."""
    with path.open(encoding="utf-8", errors="replace") as file:
        return all(map(_LABEL_LINE.fullmatch, iter(partial(file.readline, _MAX_LINE_LENGTH), "")))


def is_timeline_page(path: Path) -> bool:
    """Return whether `path` is the page of a timeline."""
    return _PAGE_MARKER in _read_start(path)
