import json

import dp_accounting
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sser_hpc.cluster.claims import get_partial_directory
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from tests.browser import read_page
from tests.helpers import ROOT, TINY_FEDERATION, launch_spec, read_csv, run_cli

pytestmark = pytest.mark.xdist_group("private_sweep")

PRIVATE_SPEC = "jobs/federated_private.yaml"


def launch_sweep(output_directory):
    learning_rates = "sweep.space.federated.learning_rate=[0.005, 1e38]"  # the second diverges
    overrides = *TINY_FEDERATION, "federated.nominal_client_size=8", learning_rates, "sweep.trials=5"
    return launch_spec("sweeps/dp_noise.yaml", output_directory, *overrides)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return launch_sweep(tmp_path_factory.mktemp("private_sweep"))


def select_trials(sweep, status):
    trials = [run for run in sweep.results["runs"] if run["status"] == status]
    assert trials
    return trials


def test_the_provenance_of_a_private_sweep_has_no_data_hash(sweep):
    assert sweep.results["provenance"]["data"] is None


def test_the_event_files_of_trials_have_only_held_out_scores_and_no_times(sweep):
    for trial in select_trials(sweep, "done"):
        events = EventAccumulator(str(sweep.directory / "tensorboard" / trial["id"])).Reload()
        assert set(events.Tags()["scalars"]) == {"validation_uar", "validation_war", "objective"}
        last_event = events.Scalars("objective")[-1]
        assert (last_event.wall_time, last_event.value) == (0, pytest.approx(trial["objective"]))


def test_a_failed_trial_has_a_privacy_cost(sweep):
    assert all(trial["privacy"]["epsilon"] > 0 for trial in select_trials(sweep, "failed"))


def test_the_pareto_front_holds_the_trials_that_no_other_dominates(sweep):
    finished_trials = select_trials(sweep, "done")

    def is_dominated(trial):
        return any(
            other["privacy"]["epsilon"] < trial["privacy"]["epsilon"] and other["objective"] >= trial["objective"]
            for other in finished_trials
        )

    assert set(sweep.results["front"]) == {trial["id"] for trial in finished_trials if not is_dominated(trial)}


def test_the_total_composes_the_allowed_steps_of_every_trial(sweep):
    total = sweep.results["privacy"]
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for ledger in (run["privacy"]["clients"][0] for run in sweep.results["runs"]):
        noise = dp_accounting.GaussianDpEvent(ledger["noise_multiplier"])
        accountant.compose(dp_accounting.PoissonSampledDpEvent(ledger["sample_rate"], noise), ledger["allowed_steps"])
    assert total["clients"][0]["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.02)
    assert f"The whole sweep spent ε = {total['epsilon']:.3g}" in sweep.text


def test_a_trials_model_states_the_sweeps_total(sweep):
    trial = select_trials(sweep, "done")[0]
    model = json.loads((sweep.directory / trial["model"] / "model.json").read_text())
    assert model["privacy"] == {**sweep.results["privacy"], "this_trial_alone": trial["privacy"]["epsilon"]}


def test_the_report_shows_the_front_and_the_total_but_no_private_statistic(sweep):
    run_cli("report", sweep.directory)
    text, figures = read_page(sweep.directory / "report.html")
    assert "The front of ε against UAR" in figures
    assert f"ε = {sweep.results['privacy']['epsilon']:.3g}, with pruned and failed trials" in text
    assert not [heading for heading in ("Cross-entropy", "Clips of each emotion", "Left out") if heading in text]
    assert {row["training"] for row in read_csv(sweep.directory / "report/source-speakers.csv")} == {"all others"}


def test_missing_and_damaged_ledgers_do_not_change_the_total(sweep):
    expected_total = sweep.results["privacy"]
    for trial in select_trials(sweep, "done"):
        for ledger_file in (sweep.directory / trial["id"]).glob("ledger-*"):
            ledger_file.unlink()
    (sweep.directory / select_trials(sweep, "failed")[0]["id"] / "ledger-1.json").write_text("")
    assert launch_sweep(sweep.directory.parent).results["privacy"] == expected_total


def plan_private_step(output_directory):
    spec = load_spec(ROOT / PRIVATE_SPEC, TINY_FEDERATION)
    [step] = plan_experiment(spec, SiteConfig(), output_directory, save=True).steps
    return step


def test_noise_too_small_for_the_budget_is_refused_at_launch(tmp_path):
    outcome = launch_spec(
        PRIVATE_SPEC, tmp_path, *TINY_FEDERATION, "privacy.noise_multiplier=0.3", "--dry-run", status=1
    )
    assert "would spend ε" in outcome.text


def test_a_private_runs_id_is_salted_per_workspace(tmp_path):
    first_id, repeated_id, other_workspace_id = (plan_private_step(tmp_path / name).output.name for name in "aab")
    assert first_id == repeated_id != other_workspace_id


def test_an_unfinished_private_run_is_not_started_again_under_another_name(tmp_path):
    step = plan_private_step(tmp_path)
    get_partial_directory(step.output).mkdir(parents=True)
    for file in step.output.parent / "spec.yaml", get_partial_directory(step.output) / "ledger-0.json":
        file.touch()
    outcome = launch_spec(PRIVATE_SPEC, tmp_path, *TINY_FEDERATION, "name=renamed", status=1)
    assert "would spend its budget twice" in outcome.text
