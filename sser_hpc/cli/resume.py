"""The `resume` command."""

import sys
from typing import Annotated

import typer

from sser_hpc.cli.options import ExperimentArgument, OutputDirectoryOption, SiteOption
from sser_hpc.cli.terminal import handle_user_errors
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY, BackendChoice


@handle_user_errors
def resume(
    experiment: ExperimentArgument = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Such as resources.train.minutes=120.", metavar="[KEY=VALUE]...")
    ] = None,
    backend: Annotated[BackendChoice, typer.Option(help="As for `launch`.")] = BackendChoice.auto,
    site: SiteOption = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Continue a private run with the installed code, to apply a fix.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="On SLURM, block until the experiment has ended.")] = False,
) -> None:
    """Finish an experiment with its frozen code and its stored spec, after an edit, an upgrade or a move."""
    from sser_hpc.cli.launch_output import print_plan, run_and_print
    from sser_hpc.execution.discovery import find_experiment
    from sser_hpc.execution.launcher import prepare_resume

    prepared = prepare_resume(
        find_experiment(experiment, output_directory),
        overrides or (),
        backend=backend,
        site_file=site,
        use_current_code=current_code,
        arguments=sys.argv[1:],
    )
    print_plan(prepared)
    raise typer.Exit(run_and_print(prepared, wait=wait))
