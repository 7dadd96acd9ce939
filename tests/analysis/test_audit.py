import json

import numpy as np
import pytest
from scipy import stats

from sser_hpc.analysis.audit import compute_epsilon_lower_bound, run_canary_test, run_membership_test
from sser_hpc.privacy.randomness import Randomness

AUDIT_OVERRIDES = [
    "audit={withheld: 0.2, canaries: 0.4}",
    "privacy.epsilon=1",
    "federated={rounds: 2, local_epochs: 20, batch_size: 100, learning_rate: 0.01}",
]


def test_without_delta_the_bound_is_the_log_odds_of_the_clopper_pearson_limit():
    limit = stats.binomtest(75, 100, alternative="greater").proportion_ci(0.95).low
    assert compute_epsilon_lower_bound(75, 100, 100, 0) == pytest.approx(np.log(limit / (1 - limit)))


def test_with_delta_the_bound_decreases_with_the_canary_count():
    assert 0 < compute_epsilon_lower_bound(75, 100, 1000, 1e-4) < compute_epsilon_lower_bound(75, 100, 100, 1e-4)


def test_the_bound_is_zero_at_chance_and_without_guesses():
    assert compute_epsilon_lower_bound(50, 100, 100, 0) == compute_epsilon_lower_bound(0, 0, 3, 0) == 0


def test_the_bound_is_tight_and_rarely_too_high_for_randomized_response():
    rng = np.random.default_rng(0)
    bounds = []
    for _ in range(100):
        is_member = rng.random(400) < 0.5
        responses = is_member ^ (rng.random(400) < 1 / (1 + np.e))  # exactly ε = 1
        bounds.append(run_canary_test(responses + rng.random(400) / 2, is_member, 0)["epsilon_lower_bound"])
    assert np.mean(np.array(bounds) > 1) <= 0.08
    assert np.median(bounds) > 0.6


def test_membership_metrics_equal_direct_counts():
    result = run_membership_test(np.array([-1, 49.5, 98.5, 200]), np.arange(100.0))
    assert (result["auc"], result["tpr_at_1_percent_fpr"]) == pytest.approx(((0 + 50 + 99 + 100) / 400, 0.5))


def test_the_audit_passes_a_private_run_and_fails_the_same_run_without_noise(train_on_noise, monkeypatch):
    def run_audit():
        context = train_on_noise(*AUDIT_OVERRIDES)
        assert json.loads((context.directory / "run.json").read_text())["privacy"]["epsilon"] <= 1
        return context, json.loads((context.directory / "audit.json").read_text())

    context, private_audit = run_audit()
    monkeypatch.setattr(Randomness, "add_noise", lambda *_: None)
    _, noiseless_audit = run_audit()
    assert private_audit["canaries"]["epsilon_lower_bound"] < 1 < noiseless_audit["canaries"]["epsilon_lower_bound"]
    assert private_audit["membership"]["auc"] < 0.7 < noiseless_audit["membership"]["auc"]
    assert "outside the privacy guarantee" in private_audit["outside_the_guarantee"]

    task = context.task
    assert not {clip.digest for clip in task.withheld} & {clip.digest for clip in task.train}
    assert {clip.speaker for clip in task.withheld} == {clip.speaker for clip in task.train}
    assert not task.hide_labels().canaries


def test_a_private_run_stores_no_training_speaker_and_no_training_embedding(train_on_noise):
    context = train_on_noise("privacy.epsilon=1", "federated={rounds: 1, local_epochs: 1, batch_size: 400}")
    model = json.loads((context.directory / "model/model.json").read_text())
    assert model["sources"] == {"emodb": {"seen": None, "unseen": sorted({clip.speaker for clip in context.task.test})}}
    assert sorted(file.name for file in (context.directory / "model").iterdir()) == [
        "model.json",
        "weights.safetensors",
    ]
    assert len(np.load(context.directory / "embeddings.npz")["after"]) == len(
        context.task.validation + context.task.test
    )
