"""The records of a real launch. A private federation has the most fields."""

import json

import pytest

from sser_hpc.privacy.guarantee import build_privacy_statement, read_ledgers
from sser_hpc.workspace.records import load_results
from tests.helpers import TINY_FEDERATION, launch_spec

pytestmark = pytest.mark.xdist_group("fresh_results")


@pytest.fixture(scope="module")
def experiment_directory(tmp_path_factory):
    overrides = *TINY_FEDERATION, "federated.clients=3", "privacy={epsilon: null, noise_multiplier: 9}"
    return launch_spec("jobs/federated_private.yaml", tmp_path_factory.mktemp("out"), *overrides).directory


def test_fresh_results_round_trip_without_loss(experiment_directory):
    expected = json.loads((experiment_directory / "results.json").read_text())
    assert load_results(experiment_directory).to_json() == expected


def test_a_fresh_run_has_only_declared_fields(experiment_directory):
    results = load_results(experiment_directory)
    [run] = results.runs
    records = results, results.privacy, run, run.protocol, run.execution, run.privacy, *run.scores.values()
    assert [name for record in records for name in record.model_extra] == []


def test_the_stored_privacy_statement_is_that_of_the_ledgers(experiment_directory):
    [run] = load_results(experiment_directory).runs
    assert run.privacy.to_json() == build_privacy_statement(
        [read_ledgers(experiment_directory / run.id)], "utterance", 1e-5
    )
