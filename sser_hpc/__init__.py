"""Speech emotion recognition experiments on SLURM clusters, from one YAML file."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sser_hpc.api import (
        Experiment,
        ExperimentStatus,
        ExperimentSummary,
        launch_experiment,
        list_experiments,
        load,
        load_experiment,
    )

__version__ = "0.3.0"
__all__ = [
    "Experiment",
    "ExperimentStatus",
    "ExperimentSummary",
    "launch_experiment",
    "list_experiments",
    "load",
    "load_experiment",
]


def __getattr__(name: str) -> Any:
    """Import the API at first use: a module-level import would slow every command and enter every cache key."""
    if name in __all__:
        return getattr(importlib.import_module("sser_hpc.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
