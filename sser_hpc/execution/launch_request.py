"""The arguments of a launch, which the CLI and the Python API both pass to the launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

DEFAULT_OUTPUT_DIRECTORY = Path("runs")
SITE_VARIABLE = "SSER_HPC_SITE"  # the environment variable that names the default site profile


class BackendChoice(StrEnum):
    """The values of `--backend`."""

    auto = "auto"
    local = "local"
    slurm = "slurm"
    allocation = "allocation"


@dataclass(frozen=True)
class LaunchRequest:
    """The unvalidated arguments of one launch."""

    spec_file: Path
    overrides: Sequence[str]  # each is KEY=VALUE
    backend: BackendChoice
    output_directory: Path
    site_file: Path | None
    arguments: Sequence[str]  # identify this launch among those of one SLURM job, when that job is requeued
