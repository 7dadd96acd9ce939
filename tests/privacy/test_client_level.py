import math

import numpy as np
import pytest
import torch

from sser_hpc.privacy.client_level import privatize_update
from sser_hpc.privacy.randomness import Randomness


def release_update(update, noise_multiplier):
    randomness = Randomness(test_generator=np.random.default_rng(0))
    return privatize_update(update, clip_norm=0.5, noise_multiplier=noise_multiplier, randomness=randomness)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ([3.0, 4.0], [0.3, 0.4]),
        ([0.03, 0.04], [0.03, 0.04]),
        ([0.0, 0.0], [0.0, 0.0]),
        ([math.nan, 9.0], [0.0, 0.0]),
        ([math.inf, 9.0], [0.0, 0.0]),
    ],
)
def test_an_update_is_clipped_to_the_clip_norm(update, expected):
    assert release_update(torch.tensor(update), 0.0).tolist() == pytest.approx(expected)


def test_the_bound_holds_over_millions_of_weights():
    assert release_update(torch.full((3_000_000,), 0.1), 0.0).double().norm() == pytest.approx(0.5, rel=1e-6)


def test_the_noise_is_scaled_to_twice_the_clip_norm():
    assert release_update(torch.zeros(100_000), 3.0).std() == pytest.approx(3.0 * 2 * 0.5, rel=0.01)
