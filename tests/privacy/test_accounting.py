import json
import math
from dataclasses import asdict

import dp_accounting as google
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

from sser_hpc.errors import UserError
from sser_hpc.privacy.accounting import Ledger, calibrate_noise_multiplier, compute_composed_epsilon, compute_epsilon

DELTA = 1e-5


def compute_reference_epsilon(*entries, interval=1e-3):
    accountant = google.pld.PLDAccountant(value_discretization_interval=interval)
    for noise, sample_rate, step_count in entries:
        accountant.compose(google.PoissonSampledDpEvent(sample_rate, google.GaussianDpEvent(noise)), step_count)
    return accountant.get_epsilon(DELTA)


def compute_analytic_epsilon(noise):
    """Balle and Wang (2018), theorem 8."""

    def compute_excess_delta(epsilon):
        return (
            norm.cdf(0.5 / noise - epsilon * noise)
            - math.exp(epsilon + norm.logcdf(-0.5 / noise - epsilon * noise))
            - DELTA
        )

    return brentq(compute_excess_delta, 0, 1e5)


@pytest.mark.parametrize("entry", [(4.1, 0.1, 100), (1.1, 0.03, 1000), (2.0, 0.5, 1)])
def test_epsilon_is_a_tight_upper_bound_by_a_second_accountant(entry):
    epsilon, accountant = compute_epsilon(*entry, DELTA)
    assert accountant == "prv"
    assert 1 <= epsilon / compute_reference_epsilon(entry) < 1.02


@pytest.mark.parametrize(("noise", "round_count"), [(1.0, 1), (20.0, 30), (200.0, 30)])
def test_unsampled_rounds_match_the_analytic_gaussian_mechanism(noise, round_count):
    assert (
        1
        <= compute_epsilon(noise, 1.0, round_count, DELTA)[0] / compute_analytic_epsilon(noise / math.sqrt(round_count))
        < 1.02
    )


def test_tiny_noise_falls_back_to_rdp_and_is_still_an_upper_bound():
    epsilon, accountant = compute_epsilon(0.1, 1.0, 30, DELTA)
    assert accountant == "rdp"
    assert 1 <= epsilon / compute_analytic_epsilon(0.1 / math.sqrt(30)) < 1.2


def test_zero_steps_give_zero_epsilon():
    assert compute_epsilon(1.0, 0.1, 0, DELTA)[0] == 0


def test_zero_noise_gives_infinite_epsilon():
    assert compute_epsilon(0.0, 0.1, 1, DELTA)[0] == math.inf


@pytest.mark.parametrize(("budget", "sample_rate", "step_count"), [(1.0, 0.1, 300), (8.0, 0.2, 100), (1.0, 1.0, 30)])
def test_calibrated_noise_spends_nearly_all_of_the_budget_and_no_more(budget, sample_rate, step_count):
    noise = calibrate_noise_multiplier(budget, DELTA, sample_rate, step_count)
    assert (
        0.97 * budget
        < compute_reference_epsilon((noise, sample_rate, step_count))
        <= compute_epsilon(noise, sample_rate, step_count, DELTA)[0]
        <= budget
    )


def test_a_sweep_costs_the_composition_of_its_trials():
    trials = [(2.0, 0.1, 100), (4.0, 0.2, 50), (2.0, 0.1, 30), (10.0, 1.0, 5), (8.0, 1.0, 2), (1.0, 0.1, 0)]
    assert 1 <= compute_composed_epsilon(trials, DELTA)[0] / compute_reference_epsilon(*trials[:-1]) < 1.02


def test_a_restored_ledger_refuses_to_exceed_its_allowed_steps():
    original = Ledger(4.1, 0.1, DELTA, allowed_steps=100)
    restored = Ledger(**json.loads(json.dumps(asdict(original.charge(60)))))
    assert (original.steps, restored.charge(40).steps) == (0, 100)
    assert restored.charge(40).compute_spent_epsilon() == compute_epsilon(4.1, 0.1, 100, DELTA)
    with pytest.raises(UserError, match="covers 100 steps"):
        restored.charge(41)


def test_a_negative_charge_is_refused():
    with pytest.raises(ValueError, match="step_count must be non-negative"):
        Ledger(4.1, 0.1, DELTA, allowed_steps=100, steps=60).charge(-1)


@pytest.mark.parametrize("arguments", [(0, DELTA, 0.1, 9), (1, 0, 0.1, 9), (1, DELTA, 1.5, 9), (1, DELTA, 0.1, 0)])
def test_invalid_calibration_arguments_are_refused(arguments):
    with pytest.raises(UserError):
        calibrate_noise_multiplier(*arguments)
