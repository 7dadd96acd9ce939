"""The checks that the jobs of `doctor --submit` run on compute nodes."""

import importlib
import importlib.util
import os
import platform
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from sser_hpc.cluster import slurm
from sser_hpc.cluster.machine import wait_until
from sser_hpc.errors import UserError
from sser_hpc.execution.diagnostics import check_gpu, run_check
from sser_hpc.features.pretrained import pin_encoder
from sser_hpc.files import read_json, write_json
from sser_hpc.spec.encoder import EncoderConfig

MARKER_FILE = "marker"  # written by the submitting host in each directory that nodes must share
_STEP_MODULES = ("sser_hpc.execution.worker", "sser_hpc.execution.feature_shards", "sser_hpc.execution.runs")
_DEFERRED_PACKAGES = ("opacus", "optuna", "ray", "sklearn", "torchaudio", "transformers")  # imported by some runs
_PEER_START_TIMEOUT_SECONDS = 120
_CONNECTION_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class SharedPaths:
    """What the submitting host has, and every node must see. Each directory is temporary and has a MARKER_FILE."""

    workspace_directory: Path
    cache_directory: Path
    encoder_directory: Path | None  # in the Hugging Face cache, if that has no encoder
    encoders: tuple[tuple[str, str], ...]  # the name and revision of each encoder in that cache


@dataclass(frozen=True)
class NodeCheckTask:
    """The task of one job. With several ranks it checks their connection, and with one it checks the node."""

    directory: Path  # for results and addresses
    shared_paths: SharedPaths
    has_gpu: bool
    rank_count: int
    interface: str | None

    def get_result_file(self, rank: int) -> Path:
        """Return the file with the list of the results of `rank`."""
        return self.directory / f"results-{rank}.json"

    def build_checks(self, rank: int) -> dict[str, Callable[[], str]]:
        """Return the checks of `rank` by name, in execution order."""
        if self.rank_count > 1:
            return {"connection": partial(_check_connection, self, rank)}
        checks: dict[str, Callable[[], str]] = {
            "Python": _check_python,
            "workspace": partial(_check_shared_directory, self.shared_paths.workspace_directory),
            "cache": partial(_check_shared_directory, self.shared_paths.cache_directory),
            "encoder cache": partial(_check_encoder_cache, self.shared_paths),
        }
        if self.has_gpu:
            checks["GPU"] = partial(check_gpu, is_required=True)
        return checks

    def __call__(self, _array_index: int) -> None:
        """Run this rank's checks. Results are stored after each, so that a crash loses no earlier one."""
        os.umask(0o077)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, which would delay scancel
        rank = int(os.environ["SLURM_PROCID"])
        node_name = os.environ["SLURMD_NODENAME"]
        results = []
        for name, check in self.build_checks(rank).items():
            results.append(asdict(run_check(f"{name} on {node_name}", check)))
            write_json(self.get_result_file(rank), results)


def read_shared_json(path: Path) -> list | None:
    """Return the list that another host wrote to `path`, or None. NFS caches a failed lookup, but not a listing."""
    return read_json(path) if path in path.parent.iterdir() else None


def _check_python() -> str:
    description = f"{sys.executable} (Python {platform.python_version()})"
    missing_packages = [name for name in _DEFERRED_PACKAGES if importlib.util.find_spec(name) is None]
    if missing_packages:
        raise UserError(f"{description} lacks {', '.join(missing_packages)}. Check the site's `python` and `setup`.")
    try:
        for module in _STEP_MODULES:
            importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(f"{description} cannot import {module}: {error}") from None
    return f"{description}, torch {sys.modules['torch'].__version__}"


def _check_shared_directory(directory: Path) -> str:
    if not (directory / MARKER_FILE).exists():
        raise UserError(
            f"{directory.parent} is not shared with the submitting host. Use a shared file system, and bind it in "
            "the site's container."
        )
    write_json(directory / f"written-by-{slurm.get_current_job_id()}", [])
    return f"{directory.parent} is shared and writable"


def _check_encoder_cache(shared_paths: SharedPaths) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    remedy = "Jobs may be offline, so set HF_HOME to one shared directory, both before a launch and in `setup`."
    marker_directory = shared_paths.encoder_directory
    if marker_directory and not Path(HF_HUB_CACHE, marker_directory.name, MARKER_FILE).exists():
        raise UserError(f"{HF_HUB_CACHE} is not the submitting host's {marker_directory.parent}. {remedy}")
    for model, revision in shared_paths.encoders:
        if not is_encoder_cached(model, revision):
            raise UserError(f"{HF_HUB_CACHE} lacks `{model}`, which the submitting host has. {remedy}")
    models = ", ".join(sorted({model for model, _ in shared_paths.encoders}))
    return f"{HF_HUB_CACHE} has {models}" if models else f"{HF_HUB_CACHE} is shared, and has no encoder yet"


def is_encoder_cached(model: str, revision: str) -> bool:
    """Return whether this process's Hugging Face cache has `revision` of `model`, and it is a supported encoder."""
    try:
        return pin_encoder(EncoderConfig(model=model, revision=revision), download=False).layers is not None
    except UserError:
        return False


def _wait_for_peer(task: NodeCheckTask, peer_rank: int) -> list:
    """Return the node name, address and port that `peer_rank` publishes."""
    address_file = task.directory / f"address-{peer_rank}.json"
    result_file = task.get_result_file(peer_rank)
    wait_until(lambda: read_shared_json(address_file) or read_shared_json(result_file), _PEER_START_TIMEOUT_SECONDS)
    peer = read_shared_json(address_file)
    if peer is None:
        raise UserError(f"the other node published no address in {task.directory}.")
    return peer


def _receive_message(listener: socket.socket, expected_message: bytes) -> None:
    """Accept connections until one sends `expected_message`. Raises TimeoutError if none does."""
    deadline = time.monotonic() + _CONNECTION_TIMEOUT_SECONDS
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        listener.settimeout(remaining_seconds)
        connection, _ = listener.accept()
        connection.settimeout(remaining_seconds)
        with connection, connection.makefile("rb") as stream:
            if stream.read(len(expected_message)) == expected_message:
                return
    raise TimeoutError("timed out")


def _check_connection(task: NodeCheckTask, rank: int) -> str:
    """Connect to the other rank and accept its connection, at the addresses that gloo and Ray are given."""
    address = slurm.get_node_address(task.interface)
    peer_rank = 1 - rank
    remedy = "Set the site's `interface` to a network on which nodes accept TCP connections from each other."
    with socket.create_server((address, 0)) as listener:
        write_json(task.directory / f"address-{rank}.json", [os.environ["SLURMD_NODENAME"], *listener.getsockname()])
        peer_name, peer_address, peer_port = _wait_for_peer(task, peer_rank)
        try:
            with socket.create_connection((peer_address, peer_port), _CONNECTION_TIMEOUT_SECONDS) as connection:
                connection.sendall(f"{rank} {task.directory}".encode())
        except OSError as error:
            raise UserError(f"cannot connect to {peer_name} at {peer_address}:{peer_port}: {error}. {remedy}") from None
        try:
            _receive_message(listener, f"{peer_rank} {task.directory}".encode())
        except OSError as error:
            raise UserError(f"got no connection from {peer_name} at {address}: {error}. {remedy}") from None
    return f"{address} connects to and from {peer_name} at {peer_address}"
