"""Numeric labels, such as arousal, valence and dominance."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sser_hpc.label_types.base import Cells, Columns, LabelType, StoredLabel
from sser_hpc.label_types.dimension_metrics import compute_dimension_metric, compute_moment_sums
from sser_hpc.label_types.output_scaling import OutputScaling

if TYPE_CHECKING:
    from torch import Tensor

    from sser_hpc.corpora.clips import Clip

_MIN_DENOMINATOR = 1e-8
_SIGNIFICANT_DIGITS = 7  # float32 holds no more


def _stack_values(clips: Sequence["Clip | StoredLabel"], names: Sequence[str]) -> np.ndarray:
    return np.array([[clip.values[name] for name in names] for clip in clips], float).reshape(len(clips), len(names))


def _read_numbers(columns: Columns, headers: Sequence[str]) -> np.ndarray:
    """Return (row_count, header_count). An empty cell, or a column that is absent, gives NaN."""
    empty_column = [""] * len(next(iter(columns.values())))
    return np.array([[float(cell or "nan") for cell in columns.get(header, empty_column)] for header in headers]).T


class Regression(LabelType):
    """A target is a number for each dimension."""

    name = "regression"
    loss_name = "ccc_loss"
    primary_metric = "ccc"
    metric_names = ("ccc", "pearson", "rmse")
    validation_metrics = ("ccc", "rmse")
    label_term_count = 2
    has_classes = False
    model_format = 3

    def is_labelled(self, clip: "Clip | StoredLabel") -> bool:
        return bool(clip.values)

    def encode_targets(self, clips: Sequence["Clip | StoredLabel"], names: Sequence[str]) -> np.ndarray:
        return _stack_values(clips, names).astype(np.float32)

    def compute_clip_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.ones(len(targets)) / len(targets)

    def fit_output_scaling(self, targets: np.ndarray) -> OutputScaling:
        return OutputScaling.from_moments(targets.mean(axis=0, dtype=float), targets.var(axis=0, dtype=float))

    def compute_loss(
        self,
        outputs: "Tensor",
        targets: "Tensor",
        *,
        weights: "Tensor | None" = None,
        class_weights: "Tensor | None" = None,
        label_smoothing: float = 0.0,
    ) -> "Tensor":
        """Return 1 - CCC over the rows, averaged over dimensions. It is no sum over rows, so batches cannot be split.

        A batch of one row has a loss of 1 and no gradient.
        """
        outputs = outputs.float()
        row_weights = (targets.new_ones(targets.shape[:-1]) if weights is None else weights).unsqueeze(-1)
        row_weights = row_weights / row_weights.sum(dim=-2, keepdim=True).clamp(min=_MIN_DENOMINATOR)

        def average_rows(values: "Tensor") -> "Tensor":
            return (row_weights * values).sum(dim=-2, keepdim=True)

        covariance = average_rows((outputs - average_rows(outputs)) * (targets - average_rows(targets)))
        # CCC's denominator, the two variances plus the squared bias, equals the mean squared error plus 2 covariances.
        denominator = average_rows((outputs - targets).square()) + 2 * covariance
        return 1 - (2 * covariance / denominator.clamp(min=_MIN_DENOMINATOR)).mean(dim=(-2, -1))

    def apply_activation(self, outputs: "Tensor") -> "Tensor":
        return outputs

    def apply_array_activation(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def mask_classes(self, predictions: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        return predictions

    def compute_validation_loss(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        return 1 - float(self.compute_metric("ccc", compute_moment_sums(targets.astype(float), predictions).sum(0)))

    def compute_scores(
        self, clips: Sequence["Clip | StoredLabel"], predictions: np.ndarray, names: Sequence[str]
    ) -> dict[str, Any]:
        """Score each dimension. The top-level scores are their means."""
        sums = compute_moment_sums(_stack_values(clips, names), predictions).sum(axis=0)
        scores = {metric: compute_dimension_metric(metric, sums) for metric in self.metric_names}
        return {
            **{metric: float(values.mean()) for metric, values in scores.items()},
            "clips": len(clips),
            "dimensions": {
                name: {metric: float(values[index]) for metric, values in scores.items()}
                for index, name in enumerate(names)
            },
        }

    def compute_metric(self, name: str, sums: np.ndarray) -> np.ndarray:
        return compute_dimension_metric(name, sums).mean(axis=-1)

    def get_prediction_columns(self, names: Sequence[str]) -> list[str]:
        return [f"predicted_{name}" for name in names]

    def get_label_columns(self, names: Sequence[str]) -> list[str]:
        return [f"label_{name}" for name in names]

    def format_prediction(self, prediction: np.ndarray, names: Sequence[str]) -> Cells:
        values = (float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in prediction)
        return dict(zip(self.get_prediction_columns(names), values, strict=True))

    def format_label(self, clip: "Clip", names: Sequence[str]) -> Cells:
        return dict(zip(self.get_label_columns(names), (clip.values.get(name, "") for name in names), strict=True))

    def read_labels(self, columns: Columns, names: Sequence[str]) -> list[StoredLabel]:
        return [
            StoredLabel() if np.isnan(row).any() else StoredLabel(values=dict(zip(names, row.tolist(), strict=True)))
            for row in _read_numbers(columns, self.get_label_columns(names))
        ]

    def read_clip_sums(self, columns: Columns, names: Sequence[str]) -> np.ndarray:
        labels = _read_numbers(columns, self.get_label_columns(names))
        clip_sums = compute_moment_sums(labels, _read_numbers(columns, self.get_prediction_columns(names)))
        clip_sums[np.isnan(labels).any(axis=1)] = 0
        return clip_sums
