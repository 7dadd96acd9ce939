"""The estimators that choose a Takens embedding's delay and dimension. Run them on public audio only."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

_DISTANCE_RATIO = 15.0  # Kennel's R_tol
_ATTRACTOR_SIZE_RATIO = 2.0  # Kennel's A_tol


def compute_mutual_information(series: np.ndarray, max_delay: int, bin_count: int = 16) -> np.ndarray:
    """Return I(x(t); x(t + delay)) of `series` in nats, for each delay from 0 to `max_delay`.

    Values are quantised into `bin_count` bins of equal probability.
    """
    if len(series) <= max_delay:
        raise ValueError(f"a series of {len(series)} samples is too short for max_delay={max_delay}")
    bin_indices = np.searchsorted(np.quantile(series, np.arange(1, bin_count) / bin_count), series)
    information = np.empty(max_delay + 1)
    for delay in range(max_delay + 1):
        pairs = bin_indices[: len(bin_indices) - delay] * bin_count + bin_indices[delay:]
        joint = np.bincount(pairs, minlength=bin_count**2).reshape(bin_count, bin_count) / len(pairs)
        independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
        is_nonzero = joint > 0
        information[delay] = joint[is_nonzero] @ np.log(joint[is_nonzero] / independent[is_nonzero])
    return information


def estimate_delay(series: np.ndarray, max_delay: int = 64) -> int:
    """Return the delay at the first minimum of the mutual information of `series` (Fraser and Swinney, 1986).

    If it decreases monotonically, return `max_delay`.
    """
    rising_indices = np.flatnonzero(np.diff(compute_mutual_information(series, max_delay)[1:]) >= 0)
    return int(rising_indices[0]) + 1 if len(rising_indices) else max_delay


def _find_nearest_neighbors(points: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance and index of each point's nearest neighbour among those at least `delay` samples away.

    Points that are closer in time are near because the series is smooth, not because it recurs.
    """
    tree = KDTree(points)
    pending_indices = np.arange(len(points))
    distance = np.empty(len(points))
    neighbor_indices = np.empty(len(points), int)
    for neighbor_count in 3, min(2 * delay, len(points)):  # three candidates nearly always suffice
        distances, candidates = tree.query(points[pending_indices], k=neighbor_count)
        is_separated = np.abs(candidates - pending_indices[:, None]) >= delay
        nearest = np.arange(len(pending_indices)), is_separated.argmax(axis=1)
        distance[pending_indices] = distances[nearest]
        neighbor_indices[pending_indices] = candidates[nearest]
        pending_indices = pending_indices[~is_separated.any(axis=1)]
    return distance, neighbor_indices


def compute_false_neighbor_fractions(series: np.ndarray, delay: int, max_dimension: int = 6) -> Iterator[float]:
    """Yield the fraction of false nearest neighbours in `series` at `delay`, for dimensions 1 to `max_dimension`.

    A neighbour is false if one more coordinate separates it, by either test of Kennel, Brown and Abarbanel (1992).
    """
    if len(series) < (max_dimension + 2) * delay + 2:
        raise ValueError(f"{len(series)} samples are too few for max_dimension={max_dimension} and delay={delay}")
    series = np.asarray(series, np.float64)
    vectors = np.lib.stride_tricks.sliding_window_view(series, max_dimension * delay + 1)[:, ::delay]
    standard_deviation = series.std()
    for dimension in range(1, max_dimension + 1):
        points = vectors[:, :dimension]
        distance, neighbor_indices = _find_nearest_neighbors(points, delay)
        added_distance = np.abs(vectors[:, dimension] - vectors[neighbor_indices, dimension])
        is_divergent = (
            added_distance > _DISTANCE_RATIO * distance + 1e-6 * standard_deviation
        )  # exact repeats differ by rounding alone
        yield float(
            np.mean(is_divergent | (np.hypot(distance, added_distance) > _ATTRACTOR_SIZE_RATIO * standard_deviation))
        )


def estimate_dimension(series: np.ndarray, delay: int, max_dimension: int = 6, tolerance: float = 0.05) -> int | None:
    """Return the first dimension at which `series`, embedded at `delay`, has under `tolerance` false neighbours.

    Return None if there is none up to `max_dimension`, as for noise.
    """
    fractions = enumerate(compute_false_neighbor_fractions(series, delay, max_dimension), start=1)
    return next((dimension for dimension, fraction in fractions if fraction < tolerance), None)
