"""Scores and losses against scikit-learn, scipy, torch and textbook formulas."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial import distance
from sklearn import metrics as reference

from sser_hpc.errors import UserError
from sser_hpc.label_types import OutputScaling, get_label_type
from sser_hpc.label_types.base import StoredLabel

CLASSIFICATION = get_label_type("classification")
REGRESSION = get_label_type("regression")
NAMES = list("abcde")
SEEDS = st.integers(0, 10**6)


def compute_reference_ccc(x, y):
    """Lin's formula, from Pearson's r."""
    return 2 * stats.pearsonr(x, y).statistic * x.std() * y.std() / (x.var() + y.var() + (x.mean() - y.mean()) ** 2)


def score_values(labels, predicted):
    names = NAMES[: labels.shape[1]]
    return REGRESSION.compute_scores(
        [StoredLabel(values=dict(zip(names, row, strict=True))) for row in labels], predicted, names
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40))
def test_class_scores_equal_scikit_learns(pairs):
    labels, predicted = np.array(pairs).T
    scores = CLASSIFICATION.compute_scores([StoredLabel(NAMES[index]) for index in labels], np.eye(5)[predicted], NAMES)
    macro_options = {"labels": np.unique(labels), "average": "macro"}
    assert scores["uar"] == pytest.approx(reference.recall_score(labels, predicted, **macro_options))
    assert scores["macro_f1"] == pytest.approx(reference.f1_score(labels, predicted, **macro_options))
    assert scores["weighted_f1"] == pytest.approx(reference.f1_score(labels, predicted, average="weighted"))
    assert scores["war"] == pytest.approx(reference.accuracy_score(labels, predicted))
    assert scores["confusion"] == reference.confusion_matrix(labels, predicted, labels=range(5)).tolist()


@given(SEEDS)
def test_vote_scores_equal_scipys_distances(seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(6, [0.2] * 5, size=7)
    probabilities = rng.dirichlet([1] * 4, size=7) @ np.eye(4, 5)  # the last class has probability 0
    clips = [StoredLabel("a", dict(zip(NAMES, row, strict=True))) for row in counts]
    scores = CLASSIFICATION.compute_scores(clips, probabilities, NAMES)
    divergences = distance.jensenshannon(counts, probabilities, base=2, axis=1) ** 2
    cosine_distances = list(map(distance.cosine, counts, probabilities))
    assert scores["js_divergence"] == pytest.approx(divergences.mean(), abs=1e-6)
    assert scores["cosine_similarity"] == pytest.approx(1 - np.mean(cosine_distances), abs=1e-6)


def test_a_tie_is_scored_only_against_the_distribution():
    clips = [StoredLabel("a", {"a": 1}), StoredLabel("", {"a": 2, "b": 2}), StoredLabel("b")]
    scores = CLASSIFICATION.compute_scores(clips, np.array([[1, 0], [1, 0], [0, 1.0]]), ["a", "b"])
    assert (scores["uar"], scores["clips"], scores["vote_clips"], scores["confusion"]) == (1, 2, 2, [[1, 0], [0, 1]])
    assert scores["cosine_similarity"] == pytest.approx((1 + 0.5**0.5) / 2)
    assert "uar" not in CLASSIFICATION.compute_scores(clips[1:2], np.array([[1.0, 0]]), ["a", "b"])


@given(SEEDS, st.sampled_from([1e-6, 1, 1e4]))
def test_dimension_scores_equal_the_references_in_any_unit(seed, unit):
    rng = np.random.default_rng(seed)
    labels = unit * rng.normal(50, 1, (12, 2))
    predicted = labels * [1, -0.5] + unit * rng.normal(0, 1, labels.shape)
    scores = score_values(labels, predicted)
    for name, x, y in zip(NAMES, labels.T, predicted.T, strict=False):
        expected = compute_reference_ccc(x, y), stats.pearsonr(x, y).statistic, np.sqrt(np.mean((x - y) ** 2))
        assert tuple(scores["dimensions"][name].values()) == pytest.approx(expected, rel=1e-6)
    assert scores["ccc"] == pytest.approx(np.mean(list(map(compute_reference_ccc, labels.T, predicted.T))))


def test_constant_predictions_have_no_correlation():
    scores = score_values(np.array([[1.0], [2.0], [4.0]]), np.full((3, 1), 3.3, np.float32))
    assert (scores["ccc"], scores["pearson"]) == (0, 0)


def test_votes_are_encoded_as_fractions_of_those_for_the_classes():
    clips = [StoredLabel("a", {"a": 3, "b": 1, "other": 4}), StoredLabel("b")]
    assert CLASSIFICATION.encode_targets(clips, ["a", "b"]).tolist() == [[0.75, 0.25], [0, 1]]


def test_clip_weights_give_each_class_the_same_total():
    assert CLASSIFICATION.compute_clip_weights(np.eye(3)[[0, 0, 0, 1]]) == pytest.approx([1 / 6] * 3 + [1 / 2])


@given(SEEDS)
def test_the_loss_of_each_run_equals_torchs_cross_entropy_without_padded_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, 6, 4, generator=generator)
    labels = torch.randint(4, (2, 6), generator=generator)
    class_weights = torch.rand(2, 4, generator=generator) + 0.1
    weights = torch.tensor([1.0] * 4 + [0] * 2).expand(2, 6)
    targets = torch.eye(4)[labels]
    actual = CLASSIFICATION.compute_loss(
        logits, targets, weights=weights, class_weights=class_weights, label_smoothing=0.1
    )
    for run in range(2):
        loss = torch.nn.CrossEntropyLoss(class_weights[run], label_smoothing=0.1)
        torch.testing.assert_close(actual[run], loss(logits[run, :4], labels[run, :4]))


def test_the_loss_on_votes_equals_torchs_cross_entropy_with_probabilities():
    logits, target_logits = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.cross_entropy(logits, target_logits.softmax(dim=1))
    torch.testing.assert_close(CLASSIFICATION.compute_loss(logits, target_logits.softmax(dim=1)), expected)


@given(SEEDS)
def test_the_regression_loss_of_each_run_is_one_minus_ccc_without_padded_rows(seed):
    outputs, targets = np.random.default_rng(seed).normal(size=(2, 3, 9, 2)).astype(np.float32)
    weights = torch.tensor([1.0] * 7 + [0] * 2).expand(3, 9)
    actual = REGRESSION.compute_loss(torch.from_numpy(outputs), torch.from_numpy(targets), weights=weights)
    expected = [
        1 - np.mean(list(map(compute_reference_ccc, x[:7].T, y[:7].T))) for x, y in zip(outputs, targets, strict=True)
    ]
    assert actual.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("label_type", [CLASSIFICATION, REGRESSION])
def test_a_loss_reads_no_value_on_the_host_and_is_finite_on_padding_alone(label_type):
    """A meta tensor has no values, so a synchronising operation raises."""
    outputs = torch.empty(3, 8, 2, device="meta")
    assert label_type.compute_loss(outputs, outputs, weights=outputs[..., 0], label_smoothing=0.1).shape == (3,)
    outputs = torch.zeros(4, 2, requires_grad=True)
    label_type.compute_loss(outputs, torch.zeros(4, 2), weights=torch.zeros(4)).backward()
    assert outputs.grad.isfinite().all()


def test_a_stored_output_scaling_restores_the_labels_units():
    targets = np.array([[10, 5], [30, 5]], np.float32)
    scaling = OutputScaling.from_description(REGRESSION.fit_output_scaling(targets).to_description())
    assert scaling.standardize_targets(targets).tolist() == [[-1, 0], [1, 0]]
    assert scaling.unstandardize_outputs(np.array([[2.0, 0]])).tolist() == [[40, 5]]


def test_an_unknown_label_type_is_refused():
    with pytest.raises(UserError, match="unknown label type `ranking`"):
        get_label_type("ranking")


def test_label_types_import_without_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, sser_hpc.label_types; assert 'torch' not in sys.modules"], check=True
    )
