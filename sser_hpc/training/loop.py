"""The training loop of every network and federated client.

Random numbers are drawn on the host for a block of steps at a time and uploaded together, so that a step only reads
tensors that are already on the device and the host never waits for it.
"""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

BLOCK_STEP_COUNT = 25


def run_steps(
    step: Callable[..., object], load_block: Callable[[range], Sequence[Iterable[Tensor]]], step_count: int
) -> None:
    """Call `step` with one batch after another.

    Args:
        step: Takes one tensor from each of the iterables that `load_block` returns.
        load_block: Given consecutive step indices from 0, returns an iterable over those steps for each argument.
        step_count: The number of steps.
    """
    for first_index in range(0, step_count, BLOCK_STEP_COUNT):
        indices = range(first_index, min(first_index + BLOCK_STEP_COUNT, step_count))
        for batch in zip(*load_block(indices), strict=True):
            step(*batch)
