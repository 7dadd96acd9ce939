"""The `logs` command."""

from typing import Annotated

import typer

from sser_hpc.cli.options import ExperimentArgument, OutputDirectoryOption
from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY


@handle_user_errors
def logs(
    experiment: ExperimentArgument = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    stage: Annotated[str | None, typer.Option(help="Only `extract` or `train`.")] = None,
    failed_only: Annotated[bool, typer.Option("--failed", help="Only tasks with a failed step.")] = False,
    line_count: Annotated[int, typer.Option("--lines", "-n", help="Lines from the end of each log.", min=1)] = 30,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the launch ends.")] = False,
) -> None:
    """Print the end of the latest launch's logs."""
    from sser_hpc.execution.discovery import find_experiment
    from sser_hpc.execution.logs import read_logs

    directory = find_experiment(experiment, output_directory)
    has_logs = False
    excerpts = read_logs(
        directory, stage_prefix=stage or "", failed_only=failed_only, line_count=line_count, follow=follow
    )
    for excerpt in excerpts:
        has_logs = True
        if excerpt.lines:
            print_line("\n".join([f"==> {excerpt.file} <==", *excerpt.lines]))
    if not has_logs:
        print_line("No such log has been written.")
