"""Penalising the change in a probe's outputs between a clip and its degraded copy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sser_hpc.features.items import get_degraded_entry_id
from sser_hpc.methods.linear.problem import LinearProblem
from sser_hpc.training.ridge import LinearHead


def fit_invariant_head(
    rows: np.ndarray, differences: np.ndarray, fit: Callable[[np.ndarray], LinearHead]
) -> LinearHead:
    """Return the ridge model `fit` of `rows`, with its penalty ‖w‖² extended to ‖w‖² + ‖`differences` w‖².

    With D for `differences`, that is a plain ridge model of the rows multiplied by (I + DᵀD)^(-1/2).
    """
    _, singular_values, directions = np.linalg.svd(differences, full_matrices=False)
    reductions = 1 - 1 / np.sqrt(1 + np.square(singular_values))

    def attenuate(vectors: np.ndarray) -> np.ndarray:
        return vectors - (vectors @ directions.T * reductions) @ directions

    head = fit(attenuate(rows))
    return replace(head, weights=np.vstack([attenuate(head.weights[:-1].T).T, head.weights[-1]]).astype(np.float32))


def fit_invariant_probe(problem: LinearProblem) -> LinearHead:
    """Fit the probe of `problem`. All pairs of a clip and its copy together weigh as much as the training clips."""
    context = problem.context
    config = context.spec.probe
    clips = [clip for clip in context.task.train if context.spec.feature_copies.is_degraded(clip.digest)]
    if not clips:
        return problem.fit_head(problem.source)
    copies = [replace(clip, digest=get_degraded_entry_id(clip, 1)) for clip in clips]
    original_rows, copy_rows = (
        np.concatenate([problem.reader.read(context.store, clip) for clip in group]) for group in (clips, copies)
    )
    factors = problem.reader.compute_affine_map(clips, context.store)[1]
    pair_weight = len(context.task.train) / len(clips)
    differences = (copy_rows - original_rows) * factors * (pair_weight / config.penalty) ** 0.5
    return fit_invariant_head(problem.source, differences, problem.fit_head)
