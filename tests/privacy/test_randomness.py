import pickle

import numpy as np
import pytest
import torch
from scipy.stats import kstest, norm

from sser_hpc.privacy.randomness import Randomness, _convert_to_standard_normals


def test_noise_is_added_and_is_gaussian_with_the_stated_deviation(device):
    values = torch.full((200_001,), 5.0, device=device)
    Randomness(test_generator=np.random.default_rng(0)).add_noise(values, 3.0)
    assert kstest(values.cpu(), norm(5, 3).cdf).pvalue > 0.001
    assert len(values.unique()) > 190_000


def test_the_two_normals_of_a_word_are_independent_and_have_gaussian_tails():
    pair = _convert_to_standard_normals(np.random.SFC64(0).random_raw(1_000_000)).reshape(2, -1).astype(float)
    assert np.abs(np.corrcoef([*pair, *pair**2]) - np.eye(4)).max() < 0.005
    for threshold in 1, 2, 3, 4:
        expected = 2 * norm.sf(threshold) * pair.size
        assert abs((np.abs(pair) > threshold).sum() - expected) < 4 * expected**0.5


def test_extreme_words_give_finite_noise_beyond_seven_standard_deviations():
    noise = _convert_to_standard_normals(np.array([0, 2**64 - 1], np.uint64))
    assert np.isfinite(noise).all()
    assert noise.max() == pytest.approx((-2 * np.log(2**-41)) ** 0.5)


def test_global_seeds_do_not_repeat_the_noise_or_the_sample(device):
    def draw_noise_and_sample():
        torch.manual_seed(0)
        np.random.seed(0)
        randomness = Randomness()
        noise = torch.zeros(100, device=device)
        randomness.add_noise(noise, 1.0)
        return noise.tolist(), randomness.draw_poisson_sample(200, 0.5).tolist()

    first, second = draw_noise_and_sample(), draw_noise_and_sample()
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_sample_sizes_are_binomial_and_may_be_zero():
    randomness = Randomness(test_generator=np.random.default_rng(0))
    sizes = np.array([len(randomness.draw_poisson_sample(20, 0.1)) for _ in range(10_000)])
    assert (sizes.mean(), sizes.var(), (sizes == 0).mean()) == pytest.approx((2, 1.8, 0.9**20), rel=0.07)


def test_the_state_cannot_be_saved():
    with pytest.raises(TypeError, match="cannot be saved"):
        pickle.dumps(Randomness())
