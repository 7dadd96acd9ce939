"""Separating a corpus's class frequencies from its offset, without its labels.

A clip's classifier scores are modelled as its class's mean + its corpus's offset + its speaker's offset + noise. The
mean of the scores cannot tell an offset from unequal class frequencies, but the shape of their distribution can.
Expectation-maximisation fits the model under several hypotheses, and the likelihood selects one. The constants were
chosen with benchmarks/hard_targets.py.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # submodules load on first use, so `predict` does not import them

_ITERATION_COUNT = 20
# The model is only approximate, so more clips than this add no evidence about class frequencies and class means.
_MAX_EFFECTIVE_CLIP_COUNT = 100
_PRIOR_SEPARATION = 0.7  # of the class means in a new corpus, relative to the source's
# The weight of each prior, in clips.
_SEPARATION_PRIOR_COUNT = 50
_CLASS_MEAN_PRIOR_COUNT = 20
_COVARIANCE_PRIOR_COUNT = 200
_CORPUS_OFFSET_PRIOR_COUNT = 20
_SPEAKER_OFFSET_PRIOR_COUNT = 3
_LARGE_OFFSET = 5.0  # the norm at which the offset's prior, which has heavy tails, loses half of its weight
_FIXED = 1e9  # a concentration at which frequencies equal their prior


@dataclass(frozen=True)
class _Hypothesis:
    corpus_concentration: float  # of the Dirichlet prior of the corpus's class frequencies, around equal ones
    speaker_concentration: float  # of that of each speaker's, around the corpus's
    initial_offset: float  # as a fraction of the mean score
    log_prior: float  # per clip


_HYPOTHESES = (
    _Hypothesis(_FIXED, _FIXED, initial_offset=1.0, log_prior=0.04),
    _Hypothesis(6.0, _FIXED, initial_offset=0.5, log_prior=0.0),
    _Hypothesis(6.0, _FIXED, initial_offset=1.0, log_prior=0.0),
    _Hypothesis(6.0, 0.5, initial_offset=0.5, log_prior=-0.1),
    _Hypothesis(6.0, 0.5, initial_offset=1.0, log_prior=-0.1),
)


@dataclass(frozen=True)
class ClassMixture:
    """The fitted model of one corpus."""

    posteriors: np.ndarray  # (clip_count, class_count)
    frequencies: np.ndarray  # (class_count,), of the corpus
    speaker_log_odds: np.ndarray  # (clip_count, class_count): the log of the speaker's frequencies over the corpus's
    separation: float  # of the class means, relative to the source's
    offset_prior_weight: float  # near 1 for a corpus like the source, and near 0 for a distant one
    varies_by_speaker: bool  # whether speakers have their own class frequencies
    log_posterior: float  # per clip, up to a constant


def sum_by_group(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of `values` for each of `group_indices`, which number the groups from 0."""
    row_count = len(values)
    return scipy.sparse.csc_array((np.ones(row_count, values.dtype), group_indices, np.arange(row_count + 1))) @ values


def _fit_hypothesis(
    scores: np.ndarray, source_means: np.ndarray, speaker_indices: np.ndarray, hypothesis: _Hypothesis
) -> ClassMixture:
    """Fit the model to `scores`. A clip's speaker terms come from the speaker's other clips, so none fits itself."""
    clip_count, width = scores.shape
    class_count = len(source_means)
    other_counts = np.bincount(speaker_indices)[speaker_indices, None] - 1
    clip_weight = min(1.0, _MAX_EFFECTIVE_CLIP_COUNT / clip_count)

    def sum_other_clips(values: np.ndarray) -> np.ndarray:
        return sum_by_group(values, speaker_indices)[speaker_indices] - values

    centered = scores - hypothesis.initial_offset * scores.mean(axis=0)
    separation = _PRIOR_SEPARATION
    means = separation * source_means
    covariance = np.eye(width)
    frequencies = np.full(class_count, 1 / class_count)
    log_priors = np.log(frequencies)
    for _ in range(_ITERATION_COUNT):
        posteriors = scipy.special.softmax(_compute_log_densities(centered, means, covariance) + log_priors, axis=1)
        class_counts = posteriors.sum(axis=0)
        frequencies = clip_weight * class_counts + hypothesis.corpus_concentration / class_count
        frequencies /= frequencies.sum()
        speaker_counts = hypothesis.speaker_concentration * frequencies + sum_other_clips(posteriors)
        log_priors = np.log(speaker_counts / (hypothesis.speaker_concentration + other_counts))

        residuals = scores - posteriors @ means
        offset_prior_weight = 1 / (1 + float(np.square(residuals.mean(axis=0) / _LARGE_OFFSET).sum()))
        corpus_offset = residuals.sum(axis=0) / (clip_count + offset_prior_weight * _CORPUS_OFFSET_PRIOR_COUNT)
        speaker_offsets = sum_other_clips(residuals - corpus_offset) / (other_counts + _SPEAKER_OFFSET_PRIOR_COUNT)
        centered = scores - corpus_offset - speaker_offsets

        class_sums = posteriors.T @ centered
        separation = float(
            (np.sum(class_sums * source_means) + _SEPARATION_PRIOR_COUNT * _PRIOR_SEPARATION)
            / (class_counts @ np.square(source_means).sum(axis=1) + _SEPARATION_PRIOR_COUNT)
        )
        means = clip_weight * class_sums + _CLASS_MEAN_PRIOR_COUNT * separation * source_means
        means /= clip_weight * class_counts[:, None] + _CLASS_MEAN_PRIOR_COUNT
        cross_scatter = class_sums.T @ means
        scatter = centered.T @ centered - cross_scatter - cross_scatter.T + (means.T * class_counts) @ means
        covariance = (scatter + _COVARIANCE_PRIOR_COUNT * np.eye(width)) / (clip_count + _COVARIANCE_PRIOR_COUNT)
    log_joint = _compute_log_densities(centered, means, covariance) + log_priors
    return ClassMixture(
        posteriors=scipy.special.softmax(log_joint, axis=1),
        frequencies=frequencies,
        speaker_log_odds=log_priors - np.log(frequencies),
        separation=separation,
        offset_prior_weight=offset_prior_weight,
        varies_by_speaker=hypothesis.speaker_concentration < _FIXED,
        log_posterior=float(scipy.special.logsumexp(log_joint, axis=1).mean()) + hypothesis.log_prior,
    )


def _compute_log_densities(rows: np.ndarray, means: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return the (row_count, class_count) Gaussian log densities of `rows`, up to a constant."""
    precision = np.linalg.inv(covariance)
    row_terms, mean_terms = (np.sum(values @ precision * values, axis=1) for values in (rows, means))
    return rows @ precision @ means.T - (row_terms[:, None] + mean_terms + np.linalg.slogdet(covariance)[1]) / 2


def fit_class_mixture(scores: np.ndarray, source_means: np.ndarray, speaker_indices: np.ndarray) -> ClassMixture:
    """Return the most probable model of one corpus.

    Args:
        scores: (clip_count, width), in units where the source's covariance within a class is the identity.
        source_means: The (class_count, width) mean scores of the source's classes.
        speaker_indices: Each clip's speaker, from 0. A clip of an unknown speaker has an index of its own.
    """
    has_repeated_speakers = speaker_indices.max() + 1 < len(speaker_indices)
    mixtures = [
        _fit_hypothesis(scores.astype(np.float64), source_means.astype(np.float64), speaker_indices, hypothesis)
        for hypothesis in _HYPOTHESES
        if has_repeated_speakers or hypothesis.speaker_concentration == _FIXED
    ]
    return max(mixtures, key=lambda mixture: mixture.log_posterior)
