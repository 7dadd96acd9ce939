"""The objective that DoSL, JDAR and JIASL share, and the alignment term of each.

For source rows X with labels Y, the projection P minimises

    ‖Y − XP‖² / source_count  +  λ ‖DP‖²  +  2μ ‖P‖₂,₁

where each row of D is a difference between the domains that should vanish in the label space.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
from sklearn.neighbors import NearestNeighbors

from sser_hpc.methods.subspace.config import SubspaceConfig
from sser_hpc.training.class_weights import compute_balancing_weights

_NEIGHBOR_COUNT = 5
_MAX_ITERATION_COUNT = 500
_TOLERANCE = 1e-4
_MIN_NORM = 1e-9


@dataclass(frozen=True)
class Domain:
    """The rows of the source or the target under the current projection."""

    rows: np.ndarray  # (row_count, width)
    scores: np.ndarray  # (row_count, class_count): `rows` in the label space
    labels: np.ndarray  # class indices; the target's are predicted


AlignmentTerm = Callable[[Domain, Domain], np.ndarray]  # returns D for the source and the target


def compute_marginal_difference(source: Domain, target: Domain) -> np.ndarray:
    """Return the difference between the means of `source` and `target`, after DoSL (Liu et al., ICASSP 2018)."""
    return (source.rows.mean(axis=0) - target.rows.mean(axis=0))[None]


def compute_joint_differences(source: Domain, target: Domain) -> np.ndarray:
    """Return the differences between the overall and class means of `source` and `target`.

    This is f₁ of JDAR (Zhang et al., ICASSP 2021).
    """
    class_differences = [
        source.rows[source.labels == label].mean(axis=0) - target.rows[target.labels == label].mean(axis=0)
        for label in np.intersect1d(source.labels, target.labels)
    ]
    return np.vstack([compute_marginal_difference(source, target), *class_differences])


def _reconstruct_rows(source_rows: np.ndarray, source_scores: np.ndarray, target_scores: np.ndarray) -> np.ndarray:
    """Return, for each of `target_scores`, the mean of the source rows that are nearest in the label space."""
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOR_COUNT, len(source_rows))).fit(source_scores)
    return source_rows[search.kneighbors(target_scores, return_distance=False)].mean(axis=1)


def compute_reconstruction_errors(source: Domain, target: Domain) -> np.ndarray:
    """Return the errors of rebuilding each row of `target` from a few of `source`: of any class, and of its own.

    This follows the abstract of JIASL (Electronics 11(17), 2745, 2022), and is not its authors' formula.
    """
    errors = [target.rows - _reconstruct_rows(source.rows, source.scores, target.scores)]
    for label in np.intersect1d(source.labels, target.labels):
        in_source = source.labels == label
        in_target = target.labels == label
        rebuilt_rows = _reconstruct_rows(source.rows[in_source], source.scores[in_source], target.scores[in_target])
        errors.append(target.rows[in_target] - rebuilt_rows)
    return np.vstack(errors) / np.sqrt(len(target.rows))


def solve_projection(
    rows: np.ndarray, targets: np.ndarray, differences: np.ndarray, config: SubspaceConfig
) -> np.ndarray:
    """Return the (width, class_count) P for the source `rows` X, their `targets` Y and the `differences` D."""
    gram = np.asfortranarray(rows.T @ rows / len(rows) + config.weight * differences.T @ differences)
    correlations = rows.T @ targets / len(rows)
    # Iteratively reweighted least squares. Coordinate descent converges slowly at a large λ.
    norms = np.ones(len(gram))
    for _ in range(_MAX_ITERATION_COUNT):
        system = gram.copy(order="F")
        system[np.diag_indices_from(system)] += config.sparsity / norms
        # `solve` would take twice as long, for its copies and its estimate of the condition number.
        factor = scipy.linalg.cho_factor(system, overwrite_a=True, check_finite=False)
        projection = scipy.linalg.cho_solve(factor, correlations)
        previous_norms = norms
        norms = np.maximum(np.linalg.norm(projection, axis=1), _MIN_NORM)
        if np.abs(norms - previous_norms).max() < _TOLERANCE * norms.max():
            break
    return projection


def fit_projection(
    source: np.ndarray,
    distributions: np.ndarray,
    target: np.ndarray,
    is_allowed: np.ndarray,
    term: AlignmentTerm,
    config: SubspaceConfig,
) -> np.ndarray:
    """Alternate between the projection and the target's pseudo-labels.

    Args:
        source: The (source_count, width) labelled rows, whose class-balanced mean is 0.
        distributions: Their (source_count, class_count) labels.
        target: The (target_count, width) unlabelled rows.
        is_allowed: For each class, whether a target row may be assigned to it.
        term: The alignment term.
        config: λ, μ and the number of rounds.
    """
    sqrt_weights = np.sqrt(compute_balancing_weights(distributions))[:, None]
    weighted_rows = sqrt_weights * source
    weighted_targets = sqrt_weights * (distributions - 1 / distributions.shape[1])
    labels = distributions.argmax(axis=1)

    def build_domains(projection: np.ndarray) -> tuple[Domain, Domain]:
        scores = target @ projection
        predictions = np.where(is_allowed, scores, -np.inf).argmax(axis=1)
        return Domain(source, source @ projection, labels), Domain(target, scores, predictions)

    # No pseudo-labels exist yet, so the first projection aligns only the overall means.
    unprojected_domains = build_domains(np.zeros((source.shape[1], distributions.shape[1])))
    differences = compute_marginal_difference(*unprojected_domains)
    projection = solve_projection(weighted_rows, weighted_targets, differences, config)
    for _ in range(config.rounds):
        previous_differences = differences
        differences = term(*build_domains(projection))
        if np.array_equal(differences, previous_differences):
            break
        projection = solve_projection(weighted_rows, weighted_targets, differences, config)
    return projection
