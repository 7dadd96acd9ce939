import numpy as np
import pytest
import scipy.signal

from sser_hpc.features.fedemonet.embedding import compute_mutual_information, estimate_delay, estimate_dimension
from sser_hpc.features.fedemonet.phase_space import compute_density, compute_phase_densities
from sser_hpc.features.fedemonet.series import compute_moving_mean

NOISE = np.random.default_rng(0).standard_normal(100_000)


def test_density_matches_histogramdd():
    series = NOISE[:5000]
    points = [series[start : start + 5000 - 14].clip(-2.5, 2.5) for start in (0, 7, 14)]
    expected = np.histogramdd(points, bins=16, range=[(-2.5, 2.5)] * 3)[0]
    np.testing.assert_allclose(compute_density(series, 7), expected / expected.sum(), atol=1e-7)


@pytest.mark.parametrize("width", [1, 4, 7, 50])
def test_moving_mean_truncates_its_window_at_the_ends(width):
    values = NOISE[:20]
    expected = [values[max(index - width // 2, 0) : index - width // 2 + width].mean() for index in range(20)]
    np.testing.assert_allclose(compute_moving_mean(values, width), expected, atol=1e-6)


def compute_density_distances(first, second):
    first, second = (
        compute_phase_densities((wave / np.abs(wave).max()).astype(np.float32), 21) for wave in (first, second)
    )
    return np.abs(first - second).sum(axis=(1, 2, 3)) / 2


def test_each_scale_is_most_sensitive_to_its_own_modulation_rate():
    time = np.arange(8 * 16_000) / 16_000

    def generate_modulated_tone(carrier=800, flutter=40, rhythm=1.3):
        log_envelope = 0.3 * np.sin(2 * np.pi * flutter * time) + 0.1 * np.sin(2 * np.pi * rhythm * time)
        return np.sin(2 * np.pi * carrier * time) * np.exp(log_envelope)

    assert compute_density_distances(generate_modulated_tone(), generate_modulated_tone(carrier=1200)).argmax() == 0
    assert compute_density_distances(generate_modulated_tone(), generate_modulated_tone(flutter=80)).argmax() == 1
    assert compute_density_distances(generate_modulated_tone(), generate_modulated_tone(rhythm=2.9)).argmax() == 2


def test_a_delay_of_zero_is_rejected():
    with pytest.raises(ValueError, match="at least one sample"):
        compute_phase_densities(NOISE.astype(np.float32), 0)


def test_mutual_information_matches_the_formula_for_a_gaussian_process():
    correlation = 0.7 ** np.arange(1, 5)
    series = scipy.signal.lfilter([1], [1, -0.7], NOISE)
    np.testing.assert_allclose(
        compute_mutual_information(series, 4, bin_count=32)[1:], -np.log(1 - correlation**2) / 2, atol=0.015
    )


@pytest.mark.parametrize("period", [24.1, 60.3])
def test_the_delay_of_a_noisy_sine_is_a_quarter_period(period):
    series = np.sin(2 * np.pi * np.arange(len(NOISE)) / period) + 0.4 * NOISE
    assert estimate_delay(series) == pytest.approx(period / 4, abs=1)


def test_the_henon_map_needs_two_dimensions():
    series = [0.1, 0.1]
    for _ in range(2000):
        series.append(1 - 1.4 * series[-1] ** 2 + 0.3 * series[-2])
    assert estimate_dimension(np.array(series[100:]), 1) == 2


def test_the_lorenz_attractor_needs_three_dimensions():
    x, y, z = 1.0, 1.0, 20.0
    series = []
    for _ in range(40_000):
        x, y, z = x + 0.02 * (y - x), y + 0.002 * (x * (28 - z) - y), z + 0.002 * (x * y - 8 / 3 * z)
        series.append(x)
    assert estimate_dimension(np.array(series[2000::5]), 16, max_dimension=4, tolerance=0.01) == 3


def test_noise_has_no_dimension():
    assert estimate_dimension(NOISE[:2000], 1) is None
