"""SHAP and LIME over a clip's named features.

Both evaluate the network with some features set to their baseline, the value that its scaling maps to zero. They
therefore need no training clip, and a private model can be explained from its directory alone.
"""

from collections.abc import Callable

import numpy as np
import shap
import torch
from captum._utils.models.linear_model import SkLearnRidge
from captum.attr import Lime
from torch import Tensor

Score = Callable[[Tensor], Tensor]  # (batch_size, feature_count) to (batch_size,)
_HELD_OUT_SAMPLE_COUNT = 200


def compute_shap_values(score: Score, features: Tensor, sample_count: int) -> np.ndarray:
    """Run Kernel SHAP with `sample_count` samples. The values sum to the `score` of `features` minus the baseline's."""

    def score_arrays(rows: np.ndarray) -> np.ndarray:
        return score(torch.from_numpy(rows).to(features)).cpu().double().numpy()

    rng_state = np.random.get_state()  # shap draws from numpy's global generator
    np.random.seed(0)
    try:
        explainer = shap.KernelExplainer(score_arrays, np.zeros((1, len(features))))
        return explainer.shap_values(features.cpu().double().numpy(), nsamples=sample_count, l1_reg=False, silent=True)
    finally:
        np.random.set_state(rng_state)


def compute_lime_weights(score: Score, features: Tensor, sample_count: int) -> tuple[np.ndarray, float]:
    """Fit a linear model of `score` to `sample_count` perturbations of `features`.

    Return its weights, and its R² on held-out perturbations.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lime = Lime(score, SkLearnRidge(alpha=0.01))
        weights = lime.attribute(features[None], n_samples=sample_count, perturbations_per_eval=sample_count)[0]
        weights = weights * (features != 0)
        masks = (torch.rand(_HELD_OUT_SAMPLE_COUNT, len(features)) < 0.5).to(features)
    scores = score(masks * features)
    r_squared = 1 - (scores - masks @ weights).var() / scores.var().clamp(min=1e-12)
    return weights.cpu().numpy(), float(r_squared)
