"""The check and the fallback, with a stand-in for the capture. tests/gpu has the same with real graphs."""

import pytest
import torch

from sser_hpc.training import step_executor
from sser_hpc.training.step_executor import EagerReason, StepExecutor


def make_executor(monkeypatch, capture):
    monkeypatch.setattr(step_executor, "supports_cuda_graphs", lambda _: True)
    monkeypatch.setattr(step_executor, "capture_cuda_graph", capture)
    total = torch.zeros(2)
    executor = StepExecutor(lambda x: total.add_(x + 0 * torch.rand(2)), [total])
    executor.capture([torch.ones(2)])
    return executor, total


def capture_faithfully(step, device):
    step()
    return step


def refuse_capture(step, device):
    step()
    raise RuntimeError("operation not permitted when stream is capturing\nand more")


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (capture_faithfully, None),
        (refuse_capture, EagerReason.CAPTURE_FAILED),
        (lambda step, device: lambda: None, EagerReason.CHECK_FAILED),
        (lambda step, device: lambda: (step(), step()), EagerReason.CHECK_FAILED),
    ],
)
def test_steps_are_right_and_their_execution_is_stated_whatever_becomes_of_the_capture(monkeypatch, capture, reason):
    executor, total = make_executor(monkeypatch, capture)
    for values in [1.0, 2.0], [10.0, 20.0]:
        executor(torch.tensor(values))
    assert total.tolist() == [11, 22]
    assert (executor.execution.cuda_graph, executor.execution.eager_reason) == (reason is None, reason)
    assert len(executor.execution.format_warnings()) == (reason is not None)


def test_capturing_leaves_the_generator_as_it_was(monkeypatch):
    before = torch.get_rng_state()
    make_executor(monkeypatch, capture_faithfully)
    assert torch.equal(torch.get_rng_state(), before)


def test_out_of_memory_in_a_capture_is_left_to_the_scheduler(monkeypatch):
    def exhaust_memory(step, device):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        make_executor(monkeypatch, exhaust_memory)
