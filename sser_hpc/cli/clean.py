"""The `clean` command."""

from typing import Annotated

import typer

from sser_hpc.cli.options import OutputDirectoryOption, SiteOption
from sser_hpc.cli.terminal import build_table, get_console, handle_user_errors, print_line
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY


@handle_user_errors
def clean(
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    site: SiteOption = None,
    days: Annotated[
        float, typer.Option(help="Keep checkpoints, and a site's features, used within this many days.", min=0)
    ] = 7,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, only show.")] = False,
) -> None:
    """Show disk use, and free caches and old checkpoints. Results, models and privacy ledgers are never deleted."""
    from sser_hpc.execution.cleanup import free_disk_space, measure_disk_usage
    from sser_hpc.spec.loader import load_site

    usages = measure_disk_usage(output_directory, load_site(site), days)
    if yes:
        free_disk_space(usages)
    labels = {"deletable": "freed" if yes else "can be freed", "in_use": "in use", "kept": "kept"}
    rows = [[usage.category, f"{usage.byte_count / 2**20:,.1f}", labels[usage.retention]] for usage in usages]
    get_console().print(build_table(["", "MiB", ""], rows))
    if not yes:
        print_line("Add --yes to free them. Features are rebuilt when an experiment needs them.")
