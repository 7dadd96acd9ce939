"""Finding the model of a grid's run by its variant, seed and fold."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sser_hpc.errors import UserError
from sser_hpc.execution import discovery, reporting
from sser_hpc.files import compute_key
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import EnsembleResult, Results, RunResult

_MAX_LISTED_CHOICES = 12


@dataclass(frozen=True)
class RunSelector:
    """The values that a run must have. None matches any value."""

    variant: str | None = None
    seed: int | None = None
    fold: int | None = None

    def get_criteria(self) -> dict[str, Any]:
        """Return the values that are not None, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def _get_selector(results: Results, entry: RunResult | EnsembleResult) -> RunSelector:
    """Return the values of `entry`. An ensemble has no seed, and a run without cross-validation has no fold."""

    def get_value(key: str) -> Any:
        return entry.params[key] if key in entry.params else results.provenance.get_spec_value(key)

    seed = get_value("seed") if isinstance(entry, RunResult) else None
    return RunSelector(entry.variant, seed, get_value("data.fold") if get_value("data.folds") else None)


def _join_choices(choices: list[str], separator: str) -> str:
    suffix = [f"and {len(choices) - _MAX_LISTED_CHOICES} more"] if len(choices) > _MAX_LISTED_CHOICES else []
    return separator.join([*choices[:_MAX_LISTED_CHOICES], *suffix])


def _describe_values(selectors: list[RunSelector], min_value_count: int) -> str:
    """List the values in `selectors` of each name that has at least `min_value_count` distinct ones."""
    descriptions = []
    for name in asdict(RunSelector()):
        values = list(dict.fromkeys(repr(getattr(item, name)) for item in selectors if name in item.get_criteria()))
        if len(values) >= min_value_count:
            descriptions.append(f"{name}: {_join_choices(values, ', ')}")
    return "; ".join(descriptions)


def _select_model(directory: Path, selector: RunSelector) -> Path:
    results = reporting.load_partial_results(directory)
    criteria = selector.get_criteria()
    description = ", ".join(f"{name}={value!r}" for name, value in criteria.items())
    if results.selection:
        raise UserError(f"{description} selects a run of a grid, and {directory} is a sweep. Give a trial's directory.")

    def is_match(entry: RunResult | EnsembleResult) -> bool:
        return criteria.items() <= _get_selector(results, entry).get_criteria().items()

    ensembles = [ensemble for ensemble in results.ensembles or [] if is_match(ensemble)]
    runs = [run for run in results.runs if is_match(run)]
    groups = {compute_key(run.variant, {**run.params, "seed": None}) for run in runs}
    if len(ensembles) == len(groups) == 1:
        return directory / ensembles[0].model
    if not runs:
        choices = _describe_values([_get_selector(results, run) for run in results.runs], min_value_count=1)
        raise UserError(f"{directory} has no run with {description}. Its runs have {choices or 'no such values'}.")
    if len(runs) > 1:
        message = f"{directory} has {len(runs)} runs with {description}."
        choices = _describe_values([_get_selector(results, run) for run in runs], min_value_count=2)
        if choices:
            raise UserError(f"{message} Also select by {choices}.")
        run_list = _join_choices([f"{directory / run.id} ({run.label})" for run in runs], "\n  ")
        raise UserError(f"{message} Give the directory of one:\n  {run_list}")
    [run] = runs
    if run.model is None:
        raise UserError(f"The run with {description} in {directory} has no model: {run.error or 'it is unfinished.'}")
    return directory / run.model


def resolve_model(path: Path, output_directory: Path, selector: RunSelector) -> Path:
    """Return the path to load for `path`, which may be the name of an experiment in `output_directory`.

    If `selector` has a value, `path` must identify an experiment. Without a seed it selects a matching ensemble.
    """
    path = discovery.resolve_model_path(path, output_directory)
    if not selector.get_criteria():
        return path
    if not (path / paths.SPEC_FILE).exists():
        raise UserError(f"A variant, seed or fold selects a run of an experiment, and {path} is not an experiment.")
    return _select_model(path.resolve(), selector)
