"""Rendering and submitting sbatch jobs for a resource request, through submitit."""

import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sser_hpc.cluster import admission, slurm
from sser_hpc.errors import UserError
from sser_hpc.files import compute_key
from sser_hpc.spec.resources import SiteConfig

TIME_LIMIT_SIGNAL_SECONDS = 20  # SLURM sends the signal up to 30 s earlier still
# Without --export, srun inherits the job's --export=NONE, and its tasks get none of the batch script's variables.
SRUN_OPTIONS = ("--export=ALL", "--kill-on-bad-exit=1")
_JOB_VARIABLE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_", "RAY_", "CUDA_VISIBLE_DEVICES")
_PRESERVED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# The launcher downloads encoders to the cache that these name. A site's SBATCH_EXPORT would hide them from jobs.
_FORWARDED_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")
# Prefixes of sbatch options for which an SBATCH_ variable is always removed.
_RESERVED_OPTIONS = (
    "array",
    "clusters",
    "cpus_per",
    "error",
    "gpus",
    "gres",
    "job_name",
    "mem_per",
    "no_requeue",
    "open_mode",
    "output",
    "time",
    "tres_per",
    "wait",
)


@dataclass(frozen=True)
class JobRequest:
    """The resources of a job array. `cpus`, `gpus` and `memory_gb` are per task."""

    cpus: int
    gpus: int
    memory_gb: float
    minutes: int
    array: int = 1  # independent jobs
    at_once: int | None = None  # the maximum number of those jobs that run concurrently
    ranks: int = 1  # cooperating tasks in each job
    spread: bool = False  # one task on each node

    def resolve_site(self, site: SiteConfig) -> SiteConfig:
        """Return `site` as it applies to this request."""
        return site.resolve_for_job(has_gpus=self.gpus > 0)


def _build_shell_setup(request: JobRequest, site: SiteConfig, code_directory: Path, log_directory: Path) -> list[str]:
    """Return the lines of the batch script before srun. They requeue the job, since a container may lack scontrol."""
    job = "${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}"
    requeue = f"scontrol requeue {job}"
    timeout_action = f'echo "The time limit is near, so this job requeues itself."; {requeue}'
    requeue_file = f'"${slurm.REQUEUE_FILE_VARIABLE}"'
    # Under MaxMemPerCPU, SLURM adds CPUs and lowers the memory per CPU. A step needs them all to get the job's memory.
    cpu_count = f"$((SLURM_CPUS_PER_TASK > {request.cpus} ? SLURM_CPUS_PER_TASK : {request.cpus}))"
    return [
        f"trap 'if ((${{SLURM_RESTART_COUNT:-0}} < {site.max_requeues})); then {timeout_action}; fi' USR2",
        f"export {slurm.REQUEUE_FILE_VARIABLE}={log_directory}/$SLURM_JOB_ID.requeue",
        f"trap 'if [[ -e {requeue_file} ]]; then rm {requeue_file}; {requeue}; fi' EXIT",
        "# In the background, since a trap cannot interrupt a foreground command.",
        f'srun() {{ command srun --cpus-per-task={cpu_count} "$@" & wait $! || wait $!; }}',
        *(f"export {name}={shlex.quote(os.environ[name])}" for name in _FORWARDED_VARIABLES if name in os.environ),
        *site.setup,
        # Python imports from the working directory first, so the job runs the code as it was at submission.
        f"cd {shlex.quote(str(code_directory))} || exit",
        "unset PYTHONSAFEPATH SLURM_CLUSTERS",
        "export OMP_NUM_THREADS=1",
    ]


def _build_sbatch_options(name: str, request: JobRequest, site: SiteConfig) -> dict[str, Any]:
    """Return the job's sbatch options by name. An empty string is an option that `site` unsets."""
    options: dict[str, Any] = {
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "ntasks": request.ranks,
        "requeue": True,
        "signal": f"B:USR2@{TIME_LIMIT_SIGNAL_SECONDS}",
    }
    typed_gpus = f"{site.gpu_type}:{request.gpus}" if site.gpu_type else request.gpus
    if request.gpus:
        options[site.gpu_style] = f"gpu:{typed_gpus}" if site.gpu_style == "gres" else typed_gpus
    if site.memory_style != "none":
        divisor = request.cpus if site.memory_style == "mem_per_cpu" else 1
        options[site.memory_style] = f"{math.ceil(1024 * request.memory_gb / divisor)}M"
    # A per-node request cannot be divided among an unknown number of tasks on the node.
    is_per_node = site.memory_style == "mem" or (request.gpus and site.gpu_style != "gpus_per_task")
    options["nodes"] = request.ranks if request.spread or is_per_node or request.ranks == 1 else f"1-{request.ranks}"
    if site.mail_user and name == "finish":
        options |= {"mail_user": site.mail_user, "mail_type": "END,FAIL"}
    options |= {key: True if value is None else value for key, value in site.sbatch_options.items()}
    options["clusters"] = slurm.select_cluster(site)
    return {key: value for key, value in options.items() if value is not None}


def format_job_name(name: str) -> str:
    """Return the SLURM job name for the `name` that `submit_job` is given."""
    return f"sser-{name}"


def _build_parameters(
    name: str,
    request: JobRequest,
    site: SiteConfig,
    code_directory: Path,
    log_directory: Path,
    dependencies: Sequence[str],
) -> dict[str, Any]:
    options = _build_sbatch_options(name, request, site)
    return {
        "job_name": format_job_name(name),
        "time": request.minutes,
        "cpus_per_task": request.cpus,
        "dependency": f"afterany:{':'.join(dependencies)}" if dependencies else None,
        "array_parallelism": request.at_once or request.array,
        "wckey": None,
        "stderr_to_stdout": True,
        "setup": _build_shell_setup(request, site, code_directory, log_directory),
        "srun_args": [*SRUN_OPTIONS, *site.srun],
        "additional_parameters": {key: value for key, value in options.items() if value != ""},
    }


def _build_python_command(request: JobRequest, site: SiteConfig) -> str:
    """Return the command of a task. CPUs that SLURM added for memory must not change its process or thread count."""
    return shlex.join(["env", f"SLURM_CPUS_PER_TASK={request.cpus}", *site.container, site.python or sys.executable])


def _get_safe_path(directory: Path) -> Path:
    """Return `directory`, or a symlink path if sbatch, srun or submitit could interpret a character such as `%`."""
    if re.fullmatch(r"[\w/.+-]+", str(directory), re.ASCII):
        return directory
    return Path.home() / ".cache" / "sser_hpc" / "links" / compute_key(str(directory))


def render_script(
    name: str,
    request: JobRequest,
    site: SiteConfig,
    code_directory: Path,
    log_directory: Path,
    dependencies: Sequence[str],
) -> str:
    """Return the sbatch script that `submit_job` would submit for the same arguments."""
    from submitit.slurm.slurm import _make_sbatch_string

    site = request.resolve_site(site)
    log_directory = _get_safe_path(log_directory)
    command = f"{_build_python_command(request, site)} -u -m submitit.core._submit {log_directory}"
    array_size = request.array if request.array > 1 else None
    return _make_sbatch_string(
        command,
        log_directory,
        map_count=array_size,
        **_build_parameters(name, request, site, code_directory, log_directory, dependencies),
    )


@contextmanager
def _clean_environment(option_names: Iterable[str]) -> Iterator[None]:
    """Temporarily remove an enclosing job's variables, and the SBATCH_ variables that would override `option_names`.

    submitit takes no environment for sbatch, so this changes `os.environ`. Only a launcher process submits jobs.
    """
    prefixes = (*_JOB_VARIABLE_PREFIXES, *(f"SBATCH_{name.upper()}" for name in (*_RESERVED_OPTIONS, *option_names)))
    removed_variables = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name.startswith(prefixes) and name not in _PRESERVED_VARIABLES
    }
    try:
        yield
    finally:
        os.environ.update(removed_variables)


def _describe_remedy(request: JobRequest) -> str:
    advice = "Check `resources` and the site profile; --dry-run shows the script."
    if request.ranks > 1 and not request.spread:
        advice += f" It has {request.ranks} tasks: a larger resources.train.clients_per_task gives fewer."
    if request.gpus:
        return f"{advice} On a cluster with no GPUs, add resources.train.gpus=0."
    return f"{advice} This job has no GPU, so it may need the profile's cpu_account, cpu_qos or cpu_sbatch."


def _cancel_if_blocked(name: str, request: JobRequest, job_id: str, cluster: str | None) -> None:
    """Cancel the job `job_id` and raise UserError if it can never start. A failed query is no evidence of that."""
    try:
        cause = None
        with suppress(UserError):
            cause = admission.find_blocking_cause(job_id, cluster)
        if cause:
            raise UserError(f"SLURM can never start the {name} job: {cause}.\n{_describe_remedy(request)}")
    except BaseException:  # also Ctrl-C: the caller never gets `job_id`
        with suppress(UserError):
            slurm.cancel_jobs([job_id], cluster)
        raise


def submit_job(
    name: str,
    request: JobRequest,
    site: SiteConfig,
    code_directory: Path,
    log_directory: Path,
    dependencies: Sequence[str],
    task: Callable[[int], None],
) -> str:
    """Submit a job array to `slurm.select_cluster(site)`, and return its job id.

    Raises UserError, and leaves no job in the queue, if SLURM refuses the job or can never start it.

    Args:
        name: The job name, without the prefix `sser-`.
        request: The resources and array size.
        site: The site profile.
        code_directory: The frozen code, which is the job's working directory.
        log_directory: The directory for logs and submitit's files.
        dependencies: The ids of jobs that must end first, in any state.
        task: Called in each job of the array with its index.
    """
    import submitit

    log_directory.mkdir(parents=True, exist_ok=True)
    safe_path = _get_safe_path(log_directory)
    if safe_path != log_directory:
        safe_path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            safe_path.symlink_to(log_directory)
    site = request.resolve_site(site)
    executor = submitit.SlurmExecutor(safe_path, python=_build_python_command(request, site))
    executor.update_parameters(**_build_parameters(name, request, site, code_directory, safe_path, dependencies))
    try:
        with _clean_environment(_build_sbatch_options(name, request, site)):
            jobs = executor.map_array(task, range(request.array))
    except submitit.core.utils.FailedJobError as error:
        reasons = "; ".join(re.findall(r"sbatch: (?:error: )?(.+)", str(error))) or str(error)
        raise UserError(f"SLURM refused the {name} job: {reasons}\n{_describe_remedy(request)}") from None
    job_id = jobs[0].job_id.partition("_")[0]
    _cancel_if_blocked(name, request, job_id, slurm.select_cluster(site))
    return job_id
