"""PSO feature selection with one scikit-learn MLP for each particle and fold.

The ranking, folds and swarm are ours, so only the proxy's training differs. Each fold is scaled once, in float32.
"""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import recall_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from sser_hpc.federated.proxy import EPOCH_COUNT, HIDDEN_WIDTH, assign_folds
from sser_hpc.federated.ranking import rank_features
from sser_hpc.federated.selection import Selection, run_swarm


def select_features(
    x: np.ndarray,
    y: np.ndarray,
    speakers: np.ndarray,
    *,
    particles: int = 20,
    iterations: int = 50,
    folds: int = 5,
    seed: int,
) -> Selection:
    """Select columns of `x`, with the arguments of `sser_hpc.federated.selection.select_features`."""
    rng = np.random.default_rng(seed)
    y = np.unique(y, return_inverse=True)[1]
    ranking = rank_features(x, y, seed=int(rng.integers(2**32)))
    fold_ids = assign_folds(y, np.asarray(speakers), folds, rng)
    splits = [
        (fold_ids == k, StandardScaler().fit(x[fold_ids != k]).transform(x).astype(np.float32))
        for k in np.unique(fold_ids)
    ]

    def compute_uar(mask: np.ndarray) -> float:
        predicted = np.empty_like(y)
        for is_test, scaled in splits:
            network = MLPClassifier((HIDDEN_WIDTH,), max_iter=EPOCH_COUNT, random_state=seed)
            network.fit(scaled[~is_test][:, mask], y[~is_test])
            predicted[is_test] = network.predict(scaled[is_test][:, mask])
        return recall_score(y, predicted, average="macro")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return run_swarm(
            lambda masks: np.array([compute_uar(mask) for mask in masks]), ranking, particles, iterations, rng
        )
