"""The `init` command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.report.messages import format_count

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the example directories inside the package, and a checkout has them beside it.
_EXAMPLES_DIRECTORY = (
    _PACKAGE_DIRECTORY / "examples" if (_PACKAGE_DIRECTORY / "examples").exists() else _PACKAGE_DIRECTORY.parent
)


@handle_user_errors
def init(
    directory: Annotated[Path, typer.Argument(help="The destination directory.", metavar="[DIRECTORY]")] = Path(),
) -> None:
    """Write the example specs, site profiles and sbatch script. Existing files are kept."""
    from sser_hpc.files import write_bytes

    examples = [
        file for name in ("jobs", "sweeps", "slurm") for file in sorted((_EXAMPLES_DIRECTORY / name).rglob("*.*"))
    ]
    written_count = 0
    interpreter_default = f":-{shlex.quote(sys.executable)}}}".encode()
    for example in examples:
        destination = directory / example.relative_to(_EXAMPLES_DIRECTORY)
        if not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(destination, example.read_bytes().replace(b":-.venv/bin/python}", interpreter_default))
            written_count += 1
    existing_count = len(examples) - written_count
    suffix = f", and kept {existing_count} that already existed" if existing_count else ""
    print_line(f"Wrote {format_count(written_count, 'file')} under {directory.resolve()}{suffix}.")
    print_line("From there, try a demo on synthetic speech: sser-hpc launch sweeps/hda_lambdas.yaml")
    print_line("Or, on a manifest of your own: sser-hpc launch jobs/own_recordings.yaml data.source=mine.csv")
