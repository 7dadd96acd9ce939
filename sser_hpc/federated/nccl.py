"""Creating an NCCL process group, and testing it without risk to the run."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from sser_hpc.cluster.machine import TaskGroup

SELF_TEST_TIMEOUT = timedelta(seconds=60)  # includes creating the communicators
TRANSFER_TIMEOUT = timedelta(seconds=30)  # both tasks are ready before a transfer starts
_ABORT_TIMEOUT = timedelta(seconds=5)
_SELF_TEST_VALUE_COUNT = 1 << 20  # enough for the protocol that NCCL uses for large tensors


def get_gpu_uuid(device: torch.device) -> str | None:
    """Return the UUID of `device`, or None if NCCL cannot use it."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return None
    return str(torch.cuda.get_device_properties(device).uuid)


def configure_environment(address: str, visible_gpu_count: int) -> None:
    """Set the variables that NCCL and torch read when the first group is created.

    NCCL uses the network interface that has `address`, and avoids P2P if `visible_gpu_count` is 1.
    """
    interfaces = [
        name for name, entries in psutil.net_if_addrs().items() if address in {entry.address for entry in entries}
    ]
    if not interfaces:
        raise LookupError(f"no network interface has the address {address}")
    os.environ.update(
        NCCL_SOCKET_IFNAME=f"={interfaces[0]}",  # gloo's interface, which is loopback on one node
        NCCL_SOCKET_FAMILY="AF_INET",
        NCCL_RAS_ENABLE="0",  # a diagnostics server with no authentication
        # By default torch's watchdog threads abort the process on a timeout, which would prevent the fallback.
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
        TORCH_NCCL_ENABLE_MONITORING="0",
        TORCH_NCCL_DUMP_ON_TIMEOUT="0",
    )
    if visible_gpu_count == 1:
        # `--gpus-per-task` hides the peers' GPUs, which breaks P2P. Shared memory needs no access to them.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")


def create_process_group(store: dist.Store, group: TaskGroup, device: torch.device) -> Any:
    """Return an NCCL group of the tasks of `group` on `device`, with `store` for the rendezvous.

    Its communicators are created by the first operations, which block until peers join.
    """
    configure_environment(group.address, torch.cuda.device_count())
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = SELF_TEST_TIMEOUT
    return dist.ProcessGroupNCCL(store, group.rank, group.size, options)


def _run_with_timeout(function: Callable[[], object], timeout: timedelta) -> None:
    """Calls into NCCL can hang and cannot be interrupted, so `function` runs in a daemon thread."""
    errors: list[Exception] = []

    def run_and_record_error() -> None:
        try:
            function()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run_and_record_error, daemon=True)
    thread.start()
    thread.join(timeout.total_seconds())
    if thread.is_alive():
        raise TimeoutError(f"timed out after {timeout.total_seconds():g} s")
    if errors:
        raise errors[0]


def _exchange_test_values(process_group: Any, group: TaskGroup, device: torch.device) -> None:
    """Broadcast from the server, then send from each peer to the server and back, checking the values each time."""
    expected = torch.arange(_SELF_TEST_VALUE_COUNT, dtype=torch.float32, device=device)

    def verify_transfer(is_sender: bool, start_operation: Callable[..., Any], *arguments: object) -> None:
        values = expected.clone() if is_sender else torch.zeros_like(expected)
        start_operation([values], *arguments).wait(TRANSFER_TIMEOUT)
        if not torch.equal(values, expected):
            raise RuntimeError("the received values differ from those sent")

    is_server = group.rank == 0
    options = dist.BroadcastOptions()
    options.rootRank = 0
    verify_transfer(is_server, process_group.broadcast, options)
    peers = range(1, group.size) if is_server else [0]
    for peer in peers:
        for is_sender in not is_server, is_server:
            verify_transfer(is_sender, process_group.send if is_sender else process_group.recv, peer, 0)


def open_tested_group(
    store: dist.Store, group: TaskGroup, device: torch.device, check_all_passed: Callable[[bool], bool]
) -> Any | None:
    """Return an NCCL group if its self-test passes on every task, and otherwise None.

    Args:
        store: For the rendezvous.
        group: The tasks, which must all make this call.
        device: This task's GPU.
        check_all_passed: Given this task's outcome, returns whether all tasks passed.
    """
    process_groups = []

    def run_self_test() -> None:
        process_groups.append(create_process_group(store, group, device))
        # A kernel that hangs must not block the stream that trains.
        with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
            _exchange_test_values(process_groups[0], group, device)

    has_passed = True
    try:
        _run_with_timeout(run_self_test, SELF_TEST_TIMEOUT)
    except Exception as error:
        has_passed = False
        print(f"The NCCL self-test failed on task {group.rank}, so the run uses gloo: {error}", file=sys.stderr)
    if check_all_passed(has_passed):
        return process_groups[0]
    for process_group in process_groups:
        abort_group(process_group)
    return None


def abort_group(process_group: Any) -> None:
    """Cancel the pending operations of `process_group` and free its communicators."""
    try:
        _run_with_timeout(process_group.abort, _ABORT_TIMEOUT)
    except (RuntimeError, TimeoutError) as error:
        print(f"The NCCL group could not be aborted: {error}", file=sys.stderr)
