"""Each clip's gradient for one layer, from the layer's input and the gradient at its output.

Clipping needs only the norms and then a weighted sum, so a gradient stays factored wherever that is cheaper.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_ROUNDING_ERROR = 1e-6  # about float32's relative error in a dot product


@dataclass(frozen=True)
class ExplicitGradient:
    """Every clip's gradient, materialised."""

    values: Tensor  # (batch, *the parameter's shape)

    def to_float32(self) -> "ExplicitGradient":
        """Return this gradient in float32."""
        return ExplicitGradient(self.values.float())

    def compute_squared_norms(self) -> Tensor:
        """Return each clip's squared L2 norm."""
        return self.values.flatten(1).square().sum(1)

    def write_weighted_sum(self, weights: Tensor, out: Tensor) -> None:
        """Write to `out` the sum of the clips' gradients, each multiplied by its entry in `weights`."""
        out.copy_((weights @ _zero_non_finite(self.values).flatten(1)).view(out.shape))


@dataclass(frozen=True)
class FactoredGradient:
    """A linear layer's weight gradient, which for clip i is backprops[i]ᵀ inputs[i]."""

    inputs: Tensor  # (batch, tokens, in)
    backprops: Tensor  # (batch, tokens, out)

    def to_float32(self) -> "FactoredGradient":
        """Return this gradient in float32."""
        return FactoredGradient(self.inputs.float(), self.backprops.float())

    def compute_squared_norms(self) -> Tensor:
        """Return |GᵀA|² = <AAᵀ, GGᵀ>, the ghost norm of Li et al. (2022), from two (tokens, tokens) matrices."""
        terms = (self.inputs @ self.inputs.mT) * (self.backprops @ self.backprops.mT)
        # Large terms can cancel, and rounding must not then underestimate the norm.
        return terms.add(terms.abs(), alpha=_ROUNDING_ERROR).sum((1, 2)).abs()

    def write_weighted_sum(self, weights: Tensor, out: Tensor) -> None:
        """Write to `out` the sum of the clips' gradients, each multiplied by its entry in `weights`."""
        backprops = _zero_non_finite(self.backprops * weights[:, None, None])
        torch.mm(backprops.flatten(0, 1).T, _zero_non_finite(self.inputs).flatten(0, 1), out=out)


Gradients = Iterator[tuple[str, ExplicitGradient | FactoredGradient]]  # by the parameter's name in its layer


def _zero_non_finite(values: Tensor) -> Tensor:
    """A clip whose gradient is not finite has weight zero, but zero times NaN would make the sum NaN."""
    return values.nan_to_num(0.0, 0.0, 0.0)


def _compute_linear_gradients(layer: nn.Linear, inputs: Tensor, backprops: Tensor) -> Gradients:
    inputs = inputs.reshape(len(inputs), -1, layer.in_features)
    backprops = backprops.reshape(len(inputs), -1, layer.out_features)
    if 2 * inputs.shape[1] ** 2 < layer.weight.numel():
        yield "weight", FactoredGradient(inputs, backprops)
    else:
        yield "weight", ExplicitGradient(backprops.mT @ inputs)
    if layer.bias is not None:
        yield "bias", ExplicitGradient(backprops.sum(1))


def _compute_convolution_gradients(layer: nn.Conv2d, inputs: Tensor, backprops: Tensor) -> Gradients:
    def compute_weight_gradient(x: Tensor, backprop: Tensor, weight: Tensor, groups: int) -> Tensor:
        geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), groups
        return torch.ops.aten.convolution_backward(backprop, x, weight, None, *geometry, (False, True, False))[1]

    batch_size = len(inputs)
    weight = layer.weight.to(backprops.dtype)
    if _has_high_launch_overhead(inputs):
        # One kernel: the clips become the groups of a single convolution.
        x = inputs.flatten(0, 1)[None]
        backprop = backprops.flatten(0, 1)[None]
        values = compute_weight_gradient(x, backprop, weight.repeat(batch_size, 1, 1, 1), batch_size * layer.groups)
    else:
        # As fast as the batch's ordinary gradient, and without the ninefold copy that unfolding makes.
        clips = zip(inputs.split(1), backprops.split(1), strict=True)
        values = torch.cat(
            [compute_weight_gradient(x, backprop, weight, layer.groups).contiguous() for x, backprop in clips]
        )
    yield "weight", ExplicitGradient(values.reshape(batch_size, *weight.shape))
    if layer.bias is not None:
        yield "bias", ExplicitGradient(backprops.sum((2, 3)))


def _has_high_launch_overhead(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _compute_layer_norm_gradients(layer: nn.LayerNorm, inputs: Tensor, backprops: Tensor) -> Gradients:
    token_shape = (len(inputs), -1, *layer.normalized_shape)
    normalized = F.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
    yield "weight", ExplicitGradient((normalized * backprops).reshape(token_shape).sum(1))
    if layer.bias is not None:
        yield "bias", ExplicitGradient(backprops.reshape(token_shape).sum(1))


def _compute_group_norm_gradients(layer: nn.GroupNorm, inputs: Tensor, backprops: Tensor) -> Gradients:
    position_shape = (len(inputs), layer.num_channels, -1)
    normalized = F.group_norm(inputs, layer.num_groups, eps=layer.eps)
    yield "weight", ExplicitGradient(normalized.mul_(backprops).reshape(position_shape).sum(2))
    if layer.bias is not None:
        yield "bias", ExplicitGradient(backprops.reshape(position_shape).sum(2))


# Looked up by exact type, since a subclass may compute something else. No rule is called on an empty batch.
GRADIENT_RULES: dict[type[nn.Module], Callable[[Any, Tensor, Tensor], Gradients]] = {
    nn.Linear: _compute_linear_gradients,
    nn.Conv2d: _compute_convolution_gradients,
    nn.LayerNorm: _compute_layer_norm_gradients,
    nn.GroupNorm: _compute_group_norm_gradients,
}
