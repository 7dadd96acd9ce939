"""The `report` command."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.cli.options import OutputDirectoryOption
from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.errors import UserError
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY
from sser_hpc.workspace import paths


class ArousalGrouping(StrEnum):
    """The values of --arousal."""

    usual = "usual"
    paper = "paper"


def resolve_page_path(path: Path) -> Path:
    """Validate `path`, the value of --to, and return it as an absolute path."""
    if path.is_dir():
        raise UserError(f"--to {path} is a directory. Name a file, such as {path / paths.REPORT_FILE}.")
    if path.suffix != ".html":
        raise UserError(f"--to {path}: name a file that ends in .html.")
    return path.resolve()


@handle_user_errors
def report(
    experiments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Directories or names. Several are compared. Default: the latest.", metavar="[EXPERIMENT]..."
        ),
    ] = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    output_file: Annotated[
        Path | None,
        typer.Option(
            "--to", help="Default: report.html in the experiment, or comparison.html beside several.", metavar="FILE"
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The variant to test the others against.", metavar="NAME")
    ] = None,
    by: Annotated[list[str] | None, typer.Option(help="A column to break scores down by.", metavar="COLUMN")] = None,
    arousal: Annotated[ArousalGrouping | None, typer.Option(help="How emotions are grouped by arousal.")] = None,
    figures: Annotated[bool, typer.Option(help="Draw the figures.")] = True,
) -> None:
    """Write the report of an experiment, finished or not, or compare several."""
    from sser_hpc.execution import discovery, reporting
    from sser_hpc.report.builder import write_report
    from sser_hpc.spec.analysis import ReportConfig

    os.umask(0o077)
    directories = list(dict.fromkeys(discovery.find_experiment(name, output_directory) for name in experiments or [""]))
    loaded_experiments = [reporting.read_experiment(directory) for directory in directories]
    if len(loaded_experiments) == 1:
        options = dict(loaded_experiments[0].spec.get("report", {}))
        default_page = directories[0] / paths.REPORT_FILE
    else:
        options = {}
        default_page = directories[0].parent / paths.COMPARISON_FILE
    options["figures"] = figures
    if baseline:
        options["baseline"] = baseline
    if by:
        options["by"] = [column.lower() for column in by]
    if arousal:
        options["arousal"] = arousal.value
    settings = ReportConfig(**options)
    page = resolve_page_path(output_file or default_page)
    write_report(page, loaded_experiments, settings)
    print_line(f"Report: {page}")
