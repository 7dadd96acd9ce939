import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from sser_hpc.analysis import statistics
from sser_hpc.analysis.estimators import UarEstimator

BALANCED_COUNTS = np.full((8, 4), 10.0)


def draw_hits(rng, counts, recall=0.6):
    """Draw hits with a random recall per speaker, so that clips are not independent."""
    speaker_recalls = rng.uniform(recall - 0.3, recall + 0.3, (len(counts), 1))
    return rng.binomial(counts.astype(int), speaker_recalls).astype(float)


def make_sample(hits):
    """Return the sample of a deterministic method."""
    return statistics.Sample(hits, hits[None])


def test_intervals_have_nominal_coverage(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLE_COUNT", 500)
    rng = np.random.default_rng(0)
    intervals = [
        statistics.compute_interval(make_sample(draw_hits(rng, BALANCED_COUNTS)), UarEstimator(BALANCED_COUNTS))
        for _ in range(400)
    ]
    assert 0.92 <= np.mean([low <= 0.6 <= high for low, high in intervals]) <= 0.98


def test_more_clips_of_the_same_speakers_do_not_narrow_an_interval():
    hits = draw_hits(np.random.default_rng(0), BALANCED_COUNTS)
    expected = statistics.compute_interval(make_sample(hits), UarEstimator(BALANCED_COUNTS))
    assert statistics.compute_interval(make_sample(100 * hits), UarEstimator(100 * BALANCED_COUNTS)) == pytest.approx(
        expected
    )


def test_four_speakers_get_no_interval_and_no_test():
    samples = [make_sample(draw_hits(np.random.default_rng(seed), BALANCED_COUNTS[:4])) for seed in (0, 1)]
    difference = statistics.compute_difference(*samples, UarEstimator(BALANCED_COUNTS[:4]))
    assert (
        difference.interval,
        difference.p_value,
        statistics.compute_anova(samples, UarEstimator(BALANCED_COUNTS[:4])),
    ) == (
        None,
        None,
        None,
    )


def test_a_difference_is_the_paired_t_test_of_per_speaker_uars():
    hits, baseline_hits = (draw_hits(np.random.default_rng(seed), BALANCED_COUNTS) for seed in (0, 1))
    expected = stats.ttest_rel(hits.mean(axis=1) / 10, baseline_hits.mean(axis=1) / 10)
    actual = statistics.compute_difference(make_sample(hits), make_sample(baseline_hits), UarEstimator(BALANCED_COUNTS))
    assert (actual.p_value, actual.effect_size) == pytest.approx((expected.pvalue, expected.statistic / np.sqrt(8)))
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert (
        statistics.compute_difference(make_sample(hits), make_sample(hits), UarEstimator(BALANCED_COUNTS)).p_value
        is None
    )


@given(st.integers(0, 1000))
def test_speaker_scores_average_to_the_pooled_uar_whatever_clips_speakers_lack(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 3, (6, 4)).astype(float) * [1, 1, 5, 0] + np.eye(6, 4) * [1, 1, 1, 0]
    hits = draw_hits(rng, counts)
    pooled = np.mean([hits[:, class_index].sum() / counts[:, class_index].sum() for class_index in range(3)])
    assert UarEstimator(counts).compute_speaker_scores(hits).mean() == pytest.approx(pooled)
    assert UarEstimator(counts).compute_score(hits) == pytest.approx(pooled)


def test_holm_steps_down_and_keeps_the_order():
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03, 0.6, 0.005]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.6, 0.025]
    )
    assert statistics.apply_holm_correction([]) == []


def test_anova_equals_the_f_test_of_nested_regressions():
    method_hits = [draw_hits(np.random.default_rng(seed), BALANCED_COUNTS, 0.4 + seed / 10) for seed in range(3)]
    y = np.concatenate([hits.mean(axis=1) for hits in method_hits])
    speaker_columns, method_columns = np.tile(np.eye(8), (3, 1)), np.repeat(np.eye(3)[:, 1:], 8, axis=0)
    [reduced_residual], [full_residual] = (
        np.linalg.lstsq(x, y)[1] for x in (speaker_columns, np.hstack([speaker_columns, method_columns]))
    )
    f_statistic = (reduced_residual - full_residual) / 2 / (full_residual / 14)
    # Greenhouse and Geisser's epsilon, from the eigenvalues of the covariance of orthonormal contrasts.
    eigenvalues = np.linalg.eigvalsh(np.cov(linalg.helmert(3) @ y.reshape(3, 8)))
    epsilon = eigenvalues.sum() ** 2 / (2 * np.square(eigenvalues).sum())
    expected = f_statistic, stats.f.sf(f_statistic, 2 * epsilon, 14 * epsilon), 1 - full_residual / reduced_residual
    actual = statistics.compute_anova([make_sample(hits) for hits in method_hits], UarEstimator(BALANCED_COUNTS))
    assert (actual.f_statistic, actual.p_value, actual.effect_size) == pytest.approx(expected)


@pytest.mark.parametrize("speaker_count", [5, 12, 91])
def test_the_interval_equals_the_percentile_bootstrap_of_scipy(speaker_count):
    rng = np.random.default_rng(speaker_count)
    counts = rng.integers(1, 12, (speaker_count, 4)).astype(float)
    hits = draw_hits(rng, counts)
    z_score = np.sqrt(speaker_count / (speaker_count - 1)) * stats.t.ppf(0.975, speaker_count - 1)
    expected = stats.bootstrap(
        (np.arange(speaker_count),),
        lambda indices, axis: (hits[indices].sum(axis=-2) / counts[indices].sum(axis=-2)).mean(axis=-1),
        n_resamples=4000,
        batch=500,
        confidence_level=2 * stats.norm.cdf(z_score) - 1,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert statistics.compute_interval(make_sample(hits), UarEstimator(counts)) == pytest.approx(expected, abs=1e-12)
