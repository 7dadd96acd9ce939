"""Console output, and error handling for commands."""

import errno
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

import typer

from sser_hpc.errors import DISK_FULL_MESSAGE, UserError, is_disk_full

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


@cache
def get_console() -> "Console":
    """Return the process's rich console."""
    from rich.console import Console

    # Markup is off so that user text is printed literally. The width keeps piped output from wrapping.
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400)


def print_line(text: str = "") -> None:
    """Print `text` to stdout and flush."""
    print(text, flush=True)


def print_diagnostic(text: str) -> None:
    """Print `text` to stderr, so that stdout stays machine-readable."""
    print(text, file=sys.stderr, flush=True)


def build_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Return a rich table with the column names `header` and the cells `rows`."""
    from rich import box
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def handle_user_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that a UserError or OSError prints its message, with no traceback, and exits with status 1."""

    @wraps(command)
    def run_command(*args: Any, **options: Any) -> None:
        try:
            return command(*args, **options)
        except UserError as error:
            message = str(error)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            path_suffix = f": {error.filename}" if error.filename else ""
            message = DISK_FULL_MESSAGE if is_disk_full(error) else f"{error.strerror or error}{path_suffix}"
        print_diagnostic(f"Error: {message}")
        raise typer.Exit(1)

    return run_command
