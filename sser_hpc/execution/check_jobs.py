"""Submitting the jobs of `doctor --submit`, waiting for them, and collecting their results."""

import os
import secrets
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sser_hpc.cluster import admission, sbatch, slurm
from sser_hpc.cluster.machine import wait_until
from sser_hpc.cluster.sbatch import JobRequest
from sser_hpc.errors import UserError
from sser_hpc.execution.diagnostics import CheckResult
from sser_hpc.execution.node_checks import MARKER_FILE, NodeCheckTask, SharedPaths, is_encoder_cached, read_shared_json
from sser_hpc.files import expand_path
from sser_hpc.planning import code_snapshot
from sser_hpc.planning.job_packing import apply_time_limits
from sser_hpc.planning.planner import get_cache_directory
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.workspace import paths

_CPU_REQUEST = JobRequest(cpus=1, gpus=0, memory_gb=2, minutes=10)
_GPU_REQUEST = JobRequest(cpus=1, gpus=1, memory_gb=4, minutes=10)
_MAX_POLL_SECONDS = 10
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class _CheckJob:
    """One job, and what is known of its state."""

    label: str
    request: JobRequest
    task: NodeCheckTask
    job_id: str | None = None
    queue_entry: slurm.QueuedJob | None = None  # from the last query that listed it
    has_ended: bool = False
    failure: str | None = None  # why it was refused or cancelled


@dataclass
class _SignalState:
    """The termination signals that have arrived."""

    signal_numbers: list[int] = field(default_factory=list)

    def raise_if_signalled(self) -> None:
        if self.signal_numbers:
            raise KeyboardInterrupt


@contextmanager
def _defer_signals() -> Iterator[_SignalState]:
    """Record termination signals, since an exception during sbatch could precede the submission that it completes."""
    state = _SignalState()
    previous_handlers = {number: signal.getsignal(number) for number in _TERMINATION_SIGNALS}
    for number, handler in previous_handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, lambda received_number, _: state.signal_numbers.append(received_number))
    try:
        yield state
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _create_marked_directory(parent: Path, name: str, stack: ExitStack) -> Path:
    """Create `parent`/`name` with a marker file. `stack` deletes it."""
    directory = parent / name
    directory.mkdir(mode=0o700, parents=True)
    stack.callback(shutil.rmtree, directory, ignore_errors=True)
    (directory / MARKER_FILE).touch()
    return directory


def _create_shared_paths(output_directory: Path, site: SiteConfig, name: str, stack: ExitStack) -> SharedPaths:
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = (
        (path.parents[1].name.removeprefix("models--").replace("--", "/"), path.name)
        for path in sorted(Path(HF_HUB_CACHE).glob("models--*/snapshots/*"))
    )
    encoders = tuple(snapshot for snapshot in snapshots if is_encoder_cached(*snapshot))
    return SharedPaths(
        _create_marked_directory(output_directory, f".{name}-workspace", stack),
        _create_marked_directory(get_cache_directory(output_directory, site), f".{name}-cache", stack),
        None if encoders else _create_marked_directory(Path(HF_HUB_CACHE), f".{name}-encoders", stack),
        encoders,
    )


def _has_single_node(site: SiteConfig, cluster: str | None) -> bool:
    """Return whether each partition that the resolved `site` may submit to has only one node."""
    partitions = site.sbatch_options.get("partition") or site.partition
    if partitions is None:
        partitions = os.environ.get("SBATCH_PARTITION")
    sizes = slurm.get_partition_sizes(cluster)
    names = partitions.split(",") if partitions else [name for name, size in sizes.items() if size.is_default]
    return bool(names) and all(name in sizes and sizes[name].node_count == 1 for name in names)


def _select_requests(site: SiteConfig, cluster: str | None, use_gpus: bool) -> tuple[dict[str, JobRequest], list[str]]:
    """Return the request of each kind of job by label, and the reasons for which others are skipped."""
    requests = {"CPU job": _CPU_REQUEST}
    skip_reasons = []
    if not use_gpus:
        skip_reasons.append("GPU jobs (--no-gpu)")
    elif any("gpu" in resources for resources in slurm.get_partition_resources(cluster).values()):
        requests["GPU job"] = _GPU_REQUEST
    else:
        skip_reasons.append("GPU jobs (the cluster has no GPUs)")
    multi_node_labels = list(requests)
    if "GPU job" in requests and _CPU_REQUEST.resolve_site(site) == site:
        multi_node_labels.remove("CPU job")  # it would have the GPU job's partition and interface
    for label in multi_node_labels:
        if _has_single_node(requests[label].resolve_site(site), cluster):
            skip_reasons.append(f"the two-node {label} (its partition has one node)")
        else:
            requests[f"two-node {label}"] = replace(requests[label], ranks=2, spread=True)
    limits = slurm.get_limits(cluster)
    return {label: apply_time_limits(request, site, limits) for label, request in requests.items()}, skip_reasons


class _JobRunner:
    """Runs `jobs` for `site` under one SLURM job name, with the package in `code_directory`."""

    def __init__(self, jobs: list[_CheckJob], name: str, site: SiteConfig, code_directory: Path) -> None:
        self._jobs = jobs
        self._name = name
        self._site = site.model_copy(update={"max_requeues": 0})
        self._cluster = slurm.select_cluster(site)
        self._code_directory = code_directory

    def _list_active_jobs(self) -> list[_CheckJob]:
        return [job for job in self._jobs if job.job_id and not job.has_ended]

    def _update_states(self, queue: list[slurm.QueuedJob]) -> None:
        entries = {entry.job_id: entry for entry in queue}
        for job in self._list_active_jobs():
            entry = entries.get(job.job_id or "")
            job.has_ended = entry is None
            job.queue_entry = entry or job.queue_entry
            if entry and admission.is_blocked(entry):
                job.failure = f"SLURM can never start job {entry.job_id} ({entry.reason})."
                slurm.cancel_jobs([entry.job_id], self._cluster)

    def _submit_jobs(self, queued_job_count: int, signals: _SignalState) -> None:
        """Submit the remaining jobs, as far as the site's max_submit_jobs allows beside `queued_job_count` others."""
        for job in self._jobs:
            if job.job_id or job.has_ended:
                continue
            if self._site.max_submit_jobs and queued_job_count >= self._site.max_submit_jobs:
                return
            signals.raise_if_signalled()
            try:
                job.job_id = sbatch.submit_job(
                    self._name, job.request, self._site, self._code_directory, job.task.directory, (), job.task
                )
                queued_job_count += 1
            except UserError as error:
                job.failure = " ".join(str(error).splitlines())
                job.has_ended = True

    def _poll_until_ended(self, timeout: float, signals: _SignalState) -> None:
        start_time = time.monotonic()
        while True:
            with suppress(UserError):  # a busy controller may answer the next query
                queue = slurm.list_queued_jobs(self._cluster)
                self._update_states(queue)
                self._submit_jobs(len(queue), signals)
            signals.raise_if_signalled()
            elapsed_seconds = time.monotonic() - start_time
            if all(job.has_ended for job in self._jobs) or elapsed_seconds >= timeout:
                return
            poll_seconds = min(1 + elapsed_seconds / 10, _MAX_POLL_SECONDS, timeout - elapsed_seconds)
            wait_until(lambda: signals.signal_numbers, poll_seconds)

    def _cancel_remaining_jobs(self) -> None:
        """Cancel by id, and by name too: an interrupted sbatch may have submitted a job without printing its id."""
        for number in _TERMINATION_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # scancel inherits this, so a second Ctrl-C does not stop it
        job_name = sbatch.format_job_name(self._name)
        try:
            slurm.cancel_jobs_by_name(job_name, self._cluster)
            if job_ids := [job.job_id for job in self._list_active_jobs() if job.job_id]:
                slurm.cancel_jobs(job_ids, self._cluster)
        except UserError as error:
            raise UserError(f"{error}\nJobs may remain. Cancel them: scancel --name={job_name}") from None

    def run_jobs(self, timeout: float, signals: _SignalState) -> None:
        """Return once the jobs have ended, or after `timeout` seconds. Any that remain are cancelled."""
        try:
            self._poll_until_ended(timeout, signals)
        finally:
            self._cancel_remaining_jobs()


def _describe_incomplete_job(job: _CheckJob, timeout: float) -> str:
    """Return why `job` stored only some of its results, or none."""
    if job.failure:
        return job.failure
    if job.job_id is None:
        return f"it was not submitted within --timeout={timeout:g} s: the queue is at max_submit_jobs, or unreadable."
    if not job.has_ended:
        state = f" It was {job.queue_entry.state} ({job.queue_entry.reason})." if job.queue_entry else ""
        return f"job {job.job_id} did not end within --timeout={timeout:g} s, and was cancelled.{state}"
    log_files = sorted(job.task.directory.glob("*.out"))
    if not log_files:
        return (
            f"job {job.job_id} ended without a log. Unless it was cancelled, its node cannot write to "
            f"{job.task.directory}: put --out on a shared file system."
        )
    lines = [line for file in log_files for line in file.read_text(errors="replace").splitlines() if line.strip()]
    # srun reports only the exit status, after the cause. submitit logs its progress.
    causes = [line for line in lines if not line.startswith(("srun:", "submitit INFO"))] or lines
    return f"job {job.job_id} ended before its checks did. {log_files[0]} ends: {' | '.join(causes[-2:]):.400}"


def _collect_results(job: _CheckJob, timeout: float) -> list[CheckResult]:
    ranks = range(job.request.ranks)
    results = [
        CheckResult(**{**fields, "name": f"{job.label}, {fields['name']}"})
        for rank in ranks
        for fields in read_shared_json(job.task.get_result_file(rank)) or []
    ]
    if len(results) < sum(len(job.task.build_checks(rank)) for rank in ranks):
        results.append(CheckResult(job.label, False, _describe_incomplete_job(job, timeout)))
    return results


def run_check_jobs(
    output_directory: Path, site: SiteConfig, *, use_gpus: bool, timeout: float, on_started: Callable[[str], None]
) -> list[CheckResult]:
    """Submit one job of each kind as a launch would, and return their checks' results. Call it on the main thread.

    No job is left in the queue. Logs are kept only if a check fails. Raises KeyboardInterrupt on SIGINT, SIGTERM or
    SIGHUP, and UserError if there is no cluster.

    Args:
        output_directory: The workspace.
        site: The site profile.
        use_gpus: Whether to submit jobs with a GPU, if the cluster has any.
        timeout: The seconds to wait for all jobs, including their time in the queue.
        on_started: Called with a description of the jobs, before the first is submitted.
    """
    if not slurm.is_configured():
        raise UserError("--submit needs SLURM, which is not configured on this machine.")
    os.umask(0o077)
    output_directory = expand_path(output_directory).resolve()
    requests, skip_reasons = _select_requests(site, slurm.select_cluster(site), use_gpus)
    name = f"doctor-{secrets.token_hex(4)}"
    log_directory = output_directory / f".{name}"
    with _defer_signals() as signals, ExitStack() as stack, ExitStack() as log_cleanup:
        shared_paths = _create_shared_paths(output_directory, site, name, stack)
        code_directory = shared_paths.workspace_directory / paths.CODE_DIRECTORY
        code_snapshot.write_snapshot(code_directory, {})
        log_cleanup.callback(shutil.rmtree, log_directory, ignore_errors=True)
        jobs = []
        for label, request in requests.items():
            directory = log_directory / label.lower().replace(" ", "-")
            directory.mkdir(parents=True)
            interface = request.resolve_site(site).interface
            task = NodeCheckTask(directory, shared_paths, request.gpus > 0, request.ranks, interface)
            jobs.append(_CheckJob(label, request, task))
        skipped = f" Skipping {' and '.join(skip_reasons)}." if skip_reasons else ""
        on_started(f"Submitting a {', a '.join(requests)}, and waiting up to {timeout:g} s.{skipped}")
        _JobRunner(jobs, name, site, code_directory).run_jobs(timeout, signals)
        results = [result for job in jobs for result in _collect_results(job, timeout)]
        if not all(result.has_passed for result in results) and any(log_directory.glob("*/*.out")):
            log_cleanup.pop_all()
    return results
