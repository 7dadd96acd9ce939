"""The loss of fine-tuning: that of the probe, whose weights stay fixed, plus any adaptation loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.errors import NonRetryableError
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.adaptation.base import AdaptationBatch, AdaptationLoss, NetworkShape
from sser_hpc.methods.adaptation.factory import create_adaptation_loss
from sser_hpc.methods.adaptation.plugin import PluginLoss
from sser_hpc.methods.adaptation.registry import ADAPTATION_LOSSES
from sser_hpc.methods.interface import TrainingContext
from sser_hpc.methods.linear.predictor import LinearPredictor
from sser_hpc.training.devices import upload_array


def _create_adaptation_loss(context: TrainingContext, width: int) -> tuple[AdaptationLoss | None, float]:
    """Return the loss for embeddings of `width`, if there is one, and its default weight."""
    spec = context.spec
    shape = NetworkShape(width, tuple(context.task.classes), context.task.label_type)
    if not spec.finetune.loss:
        return PluginLoss(shape, spec.plugins) if spec.plugins.loss else None, 1.0
    definition = ADAPTATION_LOSSES[spec.finetune.loss]
    if shape.label_type not in definition.label_types:
        raise NonRetryableError(f"finetune.loss `{spec.finetune.loss}` does not support {shape.label_type}.")
    return create_adaptation_loss(spec.finetune.loss, shape), definition.default_weight


class ProbeObjective(nn.Module):
    """The loss terms of a batch of vectors under `probe`. Its only parameters are the adaptation loss's."""

    def __init__(self, context: TrainingContext, probe: LinearPredictor) -> None:
        super().__init__()
        task = context.task
        self._config = context.spec.finetune
        self._device = context.device
        self._label_type = get_label_type(task.label_type)
        targets = self._label_type.encode_targets(task.train, task.classes)
        output_scaling = self._label_type.fit_output_scaling(targets)
        self._targets = output_scaling.standardize_targets(targets)
        self.source_weights = self._label_type.compute_clip_weights(targets)

        # The head predicts in the labels' units, and the losses take standardised outputs.
        weights, bias = probe.head.weights[:-1], probe.head.weights[-1]
        self._weights = upload_array((weights / (output_scaling.scale or 1)).astype(np.float32), self._device)
        self._bias = upload_array(output_scaling.standardize_targets(bias).astype(np.float32), self._device)

        self.adaptation_loss, default_weight = _create_adaptation_loss(context, len(weights))
        self.adaptation_weight = self._config.loss_weight or default_weight
        self.reads_target = self.adaptation_loss is not None and self.adaptation_loss.needs_target
        self._clips = task.train + task.target if self.reads_target else task.train
        self._store = context.store
        scaling = probe.reader.scaling.fit_missing_groups(self._clips, partial(probe.reader.read, context.store))
        self._reader = replace(probe.reader, scaling=scaling)
        self.to(self._device)

    @property
    def term_names(self) -> list[str]:
        return [self._label_type.loss_name] + (["adaptation"] if self.adaptation_loss else [])

    def _scale_vectors(self, vectors: Tensor, indices: Sequence[int]) -> Tensor:
        affine_map = self._reader.compute_affine_map([self._clips[index] for index in indices], self._store)
        offsets, factors = (upload_array(values.astype(np.float32), self._device) for values in affine_map)
        return (vectors - offsets) * factors

    def forward(self, vectors: Tensor, indices: Sequence[int]) -> list[Tensor]:
        """Return the terms for the `vectors` of the clips `indices`, numbered as in `BatchSampler`."""
        source_count = self._config.batch_size
        embeddings = self._scale_vectors(vectors, indices)
        outputs = torch.addmm(self._bias, F.dropout(embeddings, self._config.dropout), self._weights)
        targets = upload_array(self._targets[indices[:source_count]], self._device)
        smoothing = self._config.label_smoothing
        terms = [self._label_type.compute_loss(outputs[:source_count], targets, label_smoothing=smoothing)]
        if self.adaptation_loss:
            # The losses expect columns of unit variance, where the probe's vectors have unit norm.
            source, target = (embeddings[None] * embeddings.shape[1] ** 0.5).tensor_split([source_count], dim=1)
            predictions = self._label_type.apply_activation(outputs)[None].tensor_split([source_count], dim=1)
            terms.append(self.adaptation_loss(AdaptationBatch(source, target, targets[None], *predictions))[0])
        return terms
