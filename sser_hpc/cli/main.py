"""The commands. Each imports its dependencies when it runs, so that --help is fast."""

from typing import Annotated

import typer

from sser_hpc import __version__
from sser_hpc.cli.cancel import cancel
from sser_hpc.cli.clean import clean
from sser_hpc.cli.corpus import corpus
from sser_hpc.cli.doctor import doctor
from sser_hpc.cli.evaluate import evaluate
from sser_hpc.cli.explain import explain
from sser_hpc.cli.export import export
from sser_hpc.cli.init import init
from sser_hpc.cli.launch import launch
from sser_hpc.cli.listing import list_experiments
from sser_hpc.cli.logs import logs
from sser_hpc.cli.predict import predict
from sser_hpc.cli.report import report
from sser_hpc.cli.resume import resume
from sser_hpc.cli.status import status

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Speech emotion recognition experiments on SLURM clusters."""
    from sser_hpc.cli.startup import configure_process

    configure_process()


for command in launch, resume, status, logs, cancel, report, predict, evaluate, explain, export, doctor, clean, init:
    app.command()(command)
app.command("list")(list_experiments)
app.add_typer(corpus, name="corpus")
