"""Ridge regression onto class indicators, vote distributions or numeric labels."""

from dataclasses import dataclass

import numpy as np
import scipy  # loads its submodules at their first use

from sser_hpc.training.class_weights import compute_clip_weights

TEMPERATURE = 0.3  # of the softmax, in standard deviations of the scores
_SCORE_VARIANCE_FLOOR = 1e-3  # scores lie within about ±1, and may have no variance within a class
_UNTRAINED_CLASS_LOGIT = -1e4
_DISCRIMINANT_FOLD_COUNT = 10
_MAX_HELD_OUT_ROW_COUNT = 2000  # a larger group is held out in parts, since the cost is cubic in their size


@dataclass(frozen=True)
class LinearHead:
    """A linear model. Under regression its logits are the predicted values."""

    weights: np.ndarray  # (width + 1, output_count); the last row is the bias
    held_out_logits: np.ndarray | None = None  # of each training row, from a fit without its group

    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the (row_count, class_count) logits of `rows`."""
        return rows @ self.weights[:-1] + self.weights[-1]


class Ridge:
    """Ridge regression on `rows` with sample `weights` and `penalty`, factorised once for any targets.

    Without `has_bias`, the bias is 0.
    """

    def __init__(self, rows: np.ndarray, weights: np.ndarray, penalty: float, *, has_bias: bool = True) -> None:
        self._sqrt_weights = np.sqrt(weights, dtype=np.float32)[:, None]
        self._design = np.column_stack([rows, np.full(len(rows), has_bias, np.float32)]).astype(np.float32, copy=False)
        self._design *= self._sqrt_weights
        self._penalty = penalty
        # Use the smaller Gram matrix: that of the rows (the dual form), or that of the columns.
        self._is_dual = len(rows) <= rows.shape[1]
        gram = (self._design @ self._design.T if self._is_dual else self._design.T @ self._design).astype(np.float64)
        gram[np.diag_indices_from(gram)] += penalty
        self._inverse = scipy.linalg.inv(gram, overwrite_a=True, assume_a="pos")
        if self._is_dual:
            self._one_minus_leverage = penalty * self._inverse.diagonal()
        else:
            self._one_minus_leverage = 1 - np.einsum(
                "ij,ij->i", self._design @ self._inverse.astype(np.float32), self._design
            )

    def solve_coefficients(self, targets: np.ndarray) -> np.ndarray:
        """Return the (width + 1, output_count) weights that fit `targets`. The last row is the bias."""
        weighted_targets = (self._sqrt_weights * targets).astype(np.float32)
        if self._is_dual:
            return self._design.T @ (self._inverse @ weighted_targets).astype(np.float32)
        return (self._inverse @ (self._design.T @ weighted_targets)).astype(np.float32)

    def predict_leave_one_out(self, targets: np.ndarray) -> np.ndarray:
        """Return, for each row, the prediction of the model fitted to the `targets` of all other rows."""
        if self._is_dual:
            residuals = self._penalty * (self._inverse @ (self._sqrt_weights * targets)) / self._sqrt_weights
        else:
            residuals = targets - self._design @ self.solve_coefficients(targets) / self._sqrt_weights
        return targets - residuals / self._one_minus_leverage[:, None]

    def predict_leave_group_out(self, targets: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
        """Return, for each row, the prediction of the model fitted to the `targets` outside its `group_indices`."""
        residuals = self._sqrt_weights * targets - self._design @ self.solve_coefficients(targets)
        inverse = self._inverse if self._is_dual else self._inverse.astype(np.float32)
        order = np.argsort(group_indices, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(group_indices[order])) + 1):
            for indices in np.split(group, range(_MAX_HELD_OUT_ROW_COUNT, len(group), _MAX_HELD_OUT_ROW_COUNT)):
                if self._is_dual:
                    one_minus_hat = self._penalty * inverse[np.ix_(indices, indices)]
                else:
                    one_minus_hat = np.eye(len(indices)) - self._design[indices] @ inverse @ self._design[indices].T
                residuals[indices] = np.linalg.solve(one_minus_hat, residuals[indices])
        return targets - residuals / self._sqrt_weights

    def fit_head(self, targets: np.ndarray, group_indices: np.ndarray | None = None) -> LinearHead:
        """Return the model fitted to `targets`, scaled for a softmax, and cross-validated by any `group_indices`."""
        scale = np.float32(compute_logit_scale(self.predict_leave_one_out(targets)))
        weights = self.solve_coefficients(targets) * scale
        if group_indices is None:
            return LinearHead(weights)
        return LinearHead(weights, self.predict_leave_group_out(targets, group_indices) * scale)


def compute_logit_scale(scores: np.ndarray) -> float:
    """Return the factor that converts `scores` to logits at `TEMPERATURE`."""
    return 1 / (TEMPERATURE * float(scores.std()) + 1e-12)


def encode_indicators(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the one-hot encoding of `labels` over `class_count` classes, centred so that each row sums to 0."""
    return np.eye(class_count)[labels] - 1 / class_count


def fit_head(
    rows: np.ndarray, labels: np.ndarray, class_count: int, penalty: float, group_indices: np.ndarray | None = None
) -> LinearHead:
    """Fit a class-balanced ridge classifier with `penalty` to `rows` and their `labels`, of `class_count` classes.

    It is cross-validated by `group_indices`, if given.
    """
    weights = compute_clip_weights(labels, total=len(labels))
    return Ridge(rows, weights, penalty).fit_head(encode_indicators(labels, class_count), group_indices)


def fit_score_model(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `scores` for each class among `labels`, in order, and their covariance within a class."""
    class_indices, positions = np.unique(labels, return_inverse=True)
    means = np.stack([scores[labels == class_index].mean(axis=0) for class_index in class_indices])
    errors = scores - means[positions]
    return means, errors.T @ errors / len(errors) + _SCORE_VARIANCE_FLOOR * np.eye(scores.shape[1])


def _fit_discriminant(scores: np.ndarray, labels: np.ndarray) -> LinearHead:
    """Fit linear discriminant analysis with equal priors to (row_count, class_count) `scores` and their `labels`."""
    means, covariance = fit_score_model(scores, labels)
    directions = np.linalg.solve(covariance, means.T)
    weights = np.zeros((scores.shape[1] + 1, scores.shape[1]))
    weights[-1] = _UNTRAINED_CLASS_LOGIT
    weights[:, np.unique(labels)] = np.vstack([directions, -np.sum(means.T * directions, axis=0) / 2])
    return LinearHead(weights)


def fit_discriminant_head(
    rows: np.ndarray, labels: np.ndarray, class_count: int, group_indices: np.ndarray, penalty: float
) -> LinearHead:
    """Fit the classifier of `fit_head`, then linear discriminant analysis with equal priors to its scores.

    Those scores are predicted with each of `group_indices` held out, so they have the errors of unseen groups.
    """
    model = Ridge(rows, compute_clip_weights(labels, total=len(labels)), penalty)
    targets = encode_indicators(labels, class_count)
    held_out_scores = model.predict_leave_group_out(targets, group_indices)
    discriminant = _fit_discriminant(held_out_scores, labels)
    weights = model.solve_coefficients(targets) @ discriminant.weights[:-1]
    weights[-1] += discriminant.weights[-1]
    # The discriminant is cross-validated too: on the scores that it was fitted to, it would seem too accurate.
    fold_indices = group_indices % _DISCRIMINANT_FOLD_COUNT
    if not np.ptp(fold_indices):
        return LinearHead(weights.astype(np.float32))
    held_out_logits = np.empty_like(held_out_scores)
    for fold_index in np.unique(fold_indices):
        is_held_out = fold_indices == fold_index
        fold_discriminant = _fit_discriminant(held_out_scores[~is_held_out], labels[~is_held_out])
        held_out_logits[is_held_out] = fold_discriminant.compute_logits(held_out_scores[is_held_out])
    return LinearHead(weights.astype(np.float32), held_out_logits)


def balance_distributions(distributions: np.ndarray, exponent: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the centred targets and the row weights of class-balanced least squares on `distributions`.

    A row counts as an example of each class, in proportion to its fraction of the votes raised to `exponent`.
    """
    fractions = distributions.astype(np.float64) ** exponent
    fractions /= fractions.sum(axis=1, keepdims=True)
    class_totals = fractions.sum(axis=0)
    class_weights = len(fractions) / np.count_nonzero(class_totals) / np.maximum(class_totals, 1e-30)
    example_weights = fractions * class_weights
    row_weights = example_weights.sum(axis=1)
    return example_weights / row_weights[:, None] - 1 / fractions.shape[1], row_weights


def fit_vote_head(rows: np.ndarray, votes: np.ndarray, penalty: float, exponent: float) -> LinearHead:
    """Fit a ridge classifier with `penalty` to `rows` and `votes`, which are balanced with `exponent`.

    The softmax temperature minimises the cross-entropy of the leave-one-out predictions.
    """
    targets, row_weights = balance_distributions(votes, exponent)
    example_weights = row_weights[:, None] * (targets + 1 / votes.shape[1])
    model = Ridge(rows, row_weights, penalty)
    scores = model.predict_leave_one_out(targets)
    unit_scale = compute_logit_scale(scores)
    factor = scipy.optimize.minimize_scalar(
        lambda factor: -np.sum(example_weights * scipy.special.log_softmax(factor * unit_scale * scores, axis=1)),
        bounds=(0.01, 2),
    ).x
    return LinearHead(model.solve_coefficients(targets) * np.float32(factor * unit_scale))


def fit_regression_head(rows: np.ndarray, values: np.ndarray, group_indices: np.ndarray, penalty: float) -> LinearHead:
    """Fit a ridge regression with `penalty` to `rows` and their (row_count, dimension_count) `values`, for CCC.

    For a given correlation, CCC is highest where predictions have the labels' mean and variance, but least squares
    shrinks the variance. It is restored by a factor measured on predictions with each of `group_indices` held out.
    """
    means = values.mean(axis=0, dtype=np.float64)
    centered = values - means
    model = Ridge(rows, np.ones(len(rows)), penalty)
    held_out_deviations = model.predict_leave_group_out(centered, group_indices).std(axis=0)
    weights = model.solve_coefficients(centered) * centered.std(axis=0) / np.maximum(held_out_deviations, 1e-12)
    weights[-1] = means - rows.mean(axis=0) @ weights[:-1]
    return LinearHead(weights.astype(np.float32))
