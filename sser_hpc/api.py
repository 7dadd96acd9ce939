"""The Python API. It may be called from any thread, and prints nothing: progress goes to the `sser_hpc` logger."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sser_hpc.cluster.memory import tune_memory
from sser_hpc.errors import UserError
from sser_hpc.execution import discovery, monitoring, reporting
from sser_hpc.execution.cancellation import cancel_experiment
from sser_hpc.execution.detached import Reply, call_detached
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY, SITE_VARIABLE, BackendChoice, LaunchRequest
from sser_hpc.execution.listing import ExperimentSummary, summarize_experiments
from sser_hpc.execution.model_selection import RunSelector, resolve_model
from sser_hpc.execution.monitoring import ExperimentStatus
from sser_hpc.files import expand_path
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import Results, load_results

if TYPE_CHECKING:
    from sser_hpc.inference.model import Model

PathLike = str | os.PathLike[str]
_logger = logging.getLogger("sser_hpc")
_logger.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Experiment:
    """A handle on the experiment in `directory`. It holds no other state, so any process may create one."""

    directory: Path

    def get_status(self) -> ExperimentStatus:
        """Return the state of the experiment and of each of its steps, and its resource usage once it has ended."""
        return monitoring.get_status(self.directory)

    def wait(
        self, timeout: float | None = None, on_progress: Callable[[ExperimentStatus], object] | None = None
    ) -> ExperimentStatus:
        """Block until the experiment has ended, and return its status, whether `done` or `failed`.

        Args:
            timeout: Seconds after which TimeoutError is raised. Neither that nor Ctrl-C cancels the experiment.
            on_progress: Called in this thread with the first status, and with each changed one.
        """

        def report_change(status: ExperimentStatus) -> None:
            _logger.info("%s: %s (%s)", self.directory.name, status.state, monitoring.format_step_counts(status.steps))
            if on_progress:
                on_progress(status)

        return monitoring.wait_for_experiment(self.directory, timeout, report_change)

    def cancel(self) -> bool:
        """End the experiment's jobs and return whether any was live. Launching it again resumes it."""
        return call_detached(_cancel_in_subprocess, self.directory)

    def load_results(self) -> Results:
        """Return the results of the latest launch. Raises UserError if it is still running, or wrote none."""
        if not reporting.has_current_results(self.directory) and self.get_status().state == "running":
            raise UserError(f"{self.directory} is still running, so it has no results. Call wait() first.")
        return load_results(self.directory)


def _cancel_in_subprocess(_: Reply, directory: Path) -> bool:
    return cancel_experiment(directory)


def _launch_in_subprocess(reply: Reply, request: LaunchRequest) -> tuple[Path, list[str]]:
    """Reply with the experiment's directory and warnings once it has started. A local launch then runs to its end."""
    from sser_hpc.execution.launcher import prepare_launch, run_launch

    tune_memory()
    prepared = prepare_launch(request)
    response = prepared.plan.directory, prepared.warnings

    def detach(submission: object) -> None:
        if submission is None:
            with (prepared.plan.logs / paths.LOCAL_LOG_FILE).open("ab") as log_file:
                os.dup2(log_file.fileno(), 2)  # stderr, so that a failure after the reply is logged
            reply(response)

    run_launch(prepared, wait=False, on_started=detach)
    return response


def _convert_to_json_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # a numpy, pandas or torch value
        return value.tolist()
    raise TypeError(f"{value!r} is not a number, string, path, None, list or dict")


def _format_overrides(overrides: Mapping[str, Any]) -> list[str]:
    """Return the KEY=VALUE arguments of the equivalent command, so that both name the same experiment."""
    if not isinstance(overrides, Mapping):
        raise UserError(f"overrides={overrides!r} is not a mapping, such as {{'hda.steps': 200}}.")
    arguments = []
    for key, value in overrides.items():
        try:
            arguments.append(f"{key}={json.dumps(value, ensure_ascii=False, default=_convert_to_json_value)}")
        except (TypeError, ValueError) as error:
            raise UserError(f"overrides[{key!r}]: {error}.") from None
    return arguments


def launch_experiment(
    spec: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    backend: str = "auto",
    output_directory: PathLike = DEFAULT_OUTPUT_DIRECTORY,
    site: PathLike | None = None,
) -> Experiment:
    """Start an experiment, or its unfinished steps, and return without waiting for it.

    The experiment runs in other processes, which write its results and report and outlive the calling process.

    Args:
        spec: A YAML spec file.
        overrides: Values by dotted key, such as `{"hda.steps": 200}`.
        backend: `local`, `slurm`, `allocation` (within the current job) or `auto` (SLURM where it is configured).
        output_directory: The directory that holds experiments and their cache.
        site: A site profile file. Default: $SSER_HPC_SITE.

    Raises:
        UserError: The spec, an override or a corpus is invalid, or SLURM refused a job.
    """
    if backend not in list(BackendChoice):
        raise UserError(f"backend={backend!r} is not one of: {', '.join(BackendChoice)}.")
    override_arguments = _format_overrides({} if overrides is None else overrides)
    site = site or os.environ.get(SITE_VARIABLE)
    request = LaunchRequest(
        spec_file=expand_path(spec),
        overrides=override_arguments,
        backend=BackendChoice(backend),
        output_directory=Path(output_directory),
        site_file=Path(site) if site else None,
        arguments=[os.fspath(spec), *override_arguments],
    )
    directory, warnings = call_detached(_launch_in_subprocess, request)
    _logger.info("Experiment: %s", directory)
    for warning in warnings:
        _logger.warning("%s", warning)
    return Experiment(directory)


def load_experiment(
    name_or_directory: PathLike, *, output_directory: PathLike = DEFAULT_OUTPUT_DIRECTORY
) -> Experiment:
    """Return a handle on an experiment that was launched earlier, from Python or by a command.

    Args:
        name_or_directory: The experiment's directory, or its name. Of several with that name, the latest is used.
        output_directory: The directory in which a name is looked up.
    """
    try:
        return Experiment(discovery.find_experiment(os.fspath(name_or_directory), Path(output_directory)))
    except UserError:
        raise UserError(
            f"`{name_or_directory}` is neither an experiment's directory nor the name of one in "
            f"output_directory={os.fspath(output_directory)!r}."
        ) from None


def list_experiments(output_directory: PathLike = DEFAULT_OUTPUT_DIRECTORY) -> list[ExperimentSummary]:
    """Return the state, launch time and best score of each experiment in `output_directory`. The latest is last."""
    return summarize_experiments(Path(output_directory))


def load(
    model: PathLike,
    device: str = "cpu",
    *,
    variant: str | None = None,
    seed: int | None = None,
    fold: int | None = None,
    output_directory: PathLike = DEFAULT_OUTPUT_DIRECTORY,
) -> "Model":
    """Load a trained model: `load("hda").predict("clip.wav").predicted`.

    Args:
        model: The directory of a model or a run, or the directory or name of an experiment with one best run.
        device: A torch device, such as `cuda`.
        variant: With `seed` and `fold`, selects one run of a grid. Give those that the grid varies.
        seed: The run's seed. Without it, a grid with `ensemble` gives the ensemble of its seeds.
        fold: The run's `data.fold`.
        output_directory: The directory in which a name is looked up.
    """
    from sser_hpc.inference.model import Model

    return Model(resolve_model(expand_path(model), Path(output_directory), RunSelector(variant, seed, fold)), device)
