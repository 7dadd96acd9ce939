"""Temperature scaling of class probabilities, and the expected calibration error (Guo et al., 2017)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

BIN_COUNT = 10  # of equal width
TEMPERATURE_BOUNDS = (0.1, 10.0)
_CALIBRATED_MODEL_FORMAT = 3  # release 0.2.0 would ignore the temperature
_LOG_TEMPERATURE_PRIOR_VARIANCE = 1.0


def add_temperature(description: Mapping[str, Any], temperature: float | None) -> dict[str, Any]:
    """Return `description`, the content of model.json, with `temperature`, which is None for an uncalibrated model."""
    if temperature is None:
        return {**description, "calibration": None}
    model_format = max(description["format"], _CALIBRATED_MODEL_FORMAT)
    return {**description, "format": model_format, "calibration": {"temperature": temperature}}


def read_temperature(description: Mapping[str, Any]) -> float | None:
    """Return the temperature in `description`, the content of model.json, or None if the model is not calibrated."""
    calibration = description.get("calibration")
    if calibration is None:
        return None
    temperature = float(calibration["temperature"])
    if not 0 < temperature < np.inf:
        raise ValueError(f"`calibration.temperature` must be positive and finite, but is {temperature}")
    return temperature


def apply_temperature(probabilities: np.ndarray, temperature: float | None) -> np.ndarray:
    """Return softmax(log(`probabilities`) / `temperature`) over the last axis, or `probabilities` if it is None.

    The order of the classes is unchanged, and a masked class keeps its probability of 0.
    """
    if temperature is None:
        return probabilities
    powers = (probabilities / probabilities.max(axis=-1, keepdims=True)) ** (1 / temperature)
    return powers / powers.sum(axis=-1, keepdims=True)


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray, *, has_target: bool = False) -> float:
    """Return the most probable temperature for held-out (clip_count, class_count) `probabilities` and their `labels`.

    The likelihood is that of each prediction being correct or not. That of the labels gave a larger ECE on two
    validation speakers. The prior is log-normal around 1: without it, a set without errors would give 0.

    With `has_target` it is at least 1: the sources' accuracy does not justify more confidence on another corpus.
    """
    from scipy.optimize import minimize_scalar  # slow to import

    predicted = probabilities.argmax(axis=1)
    is_predicted_class = np.arange(probabilities.shape[1]) == predicted[:, None]
    is_observed_outcome = is_predicted_class == (predicted == labels)[:, None]  # after an error, every other class

    def compute_loss(log_temperature: float) -> float:
        likelihoods = apply_temperature(probabilities, np.exp(log_temperature)).sum(axis=1, where=is_observed_outcome)
        log_likelihood = np.log(np.maximum(likelihoods, np.finfo(float).tiny)).sum()
        return log_temperature**2 / (2 * _LOG_TEMPERATURE_PRIOR_VARIANCE) - log_likelihood

    temperature = float(np.exp(minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS)).x))
    return max(temperature, 1.0) if has_target else temperature


def compute_bin_sums(confidences: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Bin clips by `confidences`, the probabilities of their predicted classes.

    Returns:
        (4, BIN_COUNT) sums, which add over folds: of clips, of `confidences`, of `is_correct`, and of the variance that
        `is_correct` would have if `confidences` were exact.
    """
    bin_indices = np.minimum((confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
    terms = np.ones(len(confidences)), confidences, is_correct, confidences * (1 - confidences)
    return np.stack([np.bincount(bin_indices, term, BIN_COUNT) for term in terms])


def compute_calibration_error(bin_sums: np.ndarray) -> float:
    """Return the ECE of `bin_sums`: the mean over clips of the gap between their bin's confidence and accuracy."""
    clip_counts, confidence_sums, correct_counts, _ = bin_sums
    return float(np.abs(confidence_sums - correct_counts).sum() / clip_counts.sum())


def compute_noise_floor(bin_sums: np.ndarray) -> float:
    """Return the mean ECE that sampling gives exact probabilities with `bin_sums`, by the normal approximation."""
    clip_counts, _, _, variances = bin_sums
    return float(np.sqrt(2 / np.pi * variances).sum() / clip_counts.sum())
