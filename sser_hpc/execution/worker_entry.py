"""Naming the worker of a frozen copy of the package. A resumed experiment's copy may be an earlier release's."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class WorkerTask:
    """A function that is pickled by name, so that the job imports it from the frozen copy."""

    module: str
    function: str

    def __call__(self, *arguments: Any) -> None:
        pkgutil.resolve_name(f"{self.module}:{self.function}")(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.module}:{self.function}",)


def find_worker_task(code_directory: Path) -> WorkerTask:
    """Return the function that runs one SLURM task with the package in `code_directory`."""
    if (code_directory / "sser_hpc" / "experiment").is_dir():  # the layout of release 0.2.0
        return WorkerTask("sser_hpc.experiment.worker", "slurm_task")
    return WorkerTask("sser_hpc.execution.worker", "run_slurm_task")
