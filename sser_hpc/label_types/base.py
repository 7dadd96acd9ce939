"""The interface of a label type. Losses use only methods of their tensors, so no module here imports torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sser_hpc.label_types.output_scaling import OutputScaling

if TYPE_CHECKING:
    from torch import Tensor

    from sser_hpc.corpora.clips import Clip

Cells = dict[str, str | float]  # of one row of predictions.csv, by header
Columns = Mapping[str, Sequence[str]]  # of a predictions.csv, by header


@dataclass(frozen=True, slots=True)
class StoredLabel:
    """The label fields of a `Clip`, as read from predictions.csv."""

    label: str = ""
    votes: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class LabelType(ABC):
    """A kind of label. `names` are a model's outputs: its classes or dimensions.

    Attributes:
        name: As in `Task.label_type` and model.json.
        loss_name: The key of the supervised loss in metrics.jsonl.
        primary_metric: The score that validation and sweeps maximise, unless the spec names another.
        metric_names: The scores that `compute_metric` takes.
        validation_metrics: The scores that each evaluation during training logs, besides the primary one.
        label_term_count: How many of the first terms of `read_clip_sums` depend on the labels alone.
        has_classes: Whether predictions are probabilities, which label-free selection and explanations need.
        model_format: The first format of model.json whose readers know this type.
    """

    name: ClassVar[str]
    loss_name: ClassVar[str]
    primary_metric: ClassVar[str]
    metric_names: ClassVar[tuple[str, ...]]
    validation_metrics: ClassVar[tuple[str, ...]]
    label_term_count: ClassVar[int]
    has_classes: ClassVar[bool]
    model_format: ClassVar[int]

    @abstractmethod
    def is_labelled(self, clip: "Clip | StoredLabel") -> bool:
        """Return whether `encode_targets` accepts `clip`."""

    @abstractmethod
    def encode_targets(self, clips: Sequence["Clip | StoredLabel"], names: Sequence[str]) -> np.ndarray:
        """Return the float32 (clip_count, output_count) targets of the labelled `clips`."""

    @abstractmethod
    def compute_clip_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return a weight, for a sampler or a loss, for each row of `targets`. The weights sum to 1."""

    @abstractmethod
    def fit_output_scaling(self, targets: np.ndarray) -> OutputScaling:
        """Return the scaling that standardises the training `targets` for a network."""

    @abstractmethod
    def compute_loss(
        self,
        outputs: "Tensor",
        targets: "Tensor",
        *,
        weights: "Tensor | None" = None,
        class_weights: "Tensor | None" = None,
        label_smoothing: float = 0.0,
    ) -> "Tensor":
        """Return the float32 loss of each batch, of shape (...). It never synchronises, so a CUDA graph can capture it.

        Args:
            outputs: (..., row_count, output_count), before the activation. Leading axes index independent runs.
            targets: Standardised rows of `encode_targets`, of the same shape.
            weights: (..., row_count). A padded row has weight 0 and any finite values.
            class_weights: (..., output_count). Only classification reads it.
            label_smoothing: Only classification reads it.
        """

    @abstractmethod
    def apply_activation(self, outputs: "Tensor") -> "Tensor":
        """Apply the output activation to the last axis of `outputs`."""

    @abstractmethod
    def apply_array_activation(self, outputs: np.ndarray) -> np.ndarray:
        """Apply the output activation to the last axis of the array `outputs`."""

    @abstractmethod
    def mask_classes(self, predictions: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Return `predictions` for a corpus that has only the classes in the mask `allowed`."""

    @abstractmethod
    def compute_validation_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return the loss of activated `predictions` against rows of `encode_targets`, without weights or smoothing."""

    @abstractmethod
    def compute_scores(
        self, clips: Sequence["Clip | StoredLabel"], predictions: np.ndarray, names: Sequence[str]
    ) -> dict[str, Any]:
        """Return the fields of `Scores` for the (clip_count, output_count) `predictions` of the labelled `clips`."""

    @abstractmethod
    def compute_metric(self, name: str, sums: np.ndarray) -> np.ndarray:
        """Return the score `name`, of shape (...), from totals of `read_clip_sums`: (..., term_count, output_count)."""

    @abstractmethod
    def get_prediction_columns(self, names: Sequence[str]) -> list[str]:
        """Return the header, in predictions.csv, of each output."""

    @abstractmethod
    def get_label_columns(self, names: Sequence[str]) -> list[str]:
        """Return the header, in predictions.csv, of each output's target."""

    @abstractmethod
    def format_prediction(self, prediction: np.ndarray, names: Sequence[str]) -> Cells:
        """Return the cells of one clip's `prediction`."""

    @abstractmethod
    def format_label(self, clip: "Clip", names: Sequence[str]) -> Cells:
        """Return the cells of the label of `clip`. An omitted cell is empty."""

    @abstractmethod
    def read_labels(self, columns: Columns, names: Sequence[str]) -> list[StoredLabel]:
        """Return each row's label from the cells of `format_label`."""

    @abstractmethod
    def read_clip_sums(self, columns: Columns, names: Sequence[str]) -> np.ndarray:
        """Return (row_count, term_count, output_count) terms that add over clips.

        The first is 1 for each output that the row is labelled with. An unscored row has zeros.
        """
