"""Network runs through the capture's check, on a CPU."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from sser_hpc.training.network_run import NetworkRun
from sser_hpc.training.step_executor import EagerReason
from tests.training.captures import simulate_captures
from tests.training.runs import BAND_COUNT, make_data, make_run, train_runs


class PluginEmbedder(nn.Module):
    def __init__(self, transform):
        super().__init__()
        self.gru = nn.GRU(BAND_COUNT, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("center", torch.zeros(8))
        self.call_count = 0
        self.transform = transform

    def forward(self, x):
        return self.transform(self, self.norm(self.gru(x)[0].mean(dim=1)))


def make_plugin_run(transform=lambda module, x: x, use_cuda_graph=True):
    template = make_run(make_data("cpu"), "cpu", "dan", steps=4)
    template.network.embedder = PluginEmbedder(transform)
    config = replace(template.config, is_plugin=True, use_cuda_graph=use_cuda_graph)
    return NetworkRun(template.network, template.data, config)


def double_after_three_calls(module, x):
    module.call_count += 1
    return 2 * x if module.call_count > 3 else x


def replace_center(module, x):
    module.center = 0.9 * module.center + 0.1 * x.detach().mean(dim=0)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_check_of_a_stacks_graph_leaves_its_runs_unchanged(monkeypatch, dtype):
    def train_stack():
        return train_runs([make_run(make_data("cpu"), "cpu", "dan", seed, dtype, steps=3) for seed in range(2)])

    expected_runs = train_stack()
    simulate_captures(monkeypatch)
    for run, expected in zip(train_stack(), expected_runs, strict=True):
        assert run.execution.cuda_graph
        assert torch.equal(run.state, expected.state)


def test_no_gradient_accumulator_of_a_plug_in_survives_until_the_capture(monkeypatch):
    """An accumulator keeps the stream on which it was created, and one on the default stream aborts a capture."""
    run = make_plugin_run()
    retained_names = []

    def find_retained_accumulators():
        for name, parameter in run.network.named_parameters():
            get_gradient_edge(parameter).node.metadata["is_retained"] = True
            if get_gradient_edge(parameter).node.metadata:
                retained_names.append(name)

    simulate_captures(monkeypatch, find_retained_accumulators)
    train_runs([run])
    assert run.execution.cuda_graph, run.execution
    assert retained_names == []


@pytest.mark.parametrize(
    ("transform", "changed_name"),
    [
        (lambda module, x: 2 * x if torch.rand(()) < 1e-9 else x, "torch's CPU generator"),
        (lambda module, x: 2 * x if np.random.rand() < 1e-9 else x, "numpy's generator"),
        (lambda module, x: 2 * x if random.random() < 1e-9 else x, "Python's generator"),
        (double_after_three_calls, "PluginEmbedder.call_count"),
        (replace_center, "PluginEmbedder.center"),
    ],
)
def test_a_plug_in_that_changes_python_state_gives_its_eager_result(monkeypatch, transform, changed_name):
    simulate_captures(monkeypatch)
    run, expected = (train_runs([make_plugin_run(transform, use_cuda_graph)])[0] for use_cuda_graph in (True, False))
    assert run.execution.eager_reason == EagerReason.CHECK_FAILED
    assert changed_name in run.execution.detail
    torch.testing.assert_close(run.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)
