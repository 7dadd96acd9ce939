"""torch's fused AdamW in its functional form. The optimizer classes import the compiler, which costs over a second."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
OptimizerState = dict[str, Tensor]  # the moments, and `step`


def create_optimizer_state(weights: Tensor) -> OptimizerState:
    """Return AdamW's state for `weights` before the first step."""
    moments = {name: torch.zeros_like(weights) for name in MOMENT_NAMES}
    return {**moments, "step": weights.new_zeros((), dtype=torch.float32)}


@torch.no_grad()
def apply_adamw(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    states: Sequence[OptimizerState],
    *,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Update `weights` and `states` in place, with torch's default β and ε. All tensors must be contiguous."""
    means, squares, steps = ([state[name] for state in states] for name in (*MOMENT_NAMES, "step"))
    adamw(
        list(weights),
        list(gradients),
        means,
        squares,
        [],
        steps,
        fused=True,
        lr=learning_rate,
        weight_decay=weight_decay,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
