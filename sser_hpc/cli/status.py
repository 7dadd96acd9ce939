"""The `status` command."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sser_hpc.cli.options import ExperimentArgument, OutputDirectoryOption
from sser_hpc.cli.terminal import build_table, get_console, handle_user_errors, print_line
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY
from sser_hpc.workspace import paths

if TYPE_CHECKING:
    from sser_hpc.execution.monitoring import ExperimentStatus
    from sser_hpc.workspace.usage import ExperimentUsage

_MAX_RUNNING_ROWS = 64  # --json has all


def _format_json(current_status: "ExperimentStatus") -> str:
    steps = [{key: value for key, value in vars(step).items() if value is not None} for step in current_status.steps]
    content: dict[str, Any] = {
        "experiment": str(current_status.directory),
        "state": current_status.state,
        "jobs": current_status.job_ids,
        "steps": steps,
    }
    if current_status.usage:
        content["usage"] = current_status.usage
    return json.dumps(content, default=asdict)


def _print_usage(usage: "ExperimentUsage") -> None:
    from sser_hpc.report.usage import build_usage_table, list_usage_notes

    table = build_usage_table(usage)
    # With a column for each stage, the table fits a narrow terminal.
    columns = [["" if cell is None else str(cell) for cell in row] for row in table.rows]
    header, *rows = zip(["resources", *table.header[1:]], *columns, strict=True)
    get_console().print(build_table(header, rows))
    for note in list_usage_notes(usage):
        print_line(note)


@handle_user_errors
def status(
    experiment: ExperimentArgument = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep the table live until the end.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every step as JSON.")] = False,
) -> None:
    """Show an experiment's steps, their progress, the cause of each failure, and the resources used."""
    from sser_hpc.cli import progress, summary
    from sser_hpc.execution import discovery, monitoring
    from sser_hpc.files import read_json
    from sser_hpc.workspace.records import read_results

    directory = discovery.find_experiment(experiment, output_directory)
    if watch:
        with progress.ProgressDisplay() as display:
            monitoring.watch_experiment(directory, display.update)
    current_status = monitoring.get_status(directory)
    if as_json:
        print_line(_format_json(current_status))
        return
    print_line(f"{directory}: {current_status.state}")
    if current_status.steps:
        get_console().print(progress.build_progress_table(current_status.steps, _MAX_RUNNING_ROWS))
    stored_results = None if current_status.state == "running" else read_results(directory)
    if current_status.usage:
        _print_usage(current_status.usage)
        if read_json(directory / paths.PROVENANCE_FILE)["private"]:
            print_line("These figures depend on the private clips, and the guarantee does not cover them.")
    if stored_results:
        summary.print_results(stored_results, directory)
        page = directory / paths.REPORT_FILE
        if page.exists():
            print_line(f"Report: {page}")
