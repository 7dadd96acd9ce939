"""The status of an experiment, and polling it until its launches end. Nothing here writes a file."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from sser_hpc.cluster import slurm
from sser_hpc.errors import UserError
from sser_hpc.execution import discovery, launch_state
from sser_hpc.execution.launch_state import StepState
from sser_hpc.execution.steps import finalize
from sser_hpc.planning.plan import Plan, load_plan
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import Results, read_results

if TYPE_CHECKING:
    from sser_hpc.workspace.usage import ExperimentUsage

_QUEUE_POLL_INTERVAL = 10  # seconds


@dataclass(frozen=True)
class ExperimentStatus:
    """The state of an experiment and of its steps."""

    directory: Path
    state: Literal["running", "done", "failed"]  # queued counts as running, and cancelled as failed
    job_ids: dict[str, str]  # of the latest launch's SLURM jobs, by stage
    steps: list[StepState]
    usage: "ExperimentUsage | None" = None  # None while it runs, or if no launch recorded any


@dataclass(frozen=True)
class LaunchProgress:
    """The result of one poll of a launch."""

    steps: list[StepState]
    queue_error: str | None  # why SLURM did not answer this poll


ProgressCallback = Callable[[LaunchProgress], None]


class _QueuePoller:
    """SLURM's queue, requested at most once in `_QUEUE_POLL_INTERVAL`. After an error the last reply is kept."""

    def __init__(self, launches: list[Path], entries: list[slurm.QueuedJob] | None = None) -> None:
        self._launches = launches  # whose clusters are queried
        self.entries = entries  # None until the first reply
        self._next_poll_time = -math.inf if entries is None else time.monotonic() + _QUEUE_POLL_INTERVAL

    def poll(self) -> str | None:
        """Update `entries` if they are due, and return the error message if that failed."""
        if time.monotonic() >= self._next_poll_time:
            try:
                self.entries = launch_state.query_queue(self._launches)
            except UserError as error:
                return str(error)
            self._next_poll_time = time.monotonic() + _QUEUE_POLL_INTERVAL
        return None


def _compute_poll_interval(steps: Sequence[StepState]) -> float:
    return 1 + len(steps) / 200


def count_step_states(steps: Sequence[StepState]) -> dict[str, str]:
    """Return a summary such as `2 done, 1 running` for each stage of `steps`."""
    summaries = {}
    for stage in dict.fromkeys(step.stage for step in steps):
        counts = Counter(step.state for step in steps if step.stage == stage)
        names = ("done", "pruned", "failed", "running", "waiting")
        summaries[stage] = ", ".join(f"{counts[name]} {name}" for name in names if counts[name])
    return summaries


def format_step_counts(steps: Sequence[StepState]) -> str:
    """Return `count_step_states(steps)` as one line."""
    return "; ".join(f"{stage}: {summary}" for stage, summary in count_step_states(steps).items())


def get_live_state(launch: Path, queue: list[slurm.QueuedJob]) -> Literal["running", "failed"]:
    """Return the state of an experiment whose latest live launch is `launch`, given SLURM's `queue`."""
    return "failed" if launch_state.is_launch_blocked(launch, queue) else "running"


def get_final_state(launches: Sequence[Path], stored_results: Results | None) -> Literal["done", "failed"]:
    """Return the state of an experiment with `stored_results`, once all of its `launches` have ended."""
    is_finalized = not launches or (launches[-1] / paths.FINISHED_MARKER).exists()
    return "done" if is_finalized and stored_results is not None and stored_results.succeeded else "failed"


def _build_status(directory: Path, launches: list[Path], queue: list[slurm.QueuedJob]) -> ExperimentStatus:
    live_launches = [launch for launch in launches if launch_state.is_launch_live(launch, queue)]
    job_ids: dict[str, str] = {}
    steps: list[StepState] = []
    if launches:
        launch = (live_launches or launches)[-1]
        job_ids = launch_state.read_job_ids(launch)
        steps = launch_state.get_step_states(load_plan(launch), queue, is_live=bool(live_launches))
    if live_launches:
        return ExperimentStatus(directory, get_live_state(live_launches[-1], queue), job_ids, steps)
    from sser_hpc.execution.usage_summary import summarize_usage

    state = get_final_state(launches, read_results(directory))
    return ExperimentStatus(directory, state, job_ids, steps, summarize_usage(launches))


def get_status(directory: Path) -> ExperimentStatus:
    """Return the status of the experiment in `directory`, from its files and at most one request to SLURM."""
    launches = discovery.list_launches(directory)
    _, queue = discovery.find_live_launches(launches)
    return _build_status(directory, launches, queue)


def watch_launch(
    plan: Plan, on_progress: ProgressCallback | None, wait_for_exit: Callable[[float], bool] | None = None
) -> None:
    """Call `on_progress` at each poll, until the launch of `plan` has ended.

    `wait_for_exit(timeout)` waits for a local process and returns whether it has exited. Without it, the launch's
    files and SLURM's queue decide, and a job that can never start raises UserError.
    """
    queue = _QueuePoller([plan.launch])
    needs_queue = wait_for_exit is None and plan.backend != "local"
    has_ended = False
    while not has_ended:
        queue_error = queue.poll() if needs_queue else None
        steps = []
        if on_progress:
            steps = launch_state.get_step_states(plan, queue.entries or [], is_live=True)
            on_progress(LaunchProgress(steps, queue_error))
        if wait_for_exit:
            has_ended = wait_for_exit(_compute_poll_interval(steps))
        else:
            launch_state.raise_if_blocked(plan.launch, queue.entries or [])
            time.sleep(_compute_poll_interval(steps))
            is_known = queue.entries is not None or not needs_queue
            has_ended = is_known and not launch_state.is_launch_live(plan.launch, queue.entries or [])


def watch_experiment(directory: Path, on_progress: ProgressCallback) -> None:
    """Call `on_progress` at each poll, until the latest live launch in `directory` has ended."""
    live_launches, _ = discovery.find_live_launches(discovery.list_launches(directory))
    if live_launches:
        watch_launch(load_plan(live_launches[-1]), on_progress)


def _is_active(launch: Path, queue: list[slurm.QueuedJob]) -> bool:
    """A launch that has written its results is no longer live, but is active until it has written its report too."""
    final_job_id = launch_state.read_job_ids(launch).get(finalize.JOB_NAME)
    launcher = launch_state.read_launcher(launch)
    is_launcher_alive = launcher.is_alive() if launcher else None
    if is_launcher_alive is not None and final_job_id is None:
        return is_launcher_alive
    if launch_state.is_launch_blocked(launch, queue):
        return False
    return launch_state.is_launch_live(launch, queue) or any(
        job.job_id == final_job_id for job in launch_state.select_launch_jobs(launch, queue)
    )


def wait_for_experiment(
    directory: Path, timeout: float | None, on_change: Callable[[ExperimentStatus], None]
) -> ExperimentStatus:
    """Return the status of the experiment in `directory` once its launches have ended and written their report.

    `on_change` gets the first status and each changed one. Raises TimeoutError after `timeout` seconds.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    launches = discovery.list_launches(directory)
    live_launches, entries = discovery.find_live_launches(launches)
    needs_queue = any(map(launch_state.read_job_ids, launches)) and (bool(live_launches) or slurm.is_configured())
    has_live_jobs = any(map(launch_state.read_job_ids, live_launches))
    queue = _QueuePoller(live_launches or launches[-1:], entries if has_live_jobs else None)
    previous_status = None
    while True:
        if needs_queue:
            queue.poll()
        is_active = any(_is_active(launch, queue.entries or []) for launch in launches)
        status = _build_status(directory, launches, queue.entries or [])
        if status != previous_status:
            on_change(status)
        previous_status = status
        if not is_active:
            return status
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError(f"{directory} has not ended within timeout={timeout} s. It continues to run.")
        time.sleep(min(_compute_poll_interval(status.steps), remaining_seconds))
