"""The options and model loading that `predict`, `evaluate` and `explain` have in common."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sser_hpc.cli.terminal import print_diagnostic
from sser_hpc.errors import UserError
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY

if TYPE_CHECKING:
    from sser_hpc.inference.model import Model

ModelArgument = Annotated[
    Path, typer.Argument(help="A model's or an experiment's directory, or an experiment's name.", metavar="MODEL")
]
CorpusOption = Annotated[
    str | None, typer.Option(help="Use the scaling and classes of this corpus of the model's.", metavar="NAME")
]
GpuOption = Annotated[bool, typer.Option("--gpu", help="Run the model on a GPU.")]
VariantOption = Annotated[str | None, typer.Option(help="Use the grid's model of this variant.", metavar="NAME")]
SeedOption = Annotated[int | None, typer.Option(help="Use the grid's model of this seed.", metavar="N")]
FoldOption = Annotated[int | None, typer.Option(help="Use the grid's model of this fold.", metavar="N")]


def load_model(
    model_path: Path,
    gpu: bool,
    variant: str | None,
    seed: int | None,
    fold: int | None,
    output_directory: Path | None = None,
) -> "Model":
    """Load the model that `model_path` names, or its run with `variant`, `seed` and `fold`. `gpu` selects a GPU.

    An experiment's name is looked up in `output_directory`, and then in the default one.
    """
    from sser_hpc.execution.discovery import resolve_model_path
    from sser_hpc.execution.model_selection import RunSelector, resolve_model
    from sser_hpc.inference.model import Model
    from sser_hpc.training.devices import choose_device

    device = choose_device(gpu)
    if gpu and device.type == "cpu":
        raise UserError("--gpu: torch finds no GPU on this machine.")
    if output_directory:
        model_path = resolve_model_path(model_path, output_directory)
    model = Model(resolve_model(model_path, DEFAULT_OUTPUT_DIRECTORY, RunSelector(variant, seed, fold)), str(device))
    if model.description["synthetic"]:
        print_diagnostic("This model was made with synthetic data: it says nothing about real speech.")
    return model


def print_excluded_clip(path: str | None, reason: str | None) -> None:
    """Print to stderr that the recording at `path` is unusable, and the `reason`."""
    print_diagnostic(f"Left out: {path}: {reason}")
