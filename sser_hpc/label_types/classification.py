"""Classes, given as one label or as listeners' votes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sser_hpc.label_types.base import Cells, Columns, LabelType, StoredLabel
from sser_hpc.label_types.calibration import compute_bin_sums, compute_calibration_error
from sser_hpc.label_types.class_metrics import (
    compute_class_metric,
    compute_class_sums,
    compute_confusion,
    compute_vote_scores,
)
from sser_hpc.label_types.output_scaling import OutputScaling

if TYPE_CHECKING:
    from torch import Tensor

    from sser_hpc.corpora.clips import Clip

_MIN_TOTAL_WEIGHT = 1e-12
_MIN_PROBABILITY = 1e-30
_DECIMALS = 6


def _get_class_indices(labels: Sequence[str], names: Sequence[str]) -> np.ndarray:
    indices = {"": -1} | {name: index for index, name in enumerate(names)}
    return np.array([indices[label] for label in labels], int)


class Classification(LabelType):
    """A target is a distribution over the classes: one-hot, or the fraction of the votes for those classes."""

    name = "classification"
    loss_name = "cross_entropy"
    primary_metric = "uar"
    metric_names = ("uar", "war", "macro_f1", "weighted_f1")
    validation_metrics = ("uar", "war")
    label_term_count = 1
    has_classes = True
    model_format = 1

    def is_labelled(self, clip: "Clip | StoredLabel") -> bool:
        return bool(clip.label or clip.votes)

    def encode_targets(self, clips: Sequence["Clip | StoredLabel"], names: Sequence[str]) -> np.ndarray:
        counts = np.zeros((len(clips), len(names)))
        for row, clip in zip(counts, clips, strict=True):
            votes = clip.votes or {clip.label: 1}
            row[:] = [votes.get(name, 0) for name in names]
            if not row.any():
                raise ValueError(f"None of the labels {list(votes)} is among the classes {list(names)}.")
        return (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)

    def compute_clip_weights(self, targets: np.ndarray) -> np.ndarray:
        """Divide an equal weight for each class among the rows of `targets`, in proportion to their votes for it."""
        class_totals = targets.sum(axis=0, dtype=float)
        is_present = class_totals > 0
        return targets[:, is_present] @ (1 / class_totals[is_present]) / is_present.sum()

    def fit_output_scaling(self, targets: np.ndarray) -> OutputScaling:
        return OutputScaling()

    def compute_loss(
        self,
        outputs: "Tensor",
        targets: "Tensor",
        *,
        weights: "Tensor | None" = None,
        class_weights: "Tensor | None" = None,
        label_smoothing: float = 0.0,
    ) -> "Tensor":
        """Return the weighted mean cross-entropy. With one-hot `targets` it equals `torch.nn.CrossEntropyLoss`."""
        smoothed = targets * (1 - label_smoothing) + label_smoothing / targets.shape[-1] if label_smoothing else targets
        terms = -smoothed * outputs.float().log_softmax(dim=-1)
        if weights is None and class_weights is None:
            return terms.sum(dim=-1).mean(dim=-1)
        factors = targets.new_ones(()) if weights is None else weights.unsqueeze(-1)
        if class_weights is not None:
            factors = factors * class_weights.unsqueeze(-2)
        return (factors * terms).sum(dim=(-2, -1)) / (factors * targets).sum(dim=(-2, -1)).clamp(min=_MIN_TOTAL_WEIGHT)

    def apply_activation(self, outputs: "Tensor") -> "Tensor":
        return outputs.softmax(dim=-1)

    def apply_array_activation(self, outputs: np.ndarray) -> np.ndarray:
        from scipy.special import softmax  # slow to import

        return softmax(outputs, axis=-1)

    def mask_classes(self, predictions: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        masked = np.maximum(predictions, _MIN_PROBABILITY) * allowed
        return masked / masked.sum(axis=1, keepdims=True)

    def compute_validation_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return float(-(targets * np.log(np.maximum(predictions, _MIN_PROBABILITY))).sum(axis=1).mean())

    def compute_scores(
        self, clips: Sequence["Clip | StoredLabel"], predictions: np.ndarray, names: Sequence[str]
    ) -> dict[str, Any]:
        """Score the clips that have a majority against it, and those with votes against their distribution."""
        labels = _get_class_indices([clip.label for clip in clips], names)
        predicted = predictions.argmax(axis=1)
        clip_sums = compute_class_sums(labels, predicted, len(names))
        scores: dict[str, Any] = {}
        if clip_sums.any():
            scores = {name: float(self.compute_metric(name, clip_sums.sum(axis=0))) for name in self.metric_names}
            bin_sums = compute_bin_sums(predictions.max(axis=1)[labels >= 0], (predicted == labels)[labels >= 0])
            scores["ece"] = compute_calibration_error(bin_sums)
        scores["clips"] = int((labels >= 0).sum())
        scores["confusion"] = compute_confusion(clip_sums).astype(int).tolist()
        vote_indices = [index for index, clip in enumerate(clips) if clip.votes]
        if vote_indices:
            votes = self.encode_targets([clips[index] for index in vote_indices], names).astype(float)
            scores |= compute_vote_scores(votes, predictions[vote_indices])
            scores["vote_clips"] = len(vote_indices)
        return scores

    def compute_metric(self, name: str, sums: np.ndarray) -> np.ndarray:
        return compute_class_metric(name, sums)

    def get_prediction_columns(self, names: Sequence[str]) -> list[str]:
        return [f"p_{name}" for name in names]

    def get_label_columns(self, names: Sequence[str]) -> list[str]:
        return [f"listeners_{name}" for name in names]

    def format_prediction(self, prediction: np.ndarray, names: Sequence[str]) -> Cells:
        probabilities = zip(self.get_prediction_columns(names), prediction.round(_DECIMALS).tolist(), strict=True)
        return {"predicted": names[int(prediction.argmax())], **dict(probabilities)}

    def format_label(self, clip: "Clip", names: Sequence[str]) -> Cells:
        cells: Cells = {"label": clip.label}
        if clip.votes:
            cells.update(zip(self.get_label_columns(names), (clip.votes.get(name, 0) for name in names), strict=True))
        return cells

    def read_labels(self, columns: Columns, names: Sequence[str]) -> list[StoredLabel]:
        headers = dict(zip(names, self.get_label_columns(names), strict=True))
        vote_columns = {name: columns[header] for name, header in headers.items() if header in columns}
        return [
            StoredLabel(label, {name: float(cells[index]) for name, cells in vote_columns.items() if cells[index]})
            for index, label in enumerate(columns["label"])
        ]

    def read_clip_sums(self, columns: Columns, names: Sequence[str]) -> np.ndarray:
        labels, predicted = (_get_class_indices(columns[header], names) for header in ("label", "predicted"))
        return compute_class_sums(labels, predicted, len(names))
