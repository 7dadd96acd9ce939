"""Finding experiments and their launches under an output directory."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sser_hpc.cluster import slurm
from sser_hpc.errors import UserError
from sser_hpc.execution import launch_state
from sser_hpc.files import expand_path
from sser_hpc.workspace import paths


def _sort_by_modification_time(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda file: file.stat().st_mtime)


def list_experiments(output_directory: Path) -> list[Path]:
    """Return the experiment directories in `output_directory`, least recently launched first."""
    spec_files = expand_path(output_directory).resolve().glob(f"*/{paths.SPEC_FILE}")
    return [file.parent for file in _sort_by_modification_time(spec_files)]


def find_experiment(name_or_directory: str | None, output_directory: Path) -> Path:
    """Return the experiment directory that `name_or_directory` identifies.

    A name selects the latest experiment in `output_directory` with that name, or else with that prefix. An empty name
    or None selects the latest of all.
    """
    if name_or_directory and (expand_path(name_or_directory) / paths.SPEC_FILE).exists():
        return expand_path(name_or_directory).resolve()
    name = name_or_directory or ""
    prefix_matches = [directory for directory in list_experiments(output_directory) if directory.name.startswith(name)]
    if not prefix_matches:
        description = f"experiment `{name}`" if name else "experiment"
        raise UserError(f"There is no {description} in {output_directory}. Use --out to search another directory.")
    exact_matches = [
        directory for directory in prefix_matches if directory.name.rpartition("-")[0] == name_or_directory
    ]
    return (exact_matches or prefix_matches)[-1]


def resolve_model_path(path: Path, output_directory: Path) -> Path:
    """Return `path`, or the experiment in `output_directory` of that name if there is no such file or directory."""
    if len(path.parts) == 1 and not path.exists():
        with suppress(UserError):
            return find_experiment(path.name, output_directory)
    return path


def list_launches(experiment_directory: Path) -> list[Path]:
    """Return the launch directories of `experiment_directory`, oldest first."""
    plan_files = experiment_directory.glob(f"{paths.LAUNCHES_DIRECTORY}/*/{paths.PLAN_FILE}")
    return [file.parent for file in _sort_by_modification_time(plan_files)]


def find_live_launches(launches: list[Path]) -> tuple[list[Path], list[slurm.QueuedJob]]:
    """Return those of `launches` that have not ended, and the queue. Each cluster is queried at most once."""
    unfinished = [launch for launch in launches if not (launch / paths.FINISHED_MARKER).exists()]
    queue = launch_state.query_queue(unfinished)
    return [launch for launch in unfinished if launch_state.is_launch_live(launch, queue)], queue
