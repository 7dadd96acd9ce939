"""Executing a training step eagerly, or as a CUDA graph that has been checked against the eager step."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn

from sser_hpc.errors import is_out_of_memory
from sser_hpc.reasons import RunWarning, WarningCode
from sser_hpc.training.host_state import record_host_changes

Step = Callable[..., None]
# Of the distance by which the eager step moves a tensor. Kernels with atomic additions differ between two calls, and
# AdamW magnifies that where a gradient is zero but for rounding.
_BUILT_IN_TOLERANCE = 0.1
_WARM_UP_STEP_COUNT = 2


class EagerReason(StrEnum):
    """Why a step is not a CUDA graph."""

    CPU = "cpu"
    DISABLED = "disabled"
    CAPTURE_FAILED = "capture_failed"
    CHECK_FAILED = "check_failed"


@dataclass(frozen=True)
class Execution:
    """How a run's steps were executed, as `results.json` states it."""

    cuda_graph: bool
    eager_reason: EagerReason | None = None
    detail: str = ""
    stack_size: int = 1

    def format_warnings(self) -> list[RunWarning]:
        """Return a line for the user if a GPU run lost its CUDA graph, and otherwise none."""
        if self.eager_reason in (EagerReason.CAPTURE_FAILED, EagerReason.CHECK_FAILED):
            message = f"trained eagerly, which is slower than a CUDA graph: {self.detail}"
            return [RunWarning(WarningCode.EAGER_FALLBACK, message)]
        return []


class StepExecutor:
    """Runs `step`, a function of fixed-shape tensors whose only effect is to change the tensors `state` in place."""

    def __init__(self, step: Step, state: Sequence[Tensor]) -> None:
        self._step = step
        self._state = state
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None
        is_cpu = not supports_cuda_graphs(state[0].device)
        self.execution = Execution(False, EagerReason.CPU if is_cpu else EagerReason.DISABLED)

    def __call__(self, *inputs: Tensor) -> None:
        if self._replay is None:
            self._step(*inputs)
            return
        for static_input, values in zip(self._inputs, inputs, strict=True):
            static_input.copy_(values)
        self._replay()

    def capture(self, example_inputs: Sequence[Tensor], plugin_network: nn.Module | None = None) -> None:
        """On a GPU, replay a CUDA graph from now on, if one can be captured and it agrees with the eager step.

        Neither the state nor torch's generators change.

        Args:
            example_inputs: Arguments for the step, on which both forms are compared.
            plugin_network: The network, if the step runs a plug-in's code. That may count its calls or draw on the
                host, which a graph would freeze. So it must change no Python state, and both forms must be equal.
        """
        device = self._state[0].device
        if not supports_cuda_graphs(device):
            return
        inputs = [values.clone() for values in example_inputs]
        initial_state = self._clone_state()

        def run_and_revert(step: Callable[[], None]) -> list[Tensor]:
            with self._reverting_to(initial_state):
                step()
                return self._clone_state()

        if plugin_network is not None:
            with self._reverting_to(initial_state), record_host_changes(plugin_network) as changes:
                self._step(*inputs)
            if changes:
                detail = f"the step changes {changes[0]}, which a graph cannot repeat"
                self.execution = Execution(False, EagerReason.CHECK_FAILED, detail)
                return
        expected_state = run_and_revert(lambda: self._step(*inputs))
        try:
            with self._reverting_to(initial_state):
                replay = capture_cuda_graph(lambda: self._step(*inputs), device)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            detail = str(error).strip().partition("\n")[0]
            self.execution = Execution(False, EagerReason.CAPTURE_FAILED, f"the step cannot be captured ({detail})")
            return
        tolerance = _BUILT_IN_TOLERANCE if plugin_network is None else 0
        states = zip(initial_state, expected_state, run_and_revert(replay), strict=True)
        if all(_is_close(initial, expected, actual, tolerance) for initial, expected, actual in states):
            self._inputs = inputs
            self._replay = replay
            self.execution = Execution(True)
        else:
            detail = "the captured step and the eager step give different results for the same inputs"
            self.execution = Execution(False, EagerReason.CHECK_FAILED, detail)

    def _clone_state(self) -> list[Tensor]:
        """A parameter's attached clone keeps its AccumulateGrad node on the default stream, which aborts a capture."""
        return [tensor.detach().clone() for tensor in self._state]

    @contextmanager
    def _reverting_to(self, state: Sequence[Tensor]) -> Iterator[None]:
        device = self._state[0].device
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        finally:
            with torch.no_grad():
                for tensor, values in zip(self._state, state, strict=True):
                    tensor.copy_(values)


@torch.no_grad()
def _is_close(initial: Tensor, expected: Tensor, actual: Tensor, tolerance: float) -> bool:
    """Values that are not finite count as 0, so that one diverged run does not fail its stack's check."""
    initial, expected, actual = (tensor.float().nan_to_num(0.0, 0.0, 0.0) for tensor in (initial, expected, actual))
    return torch.equal(actual, expected) or bool((actual - expected).norm() <= tolerance * (expected - initial).norm())


def supports_cuda_graphs(device: torch.device) -> bool:
    """Return whether steps on `device` can be captured."""
    return device.type == "cuda"


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_cuda_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Warm `step` up on a side stream, capture it, and return the function that replays it.

    Raises:
        RuntimeError: The step waits for the GPU, or does something else that a graph cannot hold.
    """
    # Destroying a graph frees the cuBLAS workspace of its stream, so graphs must not share one (pytorch#193402).
    stream = torch.cuda.Stream(device)
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            with _forbid_synchronization():  # which fails more cleanly here than during the capture
                for _ in range(_WARM_UP_STEP_COUNT):
                    step()
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()  # the graph has its own memory pool
            _record_graph(graph, step, device)
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay


def _record_graph(graph: torch.cuda.CUDAGraph, step: Callable[[], None], device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index]
    spare_state = generator.clone_state()
    graph.capture_begin(capture_error_mode="thread_local")  # a checkpoint's thread may use CUDA meanwhile
    try:
        step()
    except BaseException:
        with suppress(RuntimeError):
            graph.capture_end()
        # An aborted capture leaves the generator's state marked as capturing, and every later draw would fail.
        generator.graphsafe_set_state(spare_state)
        raise
    graph.capture_end()
