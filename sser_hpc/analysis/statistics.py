"""Confidence intervals and significance tests with two random factors: test speakers and training runs.

Clips of one speaker are correlated, and all runs share their test clips, so speakers and runs are crossed. An
`Estimator` defines the score.

Variance components are combined by Banerjee's method: each is weighted by the critical value at its own degrees of
freedom. Satterthwaite's approximation over all components exceeds the nominal error rate with two or three seeds.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # submodules load on first use, so a report without scores does not import them

from sser_hpc.analysis.estimators import Estimator

MIN_SPEAKERS = 5
MIN_SEEDS = 2
CONFIDENCE_LEVEL = 0.95
_RESAMPLE_COUNT = 4000
_BATCH_SIZE = 500  # resamples in memory at once
_VARIANCE_TOLERANCE = 1e-20
_MIN_P_VALUE = 1e-15


@dataclass(frozen=True)
class Sample:
    """The predictions of one method, as the sums by speaker that an `Estimator` takes.

    `sums` is the mean over all runs. `seed_sums` has a leading axis for the seeds that have
    every fold. With fewer than MIN_SEEDS the training variance is taken as 0, which holds only for a deterministic
    method or for one fixed model: the caller must check that.
    """

    sums: np.ndarray
    seed_sums: np.ndarray


@dataclass(frozen=True)
class Difference:
    """The difference in score between two methods, with its test."""

    value: float
    interval: tuple[float, float] | None = None
    p_value: float | None = None  # two-sided, not corrected for multiple comparisons
    effect_size: float | None = None  # Cohen's d, in standard deviations of one speaker's difference between two runs


@dataclass(frozen=True)
class Anova:
    """The result of a repeated-measures ANOVA over methods."""

    f_statistic: float
    degrees_of_freedom: float  # of the numerator, with Box's correction for non-sphericity
    p_value: float
    effect_size: float  # partial η²


@dataclass(frozen=True)
class _VarianceComponent:
    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True)
class _TrainingVariance:
    of_mean: float  # of the score averaged over seeds
    of_single_run: float  # what one run adds to the variance of a speaker's score averaged over seeds
    seed_count: int


@dataclass(frozen=True)
class _Decomposition:
    """The variation among the methods' scores, and the components of its expected value under the null hypothesis."""

    sum_of_squares: float
    degrees_of_freedom: float
    components: list[_VarianceComponent]
    single_run_variance: float  # of one speaker's centred scores with one run of each method, summed over methods


def _estimate_training_variance(sample: Sample, estimator: Estimator) -> _TrainingVariance:
    seed_count = len(sample.seed_sums)
    if seed_count < MIN_SEEDS:
        return _TrainingVariance(0.0, 0.0, seed_count)
    scores = np.stack([estimator.compute_speaker_scores(sums) for sums in sample.seed_sums])
    seed_scores = scores.mean(axis=1)
    interaction_variance = (scores - seed_scores[:, None]).var(axis=0, ddof=1).sum() / (len(sample.sums) - 1)
    # UAR is discrete, so seeds can tie. The seed × speaker interaction is a lower bound on the expected variance.
    score_variance = max(seed_scores.var(ddof=1), interaction_variance / len(sample.sums))
    single_run_variance = scores.var(axis=0, ddof=1).mean() - interaction_variance / seed_count
    return _TrainingVariance(float(score_variance / seed_count), float(single_run_variance), seed_count)


def _pool_training_variances(estimates: Sequence[_TrainingVariance], weight: float) -> list[_VarianceComponent]:
    """Return components of `weight` times each variance. Those with equal seed counts are pooled."""
    components = []
    nonzero_estimates = [estimate for estimate in estimates if estimate.of_mean > _VARIANCE_TOLERANCE]
    for seed_count in sorted({estimate.seed_count for estimate in nonzero_estimates}):
        variances = weight * np.array(
            [estimate.of_mean for estimate in nonzero_estimates if estimate.seed_count == seed_count]
        )
        # A lower bound on Welch's degrees of freedom, which are too high for 2 or 3 seeds with unequal variances.
        degrees_of_freedom = (seed_count - 1) * float(variances.sum() / variances.max())
        components.append(_VarianceComponent(float(variances.sum()), degrees_of_freedom))
    return components


def _decompose_variance(samples: Sequence[Sample], estimator: Estimator) -> _Decomposition | None:
    """Return None with fewer than MIN_SPEAKERS speakers, or if neither speakers nor seeds vary."""
    speaker_count = len(samples[0].sums)
    if speaker_count < MIN_SPEAKERS:
        return None
    centering = np.eye(len(samples)) - 1 / len(samples)
    scores = centering @ np.stack([estimator.compute_speaker_scores(sample.sums) for sample in samples])
    training_variances = [_estimate_training_variance(sample, estimator) for sample in samples]
    speaker_covariance = np.cov(scores)
    training_covariance = centering @ np.diag([estimate.of_mean for estimate in training_variances]) @ centering
    covariance = speaker_covariance / speaker_count + training_covariance
    if covariance.trace() < _VARIANCE_TOLERANCE:
        return None
    degrees_of_freedom = float(covariance.trace() ** 2 / np.square(covariance).sum())
    speaker_component = _VarianceComponent(
        speaker_covariance.trace() / speaker_count, degrees_of_freedom * (speaker_count - 1)
    )
    weight = 1 - 1 / len(samples)
    return _Decomposition(
        sum_of_squares=float(np.square(scores.mean(axis=1)).sum()),
        degrees_of_freedom=degrees_of_freedom,
        components=[speaker_component, *_pool_training_variances(training_variances, weight)],
        single_run_variance=float(
            speaker_covariance.trace() + weight * sum(estimate.of_single_run for estimate in training_variances)
        ),
    )


def _compute_critical_value(components: Sequence[_VarianceComponent], numerator_df: float, alpha: float) -> float:
    """Return the sum of squares that is significant at level `alpha`."""
    # 1 / F(m, n) is distributed as F(n, m). The lower quantile keeps its precision for a small `alpha`.
    return float(
        sum(
            component.variance / scipy.special.fdtri(component.degrees_of_freedom, numerator_df, alpha)
            for component in components
        )
    )


def _compute_p_value(decomposition: _Decomposition) -> float:
    """Solve for the level at which the sum of squares equals its critical value."""

    def compute_excess(log_alpha: float) -> float:
        alpha = np.exp(log_alpha)
        critical_value = _compute_critical_value(decomposition.components, decomposition.degrees_of_freedom, alpha)
        return decomposition.sum_of_squares - critical_value

    if compute_excess(np.log(_MIN_P_VALUE)) >= 0:
        return _MIN_P_VALUE
    return float(np.exp(scipy.optimize.brentq(compute_excess, np.log(_MIN_P_VALUE), 0)))


def _count_draws(indices: np.ndarray) -> np.ndarray:
    """Return how often each speaker occurs in each row of the (resample_count, speaker_count) `indices`."""
    row_offsets = indices.shape[1] * np.arange(len(indices))[:, None]
    return np.bincount((indices + row_offsets).ravel(), minlength=indices.size).reshape(indices.shape)


def _bootstrap_speakers(sums: np.ndarray, estimator: Estimator) -> tuple[float, float]:
    """Return Hesterberg's expanded percentile interval. Plain percentiles are too narrow for few speakers.

    It equals that of `scipy.stats.bootstrap`, whose import would add a second to every launch and `evaluate`.
    """
    speaker_count = len(sums)
    t_quantile = scipy.special.stdtrit(speaker_count - 1, (1 + CONFIDENCE_LEVEL) / 2)
    tail = scipy.special.ndtr(-np.sqrt(speaker_count / (speaker_count - 1)) * t_quantile)
    rng = np.random.default_rng(0)
    scores = []
    for start in range(0, _RESAMPLE_COUNT, _BATCH_SIZE):
        indices = rng.integers(speaker_count, size=(min(_BATCH_SIZE, _RESAMPLE_COUNT - start), speaker_count))
        scores.append(estimator.compute_score(sums, _count_draws(indices)))
    low, high = np.quantile(np.concatenate(scores), [tail, 1 - tail])
    return float(low), float(high)


def compute_interval(sample: Sample, estimator: Estimator) -> tuple[float, float] | None:
    """Bootstrap the speakers of `sample` and add the training variance. Return None below MIN_SPEAKERS speakers."""
    if len(sample.sums) < MIN_SPEAKERS:
        return None
    score = float(estimator.compute_score(sample.sums))
    components = _pool_training_variances([_estimate_training_variance(sample, estimator)], weight=1)
    training_margin = np.sqrt(_compute_critical_value(components, 1, 1 - CONFIDENCE_LEVEL))
    low, high = _bootstrap_speakers(sample.sums, estimator)
    low = score - float(np.hypot(score - low, training_margin))
    high = score + float(np.hypot(high - score, training_margin))
    return max(low, estimator.lower_bound), min(high, 1.0)


def compute_difference(sample: Sample, baseline: Sample, estimator: Estimator) -> Difference:
    """Test `sample` against `baseline` on the same clips. If both are deterministic, this is the paired t-test."""
    difference = float(estimator.compute_score(sample.sums) - estimator.compute_score(baseline.sums))
    decomposition = _decompose_variance([sample, baseline], estimator)
    if decomposition is None:
        return Difference(difference)
    # The sum of squares of two centred values is half their squared difference.
    margin = float(np.sqrt(2 * _compute_critical_value(decomposition.components, 1, 1 - CONFIDENCE_LEVEL)))
    effect_size = difference / float(np.sqrt(2 * decomposition.single_run_variance))
    max_difference = 1 - estimator.lower_bound
    interval = max(difference - margin, -max_difference), min(difference + margin, max_difference)
    return Difference(difference, interval, _compute_p_value(decomposition), effect_size)


@dataclass(frozen=True)
class TaskPair:
    """A method and its baseline on one task. Tasks with the same `corpus` may share `speakers`."""

    sample: Sample
    baseline: Sample
    estimator: Estimator
    corpus: str
    speakers: Sequence[str]


def _estimate_mean_training_variance(samples: Sequence[Sample], estimators: Sequence[Estimator]) -> _TrainingVariance:
    """Return the training variance of the mean over tasks. One seed's runs may be correlated across tasks."""
    estimates = list(map(_estimate_training_variance, samples, estimators))
    seed_count = min(estimate.seed_count for estimate in estimates)
    if seed_count < MIN_SEEDS:
        return _TrainingVariance(0.0, 0.0, seed_count)
    scores = [
        [estimator.compute_score(sums) for sums in sample.seed_sums[:seed_count]]
        for sample, estimator in zip(samples, estimators, strict=True)
    ]
    variance_if_independent = sum(estimate.of_mean for estimate in estimates) / len(estimates) ** 2
    observed_variance = float(np.mean(scores, axis=0).var(ddof=1)) / seed_count
    return _TrainingVariance(max(variance_if_independent, observed_variance), 0.0, seed_count)


def compute_mean_difference(pairs: Sequence[TaskPair]) -> Difference:
    """Test the difference between the means over the fixed tasks `pairs`. A speaker in several tasks counts once."""
    differences = []
    influences: dict[str, Counter[str]] = {}  # on the mean difference, by corpus and speaker
    for pair in pairs:
        estimator = pair.estimator
        differences.append(estimator.compute_score(pair.sample.sums) - estimator.compute_score(pair.baseline.sums))
        scores = estimator.compute_speaker_scores(pair.sample.sums) - estimator.compute_speaker_scores(
            pair.baseline.sums
        )
        task_influences = (scores - scores.mean()) / (len(scores) * len(pairs))
        influences.setdefault(pair.corpus, Counter()).update(dict(zip(pair.speakers, task_influences, strict=True)))
    components = [
        _VarianceComponent(len(values) * float(np.var(list(values.values()), ddof=1)), len(values) - 1)
        for values in influences.values()
    ]
    estimators = [pair.estimator for pair in pairs]
    training_variances = [
        _estimate_mean_training_variance([pair.sample for pair in pairs], estimators),
        _estimate_mean_training_variance([pair.baseline for pair in pairs], estimators),
    ]
    components += _pool_training_variances(training_variances, weight=1)
    difference = float(np.mean(differences))
    if sum(component.variance for component in components) < _VARIANCE_TOLERANCE:
        return Difference(difference)
    margin = float(np.sqrt(_compute_critical_value(components, 1, 1 - CONFIDENCE_LEVEL)))
    p_value = _compute_p_value(_Decomposition(difference**2, 1, components, 0.0))
    return Difference(difference, (difference - margin, difference + margin), p_value)


def compute_anova(samples: Sequence[Sample], estimator: Estimator) -> Anova | None:
    """Test whether any of `samples` differs. If all are deterministic, this is Greenhouse and Geisser's ANOVA."""
    decomposition = _decompose_variance(samples, estimator)
    if decomposition is None:
        return None
    speaker_count = len(samples[0].sums)
    effect_sum = speaker_count * decomposition.sum_of_squares
    error_sum = (speaker_count - 1) * decomposition.single_run_variance
    return Anova(
        f_statistic=decomposition.sum_of_squares / sum(component.variance for component in decomposition.components),
        degrees_of_freedom=decomposition.degrees_of_freedom,
        p_value=_compute_p_value(decomposition),
        effect_size=effect_sum / (effect_sum + error_sum),
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by Holm's step-down method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()
