"""Several networks of one architecture as one batched network, with their weights and AdamW's state in flat buffers.

The batched network takes all runs' batches end to end, (run_count * batch, ...), so only the layers with parameters
differ from the plain network. This is horizontal fusion (Wang et al., 2021). No operation mixes two runs' values.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.training.optimizer import MOMENT_NAMES, apply_adamw

_ALIGNMENT = 16  # values: matrix kernels are fastest from aligned addresses
_GPU_CHUNK_COUNT = 32  # the fused AdamW kernel gives a small tensor one thread block, so it gets at least this many


class StackedLinear(nn.Module):
    weight: Tensor  # (run_count, out, in)
    bias: Tensor  # (run_count, out)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(len(self.weight), -1, x.shape[-1])
        return torch.baddbmm(self.bias[:, None], rows, self.weight.mT).view(*x.shape[:-1], -1)


class StackedLayerNorm(nn.Module):
    weight: Tensor  # (run_count, width)
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        rows = F.layer_norm(x, x.shape[-1:]).view(len(self.weight), -1, x.shape[-1])
        return torch.addcmul(self.bias[:, None], rows, self.weight[:, None]).view(x.shape)


_STACKED_LAYERS: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: StackedLinear, nn.LayerNorm: StackedLayerNorm}


class ParameterLayout:
    """Where each trainable parameter of a network lies in a flat vector."""

    def __init__(self, network: nn.Module) -> None:
        trainable = [(name, parameter) for name, parameter in network.named_parameters() if parameter.requires_grad]
        self._shapes = {name: parameter.shape for name, parameter in trainable}
        self._offsets = {}
        size = 0
        for name, parameter in trainable:
            self._offsets[name] = size
            size += _round_up(parameter.numel(), _ALIGNMENT)
        self.size = _round_up(size, _ALIGNMENT * _GPU_CHUNK_COUNT)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Return a view of `flat`, which is (..., size), for each parameter's name."""
        return {
            name: flat.narrow(-1, self._offsets[name], shape.numel()).view((*flat.shape[:-1], *shape))
            for name, shape in self._shapes.items()
        }


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _build_batched_network(template: nn.Module, layout: ParameterLayout, weights: Tensor) -> nn.Module:
    """Return a copy of `template` whose parameters are views of `weights`, which is (run_count, size)."""
    network = copy.deepcopy(template)
    if len(weights) > 1:
        for name, layer in list(network.named_modules()):
            if type(layer) in _STACKED_LAYERS:
                network.set_submodule(name, _STACKED_LAYERS[type(layer)]())
    for name, view in layout.split(weights.squeeze(0)).items():
        layer_name, _, parameter_name = name.rpartition(".")
        setattr(network.get_submodule(layer_name), parameter_name, nn.Parameter(view))
    return network


class ModelStack:
    """Trains the runs whose states it is given, each with its own learning rate, weight decay and step count.

    Args:
        template: A network of the runs' architecture.
        states: For each run, (3, size): its weights and AdamW's two moments, in the order of `ParameterLayout`.
        step_counts: The steps that each run has taken.
        dtype: The precision of the batched network. The weights that AdamW updates are always float32.
        is_plugin: Train `template` itself, alone. Its code may hold buffers or move its parameters' storage.
    """

    def __init__(
        self,
        template: nn.Module,
        states: Sequence[Tensor],
        step_counts: Sequence[int],
        dtype: torch.dtype,
        *,
        is_plugin: bool,
    ) -> None:
        layout = ParameterLayout(template)
        self.states = torch.stack(list(states), dim=1)  # (3, run_count, size)
        self._weights = self.states[0]
        self._gradient, self._direction = torch.zeros_like(self.states[:2])
        self._network_weights = self._weights if is_plugin else self._weights.to(dtype)
        self.network = template if is_plugin else _build_batched_network(template, layout, self._network_weights)
        weight_views = layout.split(self._weights.squeeze(0))
        self._parameters: list[Tensor] = [self.network.get_parameter(name) for name in weight_views]
        self._gradient_views = list(layout.split(self._gradient.squeeze(0)).values())
        self._copy_sources = list(weight_views.values()) if is_plugin else [self._weights]
        self._copy_targets = self._parameters if is_plugin else [self._network_weights]

        chunk_count = _GPU_CHUNK_COUNT if len(states) == 1 and self._weights.is_cuda else 1
        steps = torch.tensor(step_counts, dtype=torch.float32).repeat_interleave(chunk_count).to(self._weights.device)
        self._direction_chunks, self._gradient_chunks, *moment_chunks = (
            tensor.view(len(steps), -1).unbind() for tensor in (self._direction, self._gradient, *self.states[1:])
        )
        self._chunk_states = [
            dict(zip((*MOMENT_NAMES, "step"), tensors, strict=True))
            for tensors in zip(*moment_chunks, steps, strict=True)
        ]
        self.mutable_tensors = [*self.states, steps, *self._copy_targets, *self.network.buffers()]

    def update(self, loss: Tensor, learning_rates: Tensor, decay_factors: Tensor) -> None:
        """Take an AdamW step on `loss`, the sum of the runs' losses. The other arguments are (run_count,)."""
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
        with torch.no_grad():
            torch._foreach_copy_(self._gradient_views, gradients)
            # AdamW takes one learning rate. From zero and at rate 1 it gives the direction, which each run then scales.
            self._direction.zero_()
            apply_adamw(
                self._direction_chunks, self._gradient_chunks, self._chunk_states, learning_rate=1, weight_decay=0
            )
            self._weights.mul_(decay_factors[:, None]).addcmul_(self._direction, learning_rates[:, None])
            if self._copy_targets[0] is not self._weights:
                torch._foreach_copy_(self._copy_targets, self._copy_sources)
