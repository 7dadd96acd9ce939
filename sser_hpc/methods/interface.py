"""The inputs and outputs of a method.

A method is a generator function `train(context)`. It resumes from whatever it saved in `context.directory`, yields
`Progress` during training, and returns a `TrainingResult`. A network yields a `StepRequest` to have its steps executed,
possibly in a stack with other runs. A method never sees a test or target label. Its definition also has
`load(description, tensors, device)`, which creates a `Predictor` from model.json and weights.safetensors alone.

Under regression, every array of `probabilities` holds predicted values instead, in the labels' own units.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from sser_hpc.cluster.machine import TaskGroup
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.errors import NonRetryableError
from sser_hpc.features.store import FeatureSource, FeatureStore
from sser_hpc.label_types import get_label_type
from sser_hpc.reasons import RunWarning
from sser_hpc.spec.schema import Spec
from sser_hpc.training.network_run import StepRequest

PREDICTION_MEMORY_BYTES = 2**30  # bytes of features that a loaded model holds at once


class DivergenceError(NonRetryableError):
    """The error for a loss or weights that are not finite."""


@dataclass(frozen=True)
class TrainingContext:
    """The inputs of one run."""

    spec: Spec
    task: Task
    store: FeatureStore
    directory: Path
    device: torch.device
    memory_bytes: float  # of features that may be held at once
    # Set where several tasks train together. All of them run `train`, and the result of rank 0 is used.
    group: TaskGroup | None = None


@dataclass(frozen=True)
class Progress:
    """The metrics of a run after `step` of its `steps`."""

    step: int
    steps: int
    metrics: dict[str, Any]
    # At an evaluation: (clip_count, class_count) probabilities for "validation", and for "target" if the method adapts.
    probabilities: dict[str, np.ndarray] | None = None


@dataclass(frozen=True)
class TrainingResult:
    """The predictions and the model of a finished run."""

    probabilities: dict[str, np.ndarray]  # for "validation", "test" and "target"
    tensors: dict[str, torch.Tensor]
    description: dict[str, Any]  # what model.json needs to rebuild the network
    details: dict[str, Any] = field(default_factory=dict)  # more fields for results.json
    warnings: Sequence[RunWarning] = field(default_factory=list)
    # The embeddings of some of the task's clips, where that is faster than loading the model and their features again.
    embed: Callable[[Sequence[Clip]], np.ndarray] | None = None
    # Of each training clip, from a model fitted without its speaker. They join the validation clips in calibration.
    cross_validated_probabilities: np.ndarray | None = None


class Predictor(Protocol):
    """A fitted model. `store` holds the clips' features under their digests.

    If it scales by corpus or speaker and has no scaling for a clip's group, it fits one to `clips`. A clip's result
    then depends on the other clips in the call.
    """

    @property
    def scales_by(self) -> str:
        """`corpus`, `speaker`, or `source` where training fixed one scaling for all clips."""

    @property
    def scaled_corpora(self) -> list[str]:
        """The corpora whose scaling it has. Empty unless it scales by corpus."""

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return (clip_count, class_count) probabilities of `clips` in `store`, over all classes and uncalibrated."""

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) inputs of the classifier for `clips` in `store`."""


def predict_held_out_splits(task: Task, predict: Callable[[Sequence[Clip]], np.ndarray]) -> dict[str, np.ndarray]:
    """Return what `predict` gives for the validation, test and target clips of `task`. It gets no empty split."""
    splits = {split: getattr(task, split) for split in ("validation", "test", "target")}
    empty = np.empty((0, len(task.classes)), np.float32)
    return {split: predict(clips) if clips else empty for split, clips in splits.items()}


def predict_held_out_clips(predictor: Predictor, context: TrainingContext) -> dict[str, np.ndarray]:
    """Return the probabilities of `predictor` for the validation, test and target clips of `context`."""
    return predict_held_out_splits(context.task, lambda clips: predictor.predict_probabilities(clips, context.store))


def get_class_mask(task: Task, corpus_name: str) -> np.ndarray:
    """Return, for each class of `task`, whether the corpus `corpus_name` has it."""
    return np.isin(task.classes, task.corpus_classes[corpus_name])


def select_network_weights(tensors: dict[str, torch.Tensor], network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the entries of a model's `tensors` that belong to `network`, without others such as its scaling."""
    return {name: tensors[name] for name in network.state_dict()}


def restrict_to_corpus_classes(task: Task, clips: Sequence[Clip], probabilities: np.ndarray) -> np.ndarray:
    """Restrict each row of `probabilities` to the classes that its clip's corpus, in `clips`, has in `task`.

    The predicted values of a regression are returned unchanged.
    """
    masks = {name: get_class_mask(task, name) for name in task.corpus_classes}
    allowed = np.array([masks[clip.corpus] for clip in clips]).reshape(probabilities.shape)
    return get_label_type(task.label_type).mask_classes(probabilities, allowed)


TrainingGenerator = Generator[Progress | StepRequest, None, TrainingResult]
