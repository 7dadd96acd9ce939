"""`sser-hpc launch`, which is also `python -m sser_hpc.launch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.cli.options import OutputDirectoryOption, SiteOption
from sser_hpc.cli.terminal import handle_user_errors
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY, BackendChoice, LaunchRequest


@handle_user_errors
def launch(
    spec: Annotated[Path, typer.Argument(help="A YAML spec.", metavar="SPEC")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Such as hda.steps=200.", metavar="[KEY=VALUE]...")
    ] = None,
    backend: Annotated[
        BackendChoice,
        typer.Option(help="`auto` means SLURM where one is configured. `allocation` runs within the current job."),
    ] = BackendChoice.auto,
    site: SiteOption = None,
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would run, and write nothing.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="On SLURM, block until the experiment has ended.")] = False,
) -> None:
    """Run an experiment, or its unfinished steps."""
    from sser_hpc.cli.launch_output import print_caveats, print_plan, run_and_print
    from sser_hpc.execution.launcher import prepare_launch

    request = LaunchRequest(spec, overrides or (), backend, output_directory, site, sys.argv[1:])
    prepared = prepare_launch(request, dry_run=dry_run)
    plan = prepared.plan
    print_plan(prepared)
    if dry_run or (plan.backend == "slurm" and plan.stages and not wait):
        print_caveats(prepared)
    if dry_run:
        from sser_hpc.cli.dry_run import print_dry_run
        from sser_hpc.execution.dry_run import compute_dry_run

        print_dry_run(compute_dry_run(plan, prepared.experiment), is_local=plan.backend == "local")
    else:
        raise typer.Exit(run_and_print(prepared, wait=wait))
