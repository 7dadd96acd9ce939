"""Backend selection between real processes, in which a second gloo group substitutes for NCCL."""

import multiprocessing
import os
import threading
from datetime import timedelta

import pytest

from sser_hpc.errors import UserError
from sser_hpc.federated import nccl, transport
from tests.federated.tasks import create_group, run_task


class SubstituteGroup:
    def __init__(self, store, group, fault):
        if fault == "hang":
            threading.Event().wait()
        if fault == "error":
            raise RuntimeError("unhandled system error")
        self._gloo = transport.create_gloo_group(store, group)
        self._fault = fault
        self.send_count = 0
        self.recv = self._gloo.recv
        self.broadcast = self._gloo.broadcast
        self.abort = self._gloo.abort

    def send(self, tensors, peer, tag):
        self.send_count += 1
        if self._fault == "exit during a transfer" and self.send_count == 2:
            os._exit(1)
        return self._gloo.send([tensors[0] + 1] if self._fault == "corruption" else tensors, peer, tag)


def run_tasks(directory, uuids, fault=None):
    """Return each task's result or error message, and its number of NCCL sends. The last task has the `fault`."""
    context = multiprocessing.get_context("fork")
    outcomes = context.Queue()

    def run_rank(rank):
        task_fault = fault if rank == len(uuids) - 1 else None
        substitutes = []

        def create_substitute(store, group, device):
            substitutes.append(SubstituteGroup(store, group, task_fault))
            return substitutes[0]

        nccl.get_gpu_uuid = lambda device: uuids[rank]
        nccl.create_process_group = create_substitute
        if fault in ("hang", "error", "corruption"):
            nccl.SELF_TEST_TIMEOUT = timedelta(seconds=2)
        if task_fault == "exit between transfers":
            transport.DistributedTransport.wait_for_all_tasks = lambda _: os._exit(1)
        try:
            result = run_task(directory, create_group(rank, len(uuids), directory / "group"))
        except UserError as error:
            result = str(error)
        outcomes.put((rank, result, sum(substitute.send_count for substitute in substitutes)))

    processes = [context.Process(target=run_rank, args=[rank], daemon=True) for rank in range(len(uuids))]
    for process in processes:
        process.start()
    try:
        survivor_count = len(uuids) - 1 if fault and fault.startswith("exit") else len(uuids)
        return [outcome[1:] for outcome in sorted(outcomes.get(timeout=60) for _ in range(survivor_count))]
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    return run_task(tmp_path_factory.mktemp("in-process"))[0]


@pytest.mark.parametrize("uuids", ["ab", "abcd"])
def test_tasks_with_distinct_gpus_send_all_weights_over_nccl_with_identical_results(tmp_path, expected_weights, uuids):
    outcomes = run_tasks(tmp_path, uuids)
    assert [result for result, _ in outcomes] == [(expected_weights, [1, 2, 3], "nccl")] * len(uuids)
    assert outcomes[1][1] == 1 + 3 * 4 // len(uuids)  # the self-test, then three rounds of this task's clients


@pytest.mark.parametrize("uuids", ["abcb", ["a", None]], ids=["shared GPU", "no GPU"])
def test_nccl_is_not_used_unless_each_task_has_a_distinct_gpu(tmp_path, expected_weights, uuids):
    assert run_tasks(tmp_path, uuids) == [((expected_weights, [1, 2, 3], "gloo"), 0)] * len(uuids)


@pytest.mark.parametrize("fault", ["error", "hang", "corruption"])
def test_a_self_test_that_fails_on_one_task_moves_all_to_gloo(tmp_path, expected_weights, fault):
    results = [result for result, _ in run_tasks(tmp_path, "abcd", fault)]
    assert results == [(expected_weights, [1, 2, 3], "gloo")] * 4


@pytest.mark.parametrize("fault", ["exit between transfers", "exit during a transfer"])
def test_the_server_names_a_dead_peer(tmp_path, fault):
    [(message, _)] = run_tasks(tmp_path, "ab", fault)
    assert message == "lost contact with the task of client 2."


@pytest.mark.parametrize(("visible_gpu_count", "p2p_setting"), [(1, "1"), (4, None)])
def test_nccl_stays_on_loopback_and_avoids_p2p_to_hidden_gpus(monkeypatch, visible_gpu_count, p2p_setting):
    environment = {"NCCL_SOCKET_IFNAME": "eth0"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        nccl.configure_environment("127.0.0.1", visible_gpu_count)
    assert (environment["NCCL_SOCKET_IFNAME"], environment.get("NCCL_P2P_DISABLE")) == ("=lo", p2p_setting)
