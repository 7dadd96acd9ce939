from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from sser_hpc.training.network_run import NetworkRun
from sser_hpc.training.step_executor import EagerReason, capture_cuda_graph
from tests.training.runs import BAND_COUNT, METHODS, compute_probabilities, make_data, make_run, train_runs

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("run_count", [1, 3])
@pytest.mark.parametrize("method", METHODS)
def test_captured_runs_equal_eager_runs(method, run_count):
    data = make_data("cuda")

    def train(use_cuda_graph):
        config = {"use_cuda_graph": use_cuda_graph}
        return train_runs([make_run(data, "cuda", method, seed, torch.bfloat16, config) for seed in range(run_count)])

    for captured, eager in zip(train(True), train(False), strict=True):
        assert (captured.execution.cuda_graph, eager.execution.eager_reason) == (True, EagerReason.DISABLED)
        torch.testing.assert_close(captured.state, eager.state)


class Recurrent(nn.Module):
    """A plug-in with buffers, random draws, and parameters whose storage cuDNN moves."""

    def __init__(self, finish):
        super().__init__()
        self.gru = nn.GRU(BAND_COUNT, 8, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.head(self.gru(x)[0].mean(dim=1)))


def train_plugin(finish, use_cuda_graph=True):
    template = make_run(make_data("cuda"), "cuda", "dan", dtype=torch.bfloat16)
    template.network.embedder = Recurrent(finish).cuda()
    config = replace(template.config, is_plugin=True, use_cuda_graph=use_cuda_graph)
    return train_runs([NetworkRun(template.network, template.data, config)])[0]


def synchronize_while_capturing(x):
    if torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # which the warm-up cannot see, so the capture itself is aborted
    return x


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda x: x / x.norm().item(), EagerReason.CAPTURE_FAILED),
        (lambda x: x * torch.tensor([2.0]).cuda(), EagerReason.CAPTURE_FAILED),
        (synchronize_while_capturing, EagerReason.CAPTURE_FAILED),
        (lambda x: x, None),
    ],
    ids=["host read", "host write", "aborted capture", "capturable"],
)
def test_a_plug_in_gives_its_eager_result_and_states_whether_it_was_captured(finish, reason):
    run, eager = train_plugin(finish), train_plugin(finish, use_cuda_graph=False)
    assert run.execution.eager_reason == reason, run.execution
    torch.testing.assert_close(compute_probabilities(run), compute_probabilities(eager))


def test_a_plug_in_that_draws_on_the_host_fails_the_check_and_runs_eagerly():
    rng = np.random.default_rng(0)
    assert train_plugin(lambda x: x * rng.uniform(0.9, 1.1)).execution.eager_reason == EagerReason.CHECK_FAILED


def test_a_graph_replays_after_another_graph_is_destroyed():
    device = torch.device("cuda", 0)
    rows = torch.ones(2**15, 64, dtype=torch.bfloat16, device=device)  # so many that cuBLAS uses its workspace
    product = rows.new_zeros(64, 64)
    replays = [capture_cuda_graph(lambda: torch.mm(rows.T, rows, out=product), device) for _ in range(2)]
    del replays[0]
    torch.cuda.empty_cache()
    product.zero_()
    replays[0]()
    assert product.unique().tolist() == [len(rows)]


def test_real_memory_exhaustion_halves_the_stack():
    data = make_data("cuda")
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        runs = train_runs([make_run(data, "cuda", seed=seed, steps=3, batch_size=256) for seed in range(16)])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert {run.step for run in runs} == {3}
    assert 1 < runs[0].execution.stack_size < 16
    assert runs[0].execution.cuda_graph
