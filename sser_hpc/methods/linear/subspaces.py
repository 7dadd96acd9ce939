"""CORAL (Sun et al., 2016) and TCA (Pan et al., 2011), each followed by a linear probe."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import skada
from sklearn.decomposition import PCA

from sser_hpc.training.ridge import LinearHead

PRINCIPAL_COMPONENT_COUNT = 256  # CORAL's covariance square roots would take minutes at an encoder's width
_MU = 10.0  # TCA's penalty on the norm of its projection, as in skada
Alignment = Callable[[np.ndarray, int, np.ndarray], tuple[np.ndarray, np.ndarray]]


def compute_transfer_components(source: np.ndarray, target: np.ndarray, component_count: int) -> np.ndarray:
    """Return TCA's (width, component_count) projection of `source` and `target`, for a linear kernel.

    It consists of the leading eigenvectors W of (KLK + μI)⁻¹KHK. They lie in the span of the rows, so the problem is
    solved there. skada's adapter passes that matrix, which is not symmetric, to a solver for symmetric ones.
    """
    rows = np.concatenate([source, target])
    _, singular_values, right_vectors = np.linalg.svd(rows, full_matrices=False)
    span = (right_vectors.T * singular_values)[:, singular_values > 1e-4 * singular_values[0]]
    mean_difference = (source.mean(axis=0) - target.mean(axis=0)) @ span
    centered = (rows - rows.mean(axis=0)) @ span
    eigenvectors = scipy.linalg.eigh(
        centered.T @ centered, np.outer(mean_difference, mean_difference) + _MU * np.eye(len(mean_difference))
    )[1]
    leading = eigenvectors[:, ::-1][:, :component_count]
    # Unit norm. Scaling to equal variances, as in the paper, lost 7 points between RAVDESS and EmoDB.
    return span @ leading / np.linalg.norm(leading, axis=0)


def align_covariances(rows: np.ndarray, source_count: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply CORAL to `rows`, of which the first `source_count` are the source's, and to the target `points`."""
    adapter = skada.CORALAdapter()
    aligned = adapter.fit_transform(rows, sample_domain=np.repeat([1, -1], [source_count, len(rows) - source_count]))
    return aligned, adapter.transform(points, sample_domain=np.full(len(points), -1))


def align_components(
    rows: np.ndarray, source_count: int, points: np.ndarray, *, component_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Project `rows`, whose first `source_count` are the source's, and `points` on TCA's `component_count` axes."""
    basis = compute_transfer_components(rows[:source_count], rows[source_count:], component_count)
    return rows @ basis, points @ basis


def fit_aligned_head(
    align: Alignment, source: np.ndarray, target: np.ndarray, fit: Callable[[np.ndarray], LinearHead]
) -> LinearHead:
    """Call `fit` on `source` after `align` has matched it to `target`. Return one linear map from target features."""
    rows = np.concatenate([source, target])
    pca = PCA(min(PRINCIPAL_COMPONENT_COUNT, len(rows) - 1, rows.shape[1]), random_state=0).fit(rows)
    reduced = pca.transform(rows).astype(np.float64)
    width = pca.n_components_
    # Both alignments are affine on the target, so the images of the origin and the unit vectors determine them.
    points = np.concatenate([np.zeros((1, width)), np.eye(width)])
    aligned, images = align(reduced, len(source), points)
    scale = np.sqrt(aligned.var(axis=0).sum())
    logits = fit(aligned[: len(source)] / scale).compute_logits(images / scale)
    weights = pca.components_.T @ (logits[1:] - logits[0])
    return LinearHead(np.vstack([weights, logits[0] - pca.mean_ @ weights]).astype(np.float32))
