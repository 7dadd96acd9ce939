"""Dropout from a mask that is an input of the step, so that a run's draws do not depend on the rest of its stack."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def apply_dropout_mask(network: nn.Module, mask: Tensor) -> Iterator[None]:
    """Have each `nn.Dropout` of `network`, which is in evaluation mode, use the next columns of `mask`.

    `mask` is boolean and (run_count, mask_size). It has no columns where the network has no dropout.
    """
    offset = 0

    def drop_values(layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
        nonlocal offset
        size = output.numel() // len(mask)
        kept = mask[:, offset : offset + size]
        offset += size
        return (output.reshape(kept.shape) * kept).view(output.shape) / (1 - layer.p)

    with ExitStack() as hooks:
        if mask.numel():
            for layer in network.modules():
                if isinstance(layer, nn.Dropout):
                    hooks.enter_context(layer.register_forward_hook(drop_values))
        yield
