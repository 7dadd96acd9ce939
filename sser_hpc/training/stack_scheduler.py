"""Driving several training generators in turn, so that their runs can take their steps in shared stacks."""

import traceback
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from sser_hpc.errors import is_out_of_memory
from sser_hpc.spec.resources import MAX_STACK_SIZE
from sser_hpc.training.network_run import NetworkRun, StepRequest
from sser_hpc.training.run_stack import RunStack, measure_footprint

Key = TypeVar("Key")
Item = TypeVar("Item")
Result = TypeVar("Result")
_BYTES_PER_ACTIVATION = 12  # the value, its gradient and temporaries, with room to spare
_BYTES_PER_WEIGHT = 80  # the flat buffers, and the copies that the check of the graph makes
_MAX_WINDOW_COUNT = 2**15  # the attention kernels put the batch on a grid axis of 16 bits


def estimate_stack_size(run: NetworkRun) -> int:
    """Return how many runs like `run` fit in its GPU's free memory. A CPU gains nothing from a stack."""
    if not run.state.is_cuda or run.config.is_plugin:
        return 1
    device = run.state.device
    free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free_bytes -= torch.cuda.memory_allocated(device)
    run_bytes = _BYTES_PER_ACTIVATION * measure_footprint(run).activation_count + _BYTES_PER_WEIGHT * run.state.shape[1]
    return max(1, min(MAX_STACK_SIZE, free_bytes // run_bytes, _MAX_WINDOW_COUNT // run.window_count))


@dataclass(frozen=True)
class Ended:
    """A generator has returned `value`, or raised `error`."""

    value: Any = None
    error: Exception | None = None


def _resume_generator(generator: Generator[Any, None, Any], error: Exception | None) -> Any:
    try:
        return generator.throw(error) if error else next(generator)
    except StopIteration as end:
        return Ended(end.value)
    except Exception as raised:
        return Ended(error=raised)


class StackScheduler(Generic[Key]):
    """Serves the `StepRequest`s of the generators in `generators`, to which the caller may add at any time.

    One stack is in memory at a time: the earliest run's, with as many compatible runs as `stack_size` or the GPU's
    memory allows. The other runs wait.
    """

    def __init__(self, stack_size: int | None = None) -> None:
        self.generators: dict[Key, Generator[Any, None, Any]] = {}
        self._stack_size = stack_size
        self._size_limits: dict[Hashable, int] = {}
        self._members: list[NetworkRun] = []
        self._stack: RunStack | None = None
        self._requests: dict[Key, StepRequest] = {}

    def iterate_events(self) -> Iterator[tuple[Key, Any]]:
        """Yield each generator's key with what it yields and then with its `Ended`, until no generator is left."""
        try:
            while self.generators:
                yield from self.run_round()
        finally:
            self.close()

    def run_round(self) -> Iterator[tuple[Key, Any]]:
        """Resume each generator that is not waiting for steps, once. If all are waiting, train a stack first."""
        failed_keys, error = [], None
        if self._requests.keys() == self.generators.keys():
            error = self._advance([run for key in self.generators for run in self._requests[key].runs])
            if error:
                failed_keys = [key for key, request in self._requests.items() if set(request.runs) & set(self._members)]
            self._requests.clear()
        for key in [key for key in self.generators if key not in self._requests]:
            item = _resume_generator(self.generators[key], error if key in failed_keys else None)
            if isinstance(item, StepRequest):
                self._requests[key] = item
                continue
            if isinstance(item, Ended):
                del self.generators[key]
            yield key, item
        if not self.generators:
            self._free_stack()
            self._members = []

    def remove(self, key: Key) -> None:
        """Stop a generator, which frees its runs' slots."""
        self._requests.pop(key, None)
        self.generators.pop(key).close()

    def close(self) -> None:
        """Stop all generators and free the stack."""
        for key in list(self.generators):
            self.remove(key)
        self._free_stack()

    def _free_stack(self) -> None:
        if self._stack is not None:
            self._stack.close()
        self._stack = None

    def _advance(self, runs: Sequence[NetworkRun]) -> Exception | None:
        """Train a stack until one of its runs reaches its `stop_step`. An error is that of all of `_members`."""
        if not runs:
            return None
        stack_key = runs[0].stack_key
        if stack_key not in self._size_limits:
            self._size_limits[stack_key] = self._stack_size or estimate_stack_size(runs[0])
        members = [run for run in runs if run.stack_key == stack_key][: self._size_limits[stack_key]]
        if members != self._members:
            self._free_stack()
            self._members = members
        try:
            self._stack = self._stack or RunStack(members)
            self._stack.advance(min(run.stop_step - run.step for run in members))
        except Exception as error:
            self._free_stack()
            traceback.clear_frames(error.__traceback__)  # their local variables hold the step's tensors
            if len(members) == 1 or not is_out_of_memory(error):
                return error
            self._size_limits[stack_key] = len(members) // 2
        return None


def map_reports(
    generator: Generator[Any, None, Result], convert: Callable[[Any], Item]
) -> Generator[Item | StepRequest, None, Result]:
    """Return `generator` with `convert` applied to all that it yields apart from its `StepRequest`s."""
    with closing(generator):
        while True:
            try:
                item = next(generator)
            except StopIteration as end:
                return end.value
            yield item if isinstance(item, StepRequest) else convert(item)


def train_alone(generator: Generator[Item | StepRequest, None, Result]) -> Generator[Item, None, Result]:
    """Return `generator` with its `StepRequest`s served."""
    scheduler = StackScheduler[None]()
    scheduler.generators[None] = generator
    for _, item in scheduler.iterate_events():
        if isinstance(item, Ended):
            break
        yield item
    if item.error:
        raise item.error
    return item.value
