import copy
import math
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from sser_hpc.training import run_stack
from sser_hpc.training.checkpointer import Checkpointer
from sser_hpc.training.dropout import apply_dropout_mask
from sser_hpc.training.model_stack import ModelStack, ParameterLayout
from tests.training.runs import METHODS, compute_probabilities, make_data, make_run, train_runs

# Of any class probability, between a run in a stack and the same run alone, after 30 steps.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.03}


def make_unlike_runs(device, method="hda", dtype=torch.float32):
    one, other = make_data(device), make_data(device, seed=1)
    return [
        make_run(one, device, method, 0, dtype),
        make_run(one, device, method, 1, dtype, lambda_u=3, lambda_s=0, learning_rate=8e-3),
        make_run(other, device, method, 2, dtype, weight_decay=2, steps=27, ramp=0.9),
    ]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_run_of_a_stack_matches_the_same_run_alone(device, method, dtype):
    stacked = train_runs(make_unlike_runs(device, method, dtype))
    for run, alone in zip(stacked, make_unlike_runs(device, method, dtype), strict=True):
        untrained = compute_probabilities(alone)
        expected = compute_probabilities(*train_runs([alone]))
        assert (run.execution.stack_size, alone.execution.stack_size) == (3, 1)
        assert (expected - untrained).abs().max() > 2 * TOLERANCES[torch.bfloat16]
        torch.testing.assert_close(compute_probabilities(run), expected, rtol=0, atol=TOLERANCES[dtype])


def test_a_diverged_run_leaves_the_others_of_its_stack_unchanged(device):
    data = make_data(device)

    def train_beside(learning_rate):
        rates = 2e-3, learning_rate, 2e-3
        return train_runs([make_run(data, device, seed=seed, learning_rate=rate) for seed, rate in enumerate(rates)])

    healthy, diverged = train_beside(2e-3), train_beside(1e30)
    assert not math.isfinite(diverged[1].terms[0])
    assert torch.equal(healthy[0].state, diverged[0].state)
    assert torch.equal(healthy[2].state, diverged[2].state)


def test_runs_resume_from_different_steps_in_one_stack(device, tmp_path):
    for index, (run, step) in enumerate(zip(make_unlike_runs(device), (3, 26, 11), strict=True)):
        with Checkpointer(tmp_path / str(index), run) as checkpointer:
            train_runs([run], last_step=step)
            checkpointer.save(force=True)
    resumed = make_unlike_runs(device)
    for index, run in enumerate(resumed):
        with Checkpointer(tmp_path / str(index), run):
            pass
    assert [run.step for run in resumed] == [3, 26, 11]
    for run, uninterrupted in zip(train_runs(resumed), train_runs(make_unlike_runs(device)), strict=True):
        torch.testing.assert_close(compute_probabilities(run), compute_probabilities(uninterrupted), rtol=0, atol=1e-3)


def test_out_of_memory_halves_the_stack_and_loses_no_step(device, monkeypatch):
    update, call_counts = ModelStack.update, {}

    def fail_in_large_stacks(self, loss, learning_rates, decay_factors):
        size = len(learning_rates)
        call_counts[size] = call_counts.get(size, 0) + 1
        update(self, loss, learning_rates, decay_factors)
        if size > 2 and call_counts[size] == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    data = make_data(device)
    expected = train_runs([make_run(data, device, seed=seed) for seed in range(4)], stack_size=2)
    monkeypatch.setattr(ModelStack, "update", fail_in_large_stacks)
    runs = train_runs([make_run(data, device, seed=seed) for seed in range(4)])
    assert list(call_counts) == [4, 2]
    assert all(torch.equal(run.state, other.state) for run, other in zip(runs, expected, strict=True))


def test_out_of_memory_with_one_run_is_that_runs_error(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(run_stack.RunStack, "advance", fail)
    with pytest.raises(torch.OutOfMemoryError):
        train_runs([make_run(make_data("cpu"), "cpu")])


def test_a_runs_error_does_not_keep_its_stack_in_memory(monkeypatch):
    model_references = []

    def fail(model, *_):
        model_references.append(weakref.ref(model))
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(ModelStack, "update", fail)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        train_runs([make_run(make_data("cpu"), "cpu")])
    assert raised.traceback[-1].name == "fail"
    assert [reference() for reference in model_references] == [None]


def test_incompatible_runs_train_in_separate_stacks():
    data = make_data("cpu")
    runs = train_runs([make_run(data, "cpu", method, steps=2) for method in ("dan", "dsan", "dan")])
    assert [(run.step, run.execution.stack_size) for run in runs] == [(2, 2), (2, 1), (2, 2)]


def test_streamed_features_train_as_those_on_the_device_do(device):
    held, streamed = (train_runs([make_run(make_data(device, memory=size), device)])[0] for size in (1e9, 0))
    assert torch.equal(held.state, streamed.state)


@pytest.mark.parametrize(("run_count", "is_plugin"), [(1, False), (1, True), (3, False)])
def test_updates_equal_torchs_optimizer_with_each_runs_own_rates(device, run_count, is_plugin):
    torch.manual_seed(0)
    networks = [nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 2)).to(device) for _ in range(run_count)]
    networks[0][0].bias.requires_grad_(not is_plugin)
    layout = ParameterLayout(networks[0])
    states = torch.zeros(run_count, 3, layout.size, device=device)
    for state, network in zip(states, networks, strict=True):
        for name, view in layout.split(state[0]).items():
            view.copy_(network.get_parameter(name).detach())
    stack = ModelStack(copy.deepcopy(networks[0]), states, [0] * run_count, torch.float32, is_plugin=is_plugin)
    rates, decays = [0.01, 0.05, 0.002][:run_count], [0.1, 0.0, 3.0][:run_count]
    optimizers = [torch.optim.AdamW(n.parameters(), r, weight_decay=d) for n, r, d in zip(networks, rates, decays)]  # noqa: B905
    learning_rates = torch.tensor(rates, device=device)
    for batch in torch.randn(5, run_count, 4, 5, device=device):
        loss = stack.network(batch.flatten(0, 1)).square().sum()
        stack.update(loss, learning_rates, 1 - learning_rates * torch.tensor(decays, device=device))
        for network, optimizer, rows in zip(networks, optimizers, batch, strict=True):
            optimizer.zero_grad()
            network(rows).square().sum().backward()
            optimizer.step()
    for weights, network in zip(stack.states[0], networks, strict=True):
        for name, view in layout.split(weights).items():
            torch.testing.assert_close(view, network.get_parameter(name), rtol=1e-4, atol=1e-5)


def test_each_dropout_call_uses_its_own_columns_of_each_runs_mask():
    layer = nn.Dropout(0.75).eval()
    mask = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]], dtype=torch.bool)
    with apply_dropout_mask(layer, mask):
        outputs = [layer(torch.ones(2, 2)).tolist() for _ in range(2)]
    assert outputs == [[[4, 0], [0, 4]], [[4, 4], [4, 0]]]


def test_dropout_changes_a_run():
    data = make_data("cpu")
    without, with_dropout = (train_runs([make_run(data, "cpu", steps=1, dropout=rate)])[0] for rate in (0, 0.5))
    assert without.terms[0] != pytest.approx(with_dropout.terms[0], rel=1e-3)


def test_a_plug_in_with_tied_weights_and_buffers_resumes_exactly(tmp_path):
    def start_run():
        run = make_run(make_data("cpu"), "cpu", "dan")
        tied = nn.Linear(8, 8)
        run.network.embedder.bottleneck = nn.Sequential(tied, nn.BatchNorm1d(8), nn.Dropout(0.5), tied)
        return type(run)(run.network, run.data, make_run(run.data, "cpu", "dan", config={"is_plugin": True}).config)

    with Checkpointer(tmp_path / "checkpoint", interrupted := start_run()) as checkpointer:
        train_runs([interrupted], last_step=7)
        checkpointer.save(force=True)
    with Checkpointer(tmp_path / "checkpoint", resumed := start_run()):
        assert resumed.step == 7
    probabilities = [compute_probabilities(*train_runs([run])) for run in (resumed, start_run())]
    assert torch.equal(*probabilities)


def test_a_failed_background_write_is_raised(tmp_path):
    checkpointer = Checkpointer(tmp_path / "missing" / "checkpoint", make_run(make_data("cpu"), "cpu"))
    with pytest.raises(FileNotFoundError), checkpointer:
        checkpointer.save(force=True)


def test_training_does_not_import_the_compiler():
    code = """
import sys, sser_hpc.execution.runs
from tests.training.runs import make_data, make_run, train_runs
train_runs([make_run(make_data("cpu"), "cpu", steps=1)])
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
