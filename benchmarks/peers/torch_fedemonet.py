"""FedEmoNet's training steps in idiomatic PyTorch and Opacus.

Each builder takes a fresh network and one batch, already on their device, and returns a step to time.
"""

from collections.abc import Callable

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

Step = Callable[[], None]

LEARNING_RATE = 1e-4
WEIGHT_DECAY = 1e-4
LABEL_SMOOTHING = 0.1
MU = 0.01
CLIP_NORM = 1.0
NOISE_MULTIPLIER = 1.0


def build_plain_step(model: nn.Module, inputs: tuple[Tensor, ...], labels: Tensor) -> Step:
    """Build a FedProx step with the proximal term in the loss."""
    optimizer = _build_adamw(model)
    criterion = nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING)
    pairs = _pair_with_anchors(model)

    def step() -> None:
        optimizer.zero_grad()
        proximal = sum((weight - anchor).square().sum() for weight, anchor in pairs)
        (criterion(model(*inputs), labels) + MU / 2 * proximal).backward()
        optimizer.step()

    return step


def build_opacus_hooks_step(model: nn.Module, inputs: tuple[Tensor, ...], labels: Tensor) -> Step:
    """Build a DP-SGD step that materialises per-clip gradients."""
    optimizer = DPOptimizer(
        _build_adamw(model), noise_multiplier=NOISE_MULTIPLIER, max_grad_norm=CLIP_NORM, expected_batch_size=len(labels)
    )
    criterion = nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING)
    return _build_private_step(GradSampleModule(model), optimizer, criterion, inputs, labels)


def build_opacus_ghost_step(model: nn.Module, inputs: tuple[Tensor, ...], labels: Tensor) -> Step:
    """Build a DP-SGD step that uses ghost norms and a second backward pass."""
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP_NORM, use_ghost_clipping=True)
    optimizer = DPOptimizerFastGradientClipping(
        _build_adamw(model), noise_multiplier=NOISE_MULTIPLIER, max_grad_norm=CLIP_NORM, expected_batch_size=len(labels)
    )
    criterion = DPLossFastGradientClipping(wrapped, optimizer, nn.CrossEntropyLoss(label_smoothing=LABEL_SMOOTHING))
    return _build_private_step(wrapped, optimizer, criterion, inputs, labels)


def _build_private_step(
    model: nn.Module, optimizer: DPOptimizer, criterion: Callable, inputs: tuple[Tensor, ...], labels: Tensor
) -> Step:
    pairs = _pair_with_anchors(model)

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        criterion(model(*inputs), labels).backward()
        optimizer.pre_step()  # clips and adds noise; a proximal term in the loss would be lost here
        with torch.no_grad():
            for weight, anchor in pairs:
                weight.grad.add_(weight - anchor, alpha=MU)
        optimizer.original_optimizer.step()

    return step


def _build_adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def _pair_with_anchors(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    return [(weight, weight.detach().clone()) for weight in model.parameters()]


STEP_BUILDERS = {"plain": build_plain_step, "hooks": build_opacus_hooks_step, "ghost": build_opacus_ghost_step}
