"""The loss terms of the small network: the supervised loss, and any adaptation loss."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sser_hpc.methods.adaptation.base import AdaptationBatch, AdaptationLoss
from sser_hpc.methods.window_labels import SupervisedLoss, expand_step_labels
from sser_hpc.models.embedder import Classifier, ClassifierOutput
from sser_hpc.training.network_run import StepNetwork


class ClassifierWithLoss(nn.Module):
    """The layers of `network`, shared with it, and `adaptation_loss`: all that a run trains and checkpoints."""

    def __init__(self, network: Classifier, adaptation_loss: AdaptationLoss) -> None:
        super().__init__()
        self.embedder = network.embedder
        self.classifier = network.classifier
        self.adaptation_loss = adaptation_loss

    def forward(self, x: Tensor) -> ClassifierOutput:
        utterance = self.embedder(x)
        return ClassifierOutput(utterance, self.classifier(utterance))


@dataclass(frozen=True)
class NetworkObjective:
    """`supervised_loss` on the sources and, for a `ClassifierWithLoss`, its adaptation loss."""

    supervised_loss: SupervisedLoss
    adaptation_key: Hashable = None  # the adaptation loss's `stack_key`; None without one
    needs_target: bool = False

    @property
    def term_names(self) -> tuple[str, ...]:
        name = self.supervised_loss.label_type.loss_name
        return (name,) if self.adaptation_key is None else (name, "adaptation")

    def draw_inputs(self, shape: tuple[int, int], rng: np.random.Generator) -> list[np.ndarray]:
        """Return no random inputs, whatever `shape` and `rng` are."""
        return []

    def compute_terms(self, network: StepNetwork, windows: Tensor, labels: Tensor, *random_inputs: Tensor) -> Tensor:
        """Return the (run_count, term_count) loss terms of `network` on `windows`, whose first rows have `labels`."""
        embeddings, logits = (
            output.float().unflatten(0, windows.shape[:2]) for output in network(windows.flatten(0, 1))
        )
        terms = [self.supervised_loss(logits, labels)]
        if self.adaptation_key is not None:
            source_count = labels.shape[1]
            predictions = self.supervised_loss.label_type.apply_activation(logits)
            batch = AdaptationBatch(
                source=embeddings[:, :source_count],
                target=embeddings[:, source_count:],
                labels=expand_step_labels(labels, logits.shape[2]),
                source_predictions=predictions[:, :source_count],
                target_predictions=predictions[:, source_count:],
            )
            terms.append(network.module.get_submodule("adaptation_loss")(batch))
        return torch.stack(terms, dim=1)
