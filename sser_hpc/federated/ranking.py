"""Four rankings of features, merged by Borda count."""

import warnings

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import f_classif, mutual_info_classif
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

_LASSO_PENALTY = 0.01


def rank_features(features: np.ndarray, labels: np.ndarray, *, seed: int) -> np.ndarray:
    """Return the column indices of `features`, best first, for predicting the class indices `labels`.

    The rankings are by mutual information, F-score, random forest and LASSO, all seeded with `seed`.
    """
    scores = np.zeros((4, features.shape[1]))
    if labels.max() > 0:
        with warnings.catch_warnings(), np.errstate(divide="ignore", invalid="ignore"):
            # All three are expected for a small client, and an unconverged LASSO ranks as well as an exact one.
            warnings.filterwarnings("ignore", "The number of unique classes")
            warnings.filterwarnings("ignore", "(?s)Features .* are constant")
            warnings.simplefilter("ignore", ConvergenceWarning)
            scores = _compute_feature_scores(StandardScaler().fit_transform(features.astype(np.float64)), labels, seed)
    scores[:, np.ptp(features, axis=0) == 0] = -1
    return rank_by_borda_count(scores)


def rank_by_borda_count(scores: np.ndarray) -> np.ndarray:
    """Order the columns of (voter_count, candidate_count) `scores` by their rank sums. Ties get their mean rank."""
    return np.argsort(-rankdata(scores, axis=1).sum(axis=0), kind="stable")


def _compute_feature_scores(features: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    forest = RandomForestClassifier(class_weight="balanced", random_state=seed).fit(features, labels)
    # Classes have no order, so each gets its own regression.
    lasso = Lasso(_LASSO_PENALTY, tol=1e-3, random_state=seed).fit(features, np.eye(labels.max() + 1)[labels])
    scores = [forest.feature_importances_, np.abs(lasso.coef_).sum(axis=0)]
    if np.bincount(labels).max() > 1:  # these two need within-class variance
        scores.append(mutual_info_classif(features, labels, discrete_features=False, random_state=seed))
        scores.append(np.nan_to_num(f_classif(features, labels)[0]))
    return np.array(scores)
