import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from sser_hpc.federated import nccl
from sser_hpc.federated.rendezvous import DirectoryStore
from sser_hpc.methods.fedemonet import training as federated
from tests.federated.tasks import ROUND_COUNT, create_group, run_task
from tests.federated.training_contexts import PRIVATE, create_context_factory, train_to_completion
from tests.helpers import ROOT

pytestmark = pytest.mark.cuda
TASK_SCRIPT = """
import json, sys, torch
from pathlib import Path
from tests.federated.tasks import create_group, run_task

directory, rank, device = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.cuda.set_device(device)
result = run_task(directory, create_group(rank, 2, directory / "group"), device=device)
(directory / f"result-{rank}.json").write_text(json.dumps(result))
"""


@pytest.fixture(scope="module")
def create_context(tmp_path_factory):
    return create_context_factory(tmp_path_factory)


@pytest.mark.parametrize("privacy", [[], [PRIVATE]], ids=["plain", "private"])
def test_a_run_in_one_task_uses_a_cuda_graph_and_resumes(create_context, privacy):
    context = replace(create_context("federated.rounds=3", *privacy), device=torch.device("cuda", 0))
    training = federated.train(context)
    next(training)
    second_round = next(training).metrics["clients"]
    training.close()
    result, reports = train_to_completion(context)
    execution = result.details["execution"]
    assert (execution["cuda_graph"], execution["transport"]) == (True, "in_process"), execution
    # Round 2 is aggregated again from the committed messages.
    assert len(reports) == 2
    assert [client["drift"] for client in reports[0]] == [client["drift"] for client in second_round]
    if privacy:
        assert [client["steps"] for client in result.details["privacy"]["clients"]] == [3 * 2] * 5


@pytest.mark.parametrize(("second_gpu", "backend"), [(0, "gloo"), (1, "nccl")], ids=["one GPU", "two GPUs"])
def test_two_tasks_choose_their_backend_and_equal_one_task(tmp_path, tmp_path_factory, second_gpu, backend):
    if torch.cuda.device_count() <= second_gpu:
        pytest.skip("needs two GPUs")
    processes = [
        subprocess.Popen([sys.executable, "-c", TASK_SCRIPT, tmp_path, str(rank), f"cuda:{gpu}"], cwd=ROOT)
        for rank, gpu in enumerate([0, second_gpu])
    ]
    try:
        assert [process.wait(150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected_weights = run_task(tmp_path_factory.mktemp("in-process"), device="cuda:0")[0]
    results = [json.loads((tmp_path / f"result-{rank}.json").read_text()) for rank in range(2)]
    assert results == [[expected_weights, list(range(1, ROUND_COUNT + 1)), backend]] * 2


def test_an_nccl_group_of_one_task_passes_the_self_test(tmp_path):
    device = torch.device("cuda", 0)
    assert nccl.get_gpu_uuid(device)
    store = DirectoryStore(tmp_path / "rendezvous", nccl.SELF_TEST_TIMEOUT)
    process_group = nccl.open_tested_group(store, create_group(0, 1, tmp_path), device, lambda has_passed: has_passed)
    assert isinstance(process_group, dist.ProcessGroupNCCL)
    nccl.abort_group(process_group)
