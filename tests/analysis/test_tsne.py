import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform
from sklearn.manifold import TSNE, _t_sne, trustworthiness

from sser_hpc.analysis.tsne import compute_affinities, compute_gradient, compute_tsne


def generate_clusters(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return 3 * rng.normal(size=(4, 8))[np.arange(row_count) % 4] + rng.normal(size=(row_count, 8))


@pytest.mark.parametrize(("row_count", "perplexity", "scale"), [(12, 3, 1), (80, 20, 1e-2), (200, 30, 10)])
def test_affinities_match_scikit_learn(row_count, perplexity, scale):
    rows = scale * generate_clusters(row_count)
    expected = squareform(_t_sne._joint_probabilities(squareform(pdist(rows, "sqeuclidean")), perplexity, 0))
    np.testing.assert_allclose(compute_affinities(rows, perplexity), expected, atol=1e-3 * expected.max())


def test_gradient_matches_scikit_learn():
    affinities = compute_affinities(generate_clusters(40), 10).astype(np.float64)
    points = np.random.default_rng(1).normal(size=(40, 2))
    expected = _t_sne._kl_divergence(points.ravel(), squareform(affinities), 1, 40, 2)[1]
    np.testing.assert_allclose(compute_gradient(points, affinities).ravel(), expected, atol=1e-9)


def test_a_map_preserves_neighbours_as_well_as_scikit_learn():
    rows = generate_clusters(80)
    expected = trustworthiness(rows, TSNE(perplexity=20, max_iter=400, random_state=0).fit_transform(rows))
    assert trustworthiness(rows, compute_tsne(rows, 20)) > expected - 0.01


@pytest.mark.parametrize(
    "rows",
    [np.ones((12, 3)), np.arange(12)[:, None], np.eye(2)[np.arange(40) % 2], np.vstack([np.zeros((30, 2)), [1e4, 0]])],
    ids=["constant", "one column", "duplicates", "outlier"],
)
def test_degenerate_rows_give_a_finite_map(rows):
    with np.errstate(all="raise", under="ignore"):
        points = compute_tsne(rows.astype(np.float16), len(rows) // 4)
    assert points.shape == (len(rows), 2)
    assert np.isfinite(points).all()
