"""Detecting jobs that SLURM accepts but can never start.

SLURM queues a job that exceeds a limit, unless the site sets EnforcePartLimits or the QOS flag DenyOnLimit.
`sbatch --test-only` cannot detect these: it fails in the same way while nodes are drained.
"""

import re

from sser_hpc.cluster import slurm

# squeue's reasons for limits that waiting does not lift. Limits on a user's or group's total usage are not among them.
_PERMANENT_REASON_PATTERN = (
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|MaxMemPerLimit|(Account|QOS)NotAllowed"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|.* permitted to use this partition.*"
)
# These are also given while a partition of dynamic nodes has scaled to zero.
_NODE_REASONS = ("PartitionConfig", "PartitionNodeLimit", "BadConstraints")


def is_blocked(job: slurm.QueuedJob) -> bool:
    """Return whether `job` is pending for a reason that waiting does not lift.

    The reason of a job with several partitions refers to only one of them, so it is inconclusive.
    """
    is_conclusive = job.state == "PENDING" and len(job.partitions) == 1
    if not is_conclusive or not re.fullmatch(_PERMANENT_REASON_PATTERN, job.reason):
        return False
    if job.reason in _NODE_REASONS:
        size = slurm.get_partition_sizes(job.cluster).get(job.partitions[0])
        return size is None or size.node_count > 0
    return True


def _describe_excess_size(job: slurm.QueuedJob) -> str | None:
    """Return a description if `job` is larger than each of its partitions. A dependency hides this from its reason."""
    sizes = slurm.get_partition_sizes(job.cluster)
    descriptions = []
    for name in job.partitions:
        size = sizes.get(name)
        if (
            size is None
            or not size.node_count
            or (job.cpu_count <= size.cpu_count and job.node_count <= size.node_count)
        ):
            return None
        descriptions.append(f"partition `{name}` has {size.cpu_count} CPUs on {size.node_count} nodes")
    return f"it needs {job.cpu_count} CPUs on at least {job.node_count} nodes, and {', '.join(descriptions)}"


def find_blocking_cause(job_id: str, cluster: str | None) -> str | None:
    """Return why the job `job_id` of `cluster` can never start, or None if no cause is known."""
    job = next((job for job in slurm.list_queued_jobs(cluster) if job.job_id == job_id), None)
    if job is None or job.state != "PENDING":
        return None
    if excess_size := _describe_excess_size(job):
        return excess_size
    return f"it exceeds a limit of its partition, account or QOS ({job.reason})" if is_blocked(job) else None
