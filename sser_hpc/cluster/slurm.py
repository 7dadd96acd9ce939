"""SLURM queries, and cancelling and requeueing jobs. An accounting database is needed only to reach another cluster.

A `cluster` parameter is a cluster's name, or None for the cluster of this machine.
"""

import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sser_hpc.cluster import network
from sser_hpc.errors import UserError
from sser_hpc.spec.resources import SiteConfig

REQUEUE_FILE_VARIABLE = "SSER_HPC_REQUEUE_FILE"  # the batch script requeues its job if srun leaves this file
_COMMAND_TIMEOUT_SECONDS = 60
# Variables that would filter a command's output, or send it to another cluster.
_COMMAND_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SACCT_", "SLURM_CLUSTERS")


def _run_command(*command: str, cluster: str | None = None) -> str:
    if cluster and cluster != get_local_cluster():
        command = (command[0], f"--clusters={cluster}", *command[1:])
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_COMMAND_VARIABLE_PREFIXES)}
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_SECONDS, env=environment
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"SLURM's {command[0]} did not answer: {error}") from None
    if process.returncode:
        raise UserError(f"SLURM's {command[0]} failed: {(process.stderr or process.stdout).strip()[-300:]}")
    return process.stdout


def is_configured() -> bool:
    """Return whether this machine belongs to a cluster, whether or not its controller is up."""
    if os.environ.get("SLURM_CONF") or os.environ.get("SLURM_CONF_SERVER"):
        return True
    scontrol = shutil.which("scontrol")
    if not scontrol:
        return False
    directories = "/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", Path(scontrol).resolve().parents[1] / "etc"
    if any(Path(directory, "slurm.conf").exists() for directory in directories):
        return True
    # The configuration may be at a compiled-in path, or be served through DNS.
    process = subprocess.run([scontrol, "ping"], capture_output=True, text=True)
    return "Slurmctld(" in process.stdout


@cache
def _read_configuration(cluster: str | None) -> dict[str, str]:
    output = _run_command("scontrol", "show", "config", cluster=cluster)
    return dict(re.findall(r"^(\w+) *= (.*)$", output, re.MULTILINE))


def get_local_cluster() -> str | None:
    """Return the name of this machine's cluster."""
    return _read_configuration(None).get("ClusterName")


def select_cluster(site: SiteConfig) -> str | None:
    """Return the cluster that `site` or else sbatch's variables request, or None for this machine's.

    Dependencies cannot cross clusters, so a list selects one: this machine's if it is listed, or else the first.
    """
    candidates = site.sbatch_options.get("clusters"), *map(os.environ.get, ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"))
    names = re.findall(r"[^,\s]+", next(filter(None, candidates), "").lower())
    if not names or "all" in names or (is_configured() and get_local_cluster() in names):
        return None
    return names[0]


@dataclass(frozen=True)
class ClusterLimits:
    """A cluster's maximum array size and time limits."""

    max_array_size: int = 1001
    max_minutes_by_partition: dict[str | None, int] = field(
        default_factory=dict
    )  # the default partition is also under None

    def get_max_minutes(self, partitions: str | None) -> int | None:
        """Return the longest time limit of the comma-separated `partitions`, or None if one of them has no limit."""
        names = partitions.split(",") if partitions else [None]
        max_minutes = max(self.max_minutes_by_partition.get(name, math.inf) for name in names)
        return None if math.isinf(max_minutes) else int(max_minutes)


def _parse_minutes(text: str) -> int | None:
    """Convert the time limit `text`, [days-][hours:]minutes:seconds, to minutes. Return None for `infinite`."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", text)
    if match is None:
        return None
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3])


@cache
def get_limits(cluster: str | None = None) -> ClusterLimits:
    """Query the limits of `cluster`. Raises UserError if its controller is unreachable."""
    try:
        configuration = _read_configuration(cluster)
    except UserError as error:
        raise UserError(f"{error}\nNothing was started. To train on this machine, add --backend local.") from None
    minutes: dict[str | None, int] = {}
    for line in _run_command("sinfo", "--all", "--noheader", "--format=%P %l", cluster=cluster).splitlines():
        name, limit = line.split()
        if value := _parse_minutes(limit):
            minutes[name.rstrip("*")] = value
            if name.endswith("*"):
                minutes[None] = value
    return ClusterLimits(int(configuration.get("MaxArraySize", ClusterLimits.max_array_size)), minutes)


def get_partition_resources(cluster: str | None = None) -> dict[str, str]:
    """Return the generic resources, such as `gpu:2`, of each partition of `cluster`."""
    resources_by_partition: dict[str, str] = {}
    for line in _run_command("sinfo", "--all", "--noheader", "--format=%R %G", cluster=cluster).splitlines():
        name, _, resources = line.partition(" ")
        resources_by_partition[name] = f"{resources_by_partition.get(name, '')} {resources}"
    return resources_by_partition


@dataclass(frozen=True)
class PartitionSize:
    """The totals of a partition, including its nodes that are down."""

    cpu_count: int
    node_count: int
    is_default: bool = False


def get_partition_sizes(cluster: str | None = None) -> dict[str, PartitionSize]:
    """Return the size of each partition of `cluster`, by name."""
    output = _run_command("scontrol", "--all", "--oneliner", "show", "partition", cluster=cluster)
    rows = re.findall(r"^PartitionName=(\S+) (.*) TotalCPUs=(\d+) TotalNodes=(\d+)", output, re.MULTILINE)
    return {
        name: PartitionSize(int(cpu_count), int(node_count), "Default=YES" in fields.split())
        for name, fields, cpu_count, node_count in rows
    }


@dataclass(frozen=True)
class QueuedJob:
    """A row of squeue's output."""

    job_id: str  # the same for all tasks of an array
    state: str
    reason: str
    partitions: tuple[str, ...] = ()
    cpu_count: int = 0
    node_count: int = 0
    cluster: str | None = None  # as passed to `list_queued_jobs`. A job id is unique only within a cluster.


def list_queued_jobs(cluster: str | None = None) -> list[QueuedJob]:
    """Return this user's jobs and array tasks on `cluster` that have not ended."""
    options = f"--user={os.getuid()}", "--all", "--noheader", "--array", "--format=%F|%T|%P|%C|%D|%r"
    output = _run_command("squeue", *options, cluster=cluster)
    rows = (line.split("|", 5) for line in output.splitlines())
    return [
        QueuedJob(job_id, state, reason, tuple(partitions.split(",")), int(cpu_count), int(node_count), cluster)
        for job_id, state, partitions, cpu_count, node_count, reason in rows
    ]


def get_final_states(job_ids: Sequence[str], cluster: str | None = None) -> dict[str, str]:
    """Return the states of `job_ids`, such as TIMEOUT, by `job` or `job_task`. Empty without accounting."""
    try:
        output = _run_command(
            "sacct", f"--jobs={','.join(job_ids)}", "--noheader", "--parsable2", "--format=JobID,State", cluster=cluster
        )
    except UserError:
        return {}
    states: dict[str, str] = {}
    for line in output.splitlines():
        job, _, state = line.partition("|")
        job, _, step = job.partition(".")
        # Running out of memory is often recorded only on the step.
        if state and (not step or state == "OUT_OF_MEMORY"):
            states[job] = state.split()[0]
    return states


def get_allocated_task_count() -> int:
    """Return the task count of the current job. Raises UserError outside a job."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("--backend allocation works only inside a SLURM job, such as `sbatch slurm/federated.sh`.")
    return int(os.environ.get("SLURM_NTASKS", 1))


def cancel_jobs(job_ids: Sequence[str], cluster: str | None = None) -> None:
    """Cancel the jobs `job_ids` of `cluster`."""
    _run_command("scancel", *job_ids, cluster=cluster)


def cancel_jobs_by_name(job_name: str, cluster: str | None = None) -> None:
    """Cancel this user's jobs on `cluster` that are named `job_name`."""
    _run_command("scancel", f"--user={os.getuid()}", f"--name={job_name}", cluster=cluster)


def get_current_job_id() -> str | None:
    """Return the current job's id, as `job_task` in an array, or None outside a job."""
    if array_job_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_job_id}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def requeue_current_job() -> None:
    """Requeue the current job or array task. The caller must then exit. Raises UserError if that is impossible.

    A container may have no working scontrol. The batch script then requeues the job, once its tasks have exited.
    """
    job_id = get_current_job_id()
    if job_id is None:
        raise UserError("This process cannot be requeued: it is not in a SLURM job.")
    try:
        _run_command("scontrol", "requeue", job_id)
    except UserError:
        if REQUEUE_FILE_VARIABLE not in os.environ:
            raise
        Path(os.environ[REQUEUE_FILE_VARIABLE]).touch()


def _read_node_addresses() -> dict[str, str]:
    """Return the NodeAddr, often a host name, of each of this step's nodes by name. Empty if scontrol fails."""
    try:
        output = _run_command("scontrol", "--all", "--oneliner", "show", "node", os.environ["SLURM_STEP_NODELIST"])
    except UserError:  # a container may have no scontrol
        return {}
    return dict(re.findall(r"^NodeName=(\S+) .*?\bNodeAddr=(\S+)", output, re.MULTILINE))


@cache
def get_node_address(interface: str | None) -> str:
    """Return the IP address at which the step's other nodes reach this one: on `interface`, or on SLURM's network.

    A single-node step uses loopback. Raises UserError if there is no such address.
    """
    if int(os.environ.get("SLURM_STEP_NUM_NODES", 1)) == 1:
        return network.LOOPBACK_ADDRESS
    if interface:
        return network.get_interface_address(interface)
    from submitit.slurm.slurm import SlurmJobEnvironment

    node_name = os.environ["SLURMD_NODENAME"]
    node_addresses = _read_node_addresses()
    if node_addresses and all(map(network.is_loopback, node_addresses.values())):  # the nodes share one host
        return network.LOOPBACK_ADDRESS
    # A node's own name may resolve to loopback, so the routes to srun's host and to the other nodes are tried too.
    destinations = [node_addresses.get(node_name), os.environ.get("SLURM_LAUNCH_NODE_IPADDR")]
    destinations += node_addresses.values() or SlurmJobEnvironment().hostnames
    address = network.find_source_address(filter(None, destinations))
    if address is None:
        raise UserError(
            f"Node {node_name} has no IPv4 route to the nodes {os.environ['SLURM_STEP_NODELIST']} except loopback. "
            "Set `interface` in the site profile."
        )
    return address
