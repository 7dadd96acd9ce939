"""Exact t-SNE (van der Maaten and Hinton, JMLR 2008) of a few hundred rows.

At that size, dense float32 matrices are several times faster than scikit-learn's Barnes-Hut approximation, whose
import also takes longer than a whole map. The optimiser's settings are scikit-learn's defaults.
"""

import numpy as np

_BISECTION_STEP_COUNT = 24
_LOG_PRECISION_RANGE = 20.0  # on either side of the inverse of a row's mean squared distance
_MIN_EXPONENT = -40.0  # keeps affinities out of float32's slow subnormal range
_EXAGGERATION = 12.0
_PHASES = (250, _EXAGGERATION, 0.5), (150, 1.0, 0.8)  # step count, factor of the affinities, and momentum


def compute_affinities(rows: np.ndarray, perplexity: float) -> np.ndarray:
    """Return the symmetric (row_count, row_count) joint probabilities P of `rows` at `perplexity`."""
    products = rows.astype(np.float64) @ rows.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(distances, distances.max())
    distances -= distances.min(axis=1, keepdims=True)
    distances = (distances / (distances.mean(axis=1, keepdims=True) + 1e-30)).astype(np.float32)
    log_precisions = np.zeros((len(rows), 1), np.float32)
    for step in range(1, _BISECTION_STEP_COUNT + 1):
        exponents = np.maximum(-np.exp(log_precisions) * distances, _MIN_EXPONENT)
        weights = np.exp(exponents)
        np.fill_diagonal(weights, 0)
        totals = weights.sum(axis=1, keepdims=True)
        entropies = np.log(totals) - (weights * exponents).sum(axis=1, keepdims=True) / totals
        log_precisions += np.sign(entropies - np.log(perplexity)) * _LOG_PRECISION_RANGE / 2**step
    conditionals = weights / totals
    return (conditionals + conditionals.T) / (2 * len(rows))


def compute_gradient(points: np.ndarray, affinities: np.ndarray) -> np.ndarray:
    """Return the gradient of KL(P ‖ Q) with respect to the (row_count, 2) `points`, where P is `affinities`."""
    ones = np.ones((len(points), 1), points.dtype)
    norms = np.square(points).sum(axis=1, keepdims=True)
    kernel = np.hstack([points, norms, ones]) @ np.hstack([-2 * points, ones, 1 + norms]).T  # 1 + ‖yᵢ − yⱼ‖²
    np.reciprocal(kernel, out=kernel)
    np.fill_diagonal(kernel, 0)
    forces = kernel * (-1 / kernel.sum())
    forces += affinities
    forces *= kernel
    sums = forces @ np.hstack([points, ones])
    return 4 * (sums[:, 2:] * points - sums[:, :2])


def compute_tsne(rows: np.ndarray, perplexity: float) -> np.ndarray:
    """Return the (row_count, 2) map of `rows` at `perplexity`. It starts from their principal components."""
    centered = rows.astype(np.float64) - rows.mean(axis=0, dtype=np.float64)
    affinities = compute_affinities(centered, perplexity)
    directions, singular_values, _ = np.linalg.svd(np.pad(centered, ((0, 0), (0, 1))), full_matrices=False)
    components = directions[:, :2] * singular_values[:2]
    points = (1e-4 * components / (components[:, 0].std() + 1e-30)).astype(np.float32)
    learning_rate = max(len(rows) / _EXAGGERATION / 4, 50)
    for step_count, factor, momentum in _PHASES:
        scaled_affinities = factor * affinities
        update = np.zeros_like(points)
        gains = np.ones_like(points)
        for _ in range(step_count):
            gradient = compute_gradient(points, scaled_affinities)
            gains = np.maximum(np.where(update * gradient < 0, gains + 0.2, gains * 0.8), 0.01)
            update = momentum * update - learning_rate * gains * gradient
            points += update
    return points
