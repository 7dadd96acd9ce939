"""A private Ray cluster within the job's allocation, with its own ports and token and no external connections."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sser_hpc.cluster.machine import TaskGroup, wait_until
from sser_hpc.errors import ConnectionLostError, UserError
from sser_hpc.files import write_bytes

_START_TIMEOUT_SECONDS = 300


def _set_ray_environment(group: TaskGroup) -> None:
    """Set the variables that isolate the cluster of `group`. Ray reads them when it is imported."""
    for name in "RAY_ADDRESS", "RAY_AUTH_TOKEN":
        os.environ.pop(name, None)
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(group.directory / "token"),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",  # otherwise `ray start` still sends a report that reporting is disabled
        RAY_DEDUP_LOGS="0",
        RAY_COLOR_PREFIX="0",
        # Otherwise Ray looks for its address, even when given one, by connecting a socket to a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_CHDIR_TO_TRIAL_DIR="0",
        RAY_enable_worker_prestart="0",  # Tune starts its own
        RAY_worker_niceness="0",  # at the default niceness, other processes on the node starve the trials
        RAY_memory_monitor_refresh_ms="0",  # the monitor measures the entire node, and not the job's allocation
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
    )


def _get_log_file(group: TaskGroup) -> Path:
    return group.directory / f"ray-{group.rank}.log"


@contextmanager
def _start_node(
    group: TaskGroup, cpu_count: int, gpu_count: int, *role_arguments: str
) -> Iterator[tuple[subprocess.Popen, Path]]:
    """Run `ray start` with `role_arguments` until the block exits. Yield its process and scratch directory."""
    # Socket paths must be short, and SLURM's TMPDIR often is not.
    with tempfile.TemporaryDirectory(prefix="sser-", dir="/tmp", ignore_cleanup_errors=True) as scratch_directory:
        # Ray queries cloud metadata servers, unless this file is in its home directory.
        Path(scratch_directory, "ray_bootstrap_config.yaml").write_text("{}")
        # The working directory holds the frozen code. User site-packages must stay importable with HOME changed.
        python_path = os.pathsep.join([".", *(path for path in sys.path if path and os.pathsep not in path)])
        arguments = [
            *role_arguments,
            f"--node-ip-address={group.address}",
            f"--num-cpus={cpu_count}",
            f"--num-gpus={gpu_count}",
            f"--object-store-memory={80 * 2**20}",  # trials pass paths, not arrays
            f"--temp-dir={scratch_directory}",
            *(f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")),
            "--disable-usage-stats",
            "--block",
        ]
        with _get_log_file(group).open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "sser_hpc.cluster.ray_node", "start", *arguments],
                env={**os.environ, "HOME": scratch_directory, "PYTHONPATH": python_path},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process, Path(scratch_directory)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _describe_node_failure(group: TaskGroup) -> str:
    return f"Ray failed to start or exited unexpectedly. See {_get_log_file(group)}."


@contextmanager
def _exit_on_node_failure(
    group: TaskGroup,
    head_process: subprocess.Popen,
    on_head_failure: Callable[[str], None],
    on_lost_node: Callable[[str], None],
) -> Iterator[None]:
    """Call a handler and exit if a node dies. Tune would wait for it indefinitely, and hold the allocation."""
    import ray

    stopped = threading.Event()
    head_id = ray.get_runtime_context().get_node_id()

    def watch_nodes() -> None:
        while not stopped.wait(2):
            has_head_exited = head_process.poll() is not None
            dead_nodes = [] if has_head_exited else [node for node in ray.nodes() if not node["Alive"]]
            if has_head_exited or any(node["NodeID"] == head_id for node in dead_nodes):
                on_head_failure(f"{_describe_node_failure(group)} Relaunch to resume.")
                os._exit(1)
            if dead_nodes:
                node = dead_nodes[0]
                on_lost_node(f"Ray lost the connection to {node['NodeManagerHostname']} ({node['NodeManagerAddress']})")
                os._exit(1)

    watcher = threading.Thread(target=watch_nodes, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stopped.set()
        watcher.join()


@contextmanager
def start_ray_head(
    group: TaskGroup,
    cpu_count: int,
    gpu_count: int,
    *,
    on_head_failure: Callable[[str], None],
    on_lost_node: Callable[[str], None],
) -> Iterator[Path]:
    """Start and connect to the head node, wait for the other nodes of `group`, and yield a local scratch directory.

    The node offers `cpu_count` CPUs and `gpu_count` GPUs. If it dies, `on_head_failure` is called with the cause, and
    if another node dies or becomes unreachable, `on_lost_node`. This process then exits.
    """
    write_bytes(group.directory / "token", secrets.token_hex(32).encode())
    _set_ray_environment(group)
    head_arguments = "--head", "--port=0", "--include-dashboard=false", "--no-monitor"
    with _start_node(group, cpu_count, gpu_count, *head_arguments) as (process, scratch_directory):
        import ray.tune  # overlaps with the start of the daemons

        address_file = scratch_directory / "ray_current_cluster"
        wait_until(
            lambda: process.poll() is not None or (address_file.exists() and address_file.read_text()),
            _START_TIMEOUT_SECONDS,
        )
        if not address_file.exists():
            raise UserError(_describe_node_failure(group))
        write_bytes(group.directory / "address", address_file.read_bytes())
        try:
            ray.init(
                address_file.read_text().strip(),
                logging_level=logging.ERROR,
                _node_ip_address=group.address,
                _temp_dir=str(scratch_directory),
            )
            if not wait_until(lambda: len(ray.nodes()) >= group.size, _START_TIMEOUT_SECONDS):
                raise UserError(f"Only {len(ray.nodes())} of {group.size} nodes joined Ray. See {group.directory}.")
            (group.directory / "started").touch()
            with _exit_on_node_failure(group, process, on_head_failure, on_lost_node):
                yield scratch_directory
        finally:
            (group.directory / "ended").touch()
            ray.shutdown()


def join_ray_cluster(group: TaskGroup, cpu_count: int, gpu_count: int) -> None:
    """Run a worker node with `cpu_count` CPUs and `gpu_count` GPUs until the head node of `group` shuts down.

    Raises UserError if the node fails to start, and ConnectionLostError if it exits later: the head then handles that.
    """
    address_file = group.directory / "address"
    shutdown_marker = group.directory / "ended"
    wait_until(address_file.exists)
    _set_ray_environment(group)
    with _start_node(group, cpu_count, gpu_count, f"--address={address_file.read_text().strip()}") as (process, _):
        wait_until(lambda: shutdown_marker.exists() or process.poll() is not None)
        if shutdown_marker.exists():
            return
        if (group.directory / "started").exists():
            raise ConnectionLostError(_describe_node_failure(group), peer_rank=0)
        raise UserError(_describe_node_failure(group))
