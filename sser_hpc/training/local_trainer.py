"""A federated client's step: AdamW on loss + (mu / 2) |w - anchor|², with or without DP-SGD (FedEmoNet's eq. 1)."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.label_types.registry import get_label_type
from sser_hpc.models.adapter import Adapter
from sser_hpc.privacy.clipping import Clipper, record_layer_calls
from sser_hpc.privacy.randomness import Randomness
from sser_hpc.training.devices import use_mixed_precision
from sser_hpc.training.optimizer import MOMENT_NAMES, OptimizerState, apply_adamw, create_optimizer_state
from sser_hpc.training.step_executor import Execution, StepExecutor

_ALIGNMENT = 16  # values: matrix kernels are fastest from 64-byte addresses
_CPU_BF16_MIN_WEIGHT_COUNT = 1 << 20  # in a smaller network, the casts cost a CPU as much as bf16 saves
_CPU_CHUNK_SIZE = 1 << 17  # values updated at a time, so that they stay in cache from the proximal term to AdamW
_MAX_CLIPPED_ROW_COUNT = 128  # in one pass, which bounds the memory that a large Poisson sample takes
_MIN_MANUAL_GRADIENT_SIZE = 1 << 16  # weights of a linear layer whose gradient a CPU computes without autograd


@dataclass(frozen=True)
class DpSgd:
    """The parameters of a client's DP-SGD steps."""

    clip_norm: float
    noise_multiplier: float
    expected_batch_size: float  # divides the sum, because the sample's actual size is private
    randomness: Randomness


def choose_padded_size(expected_batch_size: int) -> int:
    """Return a row count that fits about 95% of Poisson samples of `expected_batch_size`, up to one pass's limit."""
    return min(_MAX_CLIPPED_ROW_COUNT, 4 * math.ceil((expected_batch_size + 1.5 * math.sqrt(expected_batch_size)) / 4))


class LocalTrainer:
    """A trainer of `model`, whose trainable parameters become views of the flat float32 tensor `weights`.

    A batch's `targets` are (row_count, output_count) rows of the label type's `encode_targets`. Padding rows are NaN.

    Move the model to its device first, and from then on change `weights` only in place. Clients can share one trainer:
    each copies the global weights in and calls `set_state` with its optimizer state. Steps put the model in
    training mode, and never wait for a GPU.

    Only the gradient is a CUDA graph. The noise must stay outside it, and the update, which is a few kernels over flat
    buffers, then works on any client's state in place.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        learning_rate: float,
        weight_decay: float,
        label_smoothing: float,
        mu: float,
        label_type: str = "classification",
        is_plugin: bool = False,
    ) -> None:
        self.model = model
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.label_smoothing = label_smoothing
        self.mu = mu
        self._adapter: Adapter | None = getattr(model, "adapter", None)
        self._label_type = get_label_type(label_type)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.weights, self.gradient = _flatten_parameters(parameters)
        self._gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        self._state: OptimizerState | None = None
        self._row_count: int | None = None
        # A reference cycle would keep every finished run's buffers and graph until a full garbage collection.
        trainer = weakref.proxy(self)
        self._plain_executor = StepExecutor(partial(LocalTrainer._compute_gradient, trainer), [self.gradient])
        self._private_executor = StepExecutor(partial(LocalTrainer._compute_clipped_sum, trainer), [self.gradient])
        self.execution: Execution = self._plain_executor.execution

        is_cpu = self.weights.device.type == "cpu"
        self._chunk_size = min(_CPU_CHUNK_SIZE, len(self.weights)) if is_cpu else len(self.weights)
        # Autograd allocates each weight gradient afresh. On a CPU the page faults cost as much as the product itself.
        # A plug-in may use a layer's weight more than once, which only autograd handles.
        self._manual_layers = [
            layer
            for layer in model.modules()
            if is_cpu
            and not is_plugin
            and type(layer) is nn.Linear
            and layer.weight.requires_grad
            and layer.weight.numel() >= _MIN_MANUAL_GRADIENT_SIZE
        ]
        manual_weights = {layer.weight for layer in self._manual_layers}
        self._autograd_parameters = [parameter for parameter in parameters if parameter not in manual_weights]

    def fix_batch_shape(
        self, input_shapes: Sequence[Sequence[int]], row_count: int, class_count: int, *, private: bool
    ) -> None:
        """Pad every batch to `row_count` rows from now on and, on a GPU, capture the step as a CUDA graph.

        The graph is checked on generated data, so that its outcome reveals nothing about any clip.

        Args:
            input_shapes: The shape of each of the model's arguments for one clip.
            row_count: At least the size of a plain batch. A larger Poisson sample takes several passes.
            class_count: The number of the model's outputs.
            private: Whether the steps will be those of DP-SGD.
        """
        self._row_count = row_count
        self._prepare_model()
        device = self.weights.device
        generator = torch.Generator(device).manual_seed(0)
        inputs = [torch.rand(row_count, *shape, device=device, generator=generator) for shape in input_shapes]
        targets = torch.eye(class_count, device=device)[torch.arange(row_count, device=device) % class_count]
        executor = self._private_executor if private else self._plain_executor
        executor.capture([targets, torch.ones(2 if private else class_count, device=device), *inputs])
        self.execution = executor.execution

    def create_state(self) -> OptimizerState:
        """Return AdamW's initial state, as tensors that safetensors can save."""
        return create_optimizer_state(self.weights)

    def set_state(self, state: OptimizerState) -> None:
        """Make later steps update `state` in place. Nothing is copied, so it must be on the model's device."""
        expected_shapes = {"exp_avg": self.weights.shape, "exp_avg_sq": self.weights.shape, "step": ()}
        device = self.weights.device
        for name, shape in expected_shapes.items():
            tensor = state.get(name)
            if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (shape, torch.float32, device):
                raise ValueError(f"The optimizer's {name} must be float32, {tuple(shape)}, on {device}.")
        self._state = state

    @property
    def state(self) -> OptimizerState:
        """The current optimizer state: a new one, until `set_state` is called."""
        if self._state is None:
            self._state = self.create_state()
        return self._state

    def step(self, anchor: Tensor, class_weights: Tensor, targets: Tensor, *inputs: Tensor) -> None:
        """Take a FedProx step towards `anchor`, the round's global weights, on `inputs` and `targets`.

        `class_weights` weighs the loss of each class.
        """
        self.compute_gradient(class_weights, targets, *inputs)
        self.update_weights(anchor)

    def compute_gradient(self, class_weights: Tensor, targets: Tensor, *inputs: Tensor) -> None:
        """Overwrite `gradient` with that of the mean loss on `inputs` and `targets`, weighted by `class_weights`."""
        self._prepare_model()
        targets, *padded_inputs = self._pad_batch(targets, *inputs)
        self._plain_executor(targets, class_weights, *padded_inputs)

    def take_private_step(self, anchor: Tensor, dp_sgd: DpSgd, targets: Tensor, *inputs: Tensor) -> None:
        """Take a step of `dp_sgd` towards `anchor` on `inputs` and `targets`, a Poisson sample of any size.

        The model does not run on an empty sample.
        """
        self._prepare_model()
        scale = 1 / dp_sgd.expected_batch_size
        clipping = self.gradient.new_full([2], scale)
        clipping[0].fill_(dp_sgd.clip_norm)
        self._sum_clipped_gradients(clipping, targets, *inputs)
        dp_sgd.randomness.add_noise(self.gradient, dp_sgd.noise_multiplier * dp_sgd.clip_norm * scale)
        self.update_weights(anchor)

    def _sum_clipped_gradients(self, clipping: Tensor, *batch: Tensor) -> None:
        """A sample is never truncated, which would void the accounting."""
        if not len(batch[0]):
            self.gradient.zero_()
            return
        parts = zip(*(tensor.split(self._row_count or _MAX_CLIPPED_ROW_COUNT) for tensor in batch), strict=True)
        for index, part in enumerate(parts):
            earlier_sum = self.gradient.clone() if index else None
            targets, *inputs = self._pad_batch(*part)
            self._private_executor(targets, clipping, *inputs)
            if earlier_sum is not None:
                self.gradient.add_(earlier_sum)

    def _pad_batch(self, targets: Tensor, *inputs: Tensor) -> list[Tensor]:
        missing_count = (self._row_count or len(targets)) - len(targets)
        if missing_count < 0:
            raise ValueError(f"A batch of {len(targets)} clips exceeds row_count = {self._row_count}.")
        if not missing_count:
            return [targets, *inputs]
        padded_inputs = (F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing_count)) for x in inputs)
        return [F.pad(targets, (0, 0, 0, missing_count), value=math.nan), *padded_inputs]

    def _compute_outputs(self, inputs: Sequence[Tensor]) -> Tensor:
        with use_mixed_precision(self.weights.device, on_cpu=len(self.weights) >= _CPU_BF16_MIN_WEIGHT_COUNT):
            return self.model(*inputs).float()

    def _compute_gradient(self, targets: Tensor, class_weights: Tensor, *inputs: Tensor) -> None:
        row_weights = _get_row_weights(targets)
        with record_layer_calls(self._manual_layers) as calls:
            outputs = self._compute_outputs(inputs)
        loss = self._label_type.compute_loss(
            outputs,
            targets.nan_to_num(),
            weights=row_weights,
            class_weights=class_weights,
            label_smoothing=self.label_smoothing,
        )
        if self._adapter is not None:
            loss = loss + (self._adapter.compute_offset_losses(inputs[-1]) * row_weights).sum() / row_weights.sum()
        edges = [edge for _, edge in calls.values()]
        gradients = torch.autograd.grad(loss, [*edges, *self._autograd_parameters])  # type: ignore[arg-type]
        for (layer, (x, _)), backprop in zip(calls.items(), gradients[: len(edges)], strict=True):
            factors = backprop.flatten(0, -2).T, x.flatten(0, -2).to(backprop.dtype)
            out = self._gradients[layer.get_parameter("weight")]
            if backprop.dtype != out.dtype:
                out.copy_(torch.mm(*factors))
            else:
                torch.mm(*factors, out=out)
        torch._foreach_copy_(
            [self._gradients[parameter] for parameter in self._autograd_parameters], gradients[len(edges) :]
        )

    def _compute_clipped_sum(self, targets: Tensor, clipping: Tensor, *inputs: Tensor) -> None:
        clip_norm, scale = clipping.unbind()

        def compute_clip_losses() -> Tensor:
            single_row_batches = self._compute_outputs(inputs)[:, None], targets.nan_to_num()[:, None]
            losses = self._label_type.compute_loss(*single_row_batches, label_smoothing=self.label_smoothing)
            if self._adapter is not None:
                losses = losses + self._adapter.compute_offset_losses(inputs[-1])
            return losses * _get_row_weights(targets)

        self._clipper.compute_clipped_sum(compute_clip_losses, clip_norm=clip_norm, scale=scale)

    @cached_property
    def _clipper(self) -> Clipper:
        return Clipper(self.model)

    def _prepare_model(self) -> None:
        # The caller may have scored the model, or cleared its gradients, since the last step.
        if not self.model.training:
            self.model.train()
        for parameter, gradient in self._gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient

    @torch.no_grad()
    def update_weights(self, anchor: Tensor) -> None:
        """Add the proximal gradient, which uses no private data and so comes after clipping and noise, then step."""
        if self.mu and anchor.data_ptr() == self.weights.data_ptr():
            raise ValueError("`anchor` aliases the trainer's weights, so the proximal term would be zero. Pass a copy.")
        state = self.state
        buffers = self.weights, self.gradient, anchor, *(state[name] for name in MOMENT_NAMES)
        chunks = zip(*(tensor.split(self._chunk_size) for tensor in buffers), strict=True)
        for weights, gradient, anchor_values, exp_avg, exp_avg_sq in chunks:
            if self.mu:
                gradient.add_(weights - anchor_values, alpha=self.mu)
            # AdamW increments the step count on each call, so each chunk gets a copy.
            chunk_state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "step": state["step"].clone()}
            apply_adamw(
                [weights], [gradient], [chunk_state], learning_rate=self.learning_rate, weight_decay=self.weight_decay
            )
        state["step"] += 1


def _get_row_weights(targets: Tensor) -> Tensor:
    """Return 0 for each padding row of `targets`, and 1 for the others."""
    return targets[:, 0].isfinite().float()


def _flatten_parameters(parameters: list[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Move the parameters into one buffer and their gradients into another, with the same layout on every device."""
    # Unaligned sizes go last, so that the rest start at aligned addresses without padding.
    parameters = sorted(parameters, key=lambda parameter: parameter.numel() % _ALIGNMENT != 0)
    sizes = [parameter.numel() for parameter in parameters]
    weights = torch.empty(sum(sizes), dtype=torch.float32, device=parameters[0].device)
    gradient = torch.zeros_like(weights)
    for parameter, values, gradient_values in zip(parameters, weights.split(sizes), gradient.split(sizes), strict=True):
        parameter.data = _view_as_parameter(values, parameter.shape).copy_(parameter.detach())
        parameter.grad = _view_as_parameter(gradient_values, parameter.shape)
    return weights, gradient


def _view_as_parameter(flat_values: Tensor, shape: torch.Size) -> Tensor:
    if len(shape) != 4:
        return flat_values.view(shape)
    # Channels-last kernels make the activations channels-last too, which is faster in oneDNN, cuDNN and max pooling.
    out_channel_count, in_channel_count, height, width = shape
    return flat_values.view(out_channel_count, height, width, in_channel_count).permute(0, 3, 1, 2)
