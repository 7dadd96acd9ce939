"""Inverse-frequency weights, which give each class the same total weight, as UAR does."""

import numpy as np


def compute_class_weights(class_counts: np.ndarray, class_total: float | np.floating) -> np.ndarray:
    """Return, for each class, the weight of one clip such that its `class_counts` clips sum to `class_total`.

    A class with no clips gets weight 1.
    """
    return np.where(class_counts > 0, class_total / np.maximum(class_counts, 1), 1)


def compute_clip_weights(labels: np.ndarray, total: float) -> np.ndarray:
    """Return a weight for each of the class indices `labels`. The weights sum to `total`, equally for each class."""
    class_counts = np.bincount(labels)
    return compute_class_weights(class_counts, total / np.count_nonzero(class_counts))[labels]


def compute_balancing_weights(distributions: np.ndarray) -> np.ndarray:
    """Return a weight for each row of `distributions`, with mean 1, that equalises the classes."""
    weights = distributions @ (1 / np.maximum(distributions.sum(axis=0), 1e-12))
    return weights / weights.mean()
