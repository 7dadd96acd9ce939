"""The `doctor` command."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from sser_hpc.cli.options import OutputDirectoryOption, RootOption, SiteOption
from sser_hpc.cli.terminal import handle_user_errors, print_diagnostic, print_line
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY

if TYPE_CHECKING:
    from sser_hpc.execution.diagnostics import CheckResult

SubmitOption = Annotated[
    bool, typer.Option("--submit", help="Also submit a tiny job of each kind, to check the compute nodes.")
]
NoGpuOption = Annotated[bool, typer.Option("--no-gpu", help="With --submit, request no GPU.")]
TimeoutOption = Annotated[
    int, typer.Option(help="With --submit, cancel the jobs that have not ended by then.", metavar="SECONDS", min=1)
]


def _print_results(results: Iterable["CheckResult"]) -> bool:
    """Print each of `results`, and return whether all passed."""
    all_passed = True
    for result in results:
        print_line(f"{'ok' if result.has_passed else 'FAIL':6}{result.name}: {result.message}")
        all_passed &= result.has_passed
    return all_passed


@handle_user_errors
def doctor(
    output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    site: SiteOption = None,
    root: RootOption = None,
    submit: SubmitOption = False,
    no_gpu: NoGpuOption = False,
    timeout: TimeoutOption = 600,
) -> None:
    """Check SLURM, the GPU, the workspace and the corpora."""
    from sser_hpc.execution.diagnostics import run_checks
    from sser_hpc.spec.loader import load_site

    site_config = load_site(site)
    all_passed = _print_results(run_checks(output_directory, site_config, root))
    if submit:
        from sser_hpc.execution.check_jobs import run_check_jobs

        try:
            results = run_check_jobs(
                output_directory, site_config, use_gpus=not no_gpu, timeout=timeout, on_started=print_line
            )
        except KeyboardInterrupt:
            print_diagnostic("Interrupted. No job is left in the queue.")
            raise typer.Exit(130) from None
        all_passed &= _print_results(results)
    raise typer.Exit(0 if all_passed else 1)
