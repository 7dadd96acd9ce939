"""The scores of an evaluation during training, and the objective that a sweep selects by."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from sser_hpc.corpora.task import Task
from sser_hpc.errors import NonRetryableError
from sser_hpc.execution.scoring import score_corpora
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.interface import restrict_to_corpus_classes
from sser_hpc.training import metrics
from sser_hpc.workspace.scores import Scores


def compute_label_free_objective(probabilities: np.ndarray) -> float:
    """Return the nuclear norm of (clip_count, class_count) `probabilities`, divided by class_count if they collapsed.

    The norm is at least 1 / class_count, so a collapsed trial ranks below every other, however confident it is.
    """
    class_count = probabilities.shape[1]
    norm = metrics.compute_nuclear_norm(probabilities)
    is_collapsed = metrics.find_collapsed_class(probabilities.argmax(axis=1), class_count) is not None
    return norm / class_count if is_collapsed else norm


def compute_validation_loss(task: Task, predictions: np.ndarray) -> float:
    """Return the loss of the (clip_count, output_count) `predictions` on the validation clips of `task`."""
    label_type = get_label_type(task.label_type)
    restricted = restrict_to_corpus_classes(task, task.validation, predictions.astype(float))
    return label_type.compute_validation_loss(restricted, label_type.encode_targets(task.validation, task.classes))


def _average_metric(corpus_scores: Mapping[str, Scores], name: str) -> float | None:
    """A corpus whose clips are all ties has no score against the majority."""
    values = [value for scores in corpus_scores.values() if (value := getattr(scores, name)) is not None]
    return fmean(values) if values else None


def evaluate_check(
    task: Task, probabilities: Mapping[str, np.ndarray], select: str | None, adapts: bool, metric: str | None = None
) -> dict[str, Any]:
    """Compute the validation scores, the primary one first, and the sweep objective of one evaluation.

    Args:
        task: The task, with its labels. Target labels are read only if `select` is `oracle`.
        probabilities: A (clip_count, output_count) array for each split name.
        select: The sweep's selection rule, or None outside a sweep.
        adapts: Whether the method trains on the target's audio.
        metric: The primary metric. Default: the label type's.
    """
    label_type = get_label_type(task.label_type)
    metric = metric or label_type.primary_metric
    values: dict[str, Any] = {}
    if task.validation:
        corpus_scores = score_corpora(task, task.validation, probabilities["validation"])
        for name in metric, *label_type.validation_metrics:
            if (mean := _average_metric(corpus_scores, name)) is not None:
                values[f"validation_{name}"] = mean
    has_target_probabilities = adapts and label_type.has_classes
    if has_target_probabilities:
        values["target_information"] = metrics.compute_mutual_information(probabilities["target"])
    if select == "oracle":
        values["objective"] = _average_metric(score_corpora(task, task.target, probabilities["target"]), metric)
    elif select == "label_free" and has_target_probabilities:
        values["objective"] = compute_label_free_objective(probabilities["target"])
    elif select:
        values["objective"] = values.get(f"validation_{metric}")
    if select and values["objective"] is None:
        raise NonRetryableError(
            f"`sweep.select: {select}` has no clip with a label or majority to compute {metric} on."
        )
    return values
