"""The directory 0.3 contains what `generate` wrote for that release. Never regenerate it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sser_hpc
from sser_hpc.errors import UserError
from sser_hpc.execution.averaging import write_average
from sser_hpc.execution.reporting import read_experiment
from sser_hpc.features.cache import FeatureCache
from sser_hpc.features.items import ExtractionItem
from sser_hpc.methods.private_head.releases import Sender
from sser_hpc.planning.plan import load_inputs, load_plan
from sser_hpc.privacy.accounting import Ledger
from sser_hpc.privacy.guarantee import build_privacy_statement, read_ledgers
from sser_hpc.privacy.randomness import Randomness
from sser_hpc.reasons import ExclusionCode
from sser_hpc.report.builder import write_report
from sser_hpc.spec.analysis import ReportConfig
from sser_hpc.workspace.records import load_results, read_run_record
from sser_hpc.workspace.uncalibrated import read_uncalibrated_outputs
from sser_hpc.workspace.usage import read_task_usages
from tests.helpers import read_csv
from tests.stored.samples import predict_sample, relocate_encoder

SAMPLES_DIRECTORY = Path(__file__).with_name("0.3")
OUTPUTS = json.loads((SAMPLES_DIRECTORY / "outputs.json").read_text())
EXPERIMENT_NAMES = "calibrated", "regression", "private"


@pytest.fixture
def samples(tmp_path):
    return relocate_encoder(shutil.copytree(SAMPLES_DIRECTORY, tmp_path / "samples"))


def read_json_file(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_model_reproduces_its_recorded_outputs(samples, name):
    assert predict_sample(sser_hpc.load(samples / name)) == pytest.approx(OUTPUTS[name], rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_results_and_run_records_open_with_every_field(samples, name):
    results = load_results(samples / name)
    assert results.to_json() == read_json_file(samples / name / "results.json")
    assert results.format == (2 if name == "regression" else 1)
    for run in results.runs:
        assert read_run_record(samples / name / run.id).to_json() == read_json_file(
            samples / name / run.id / "run.json"
        )


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_a_report_recomputes_the_stored_scores(samples, name):
    directory = samples / name
    results = load_results(directory)
    write_report(directory / "report.html", [read_experiment(directory, results)], ReportConfig(figures=False))
    [row] = read_csv(directory / "report/scores.csv")
    metric = results.metric
    expected = np.mean([run.get_score(row["scored on"]) for run in results.runs])
    assert float(row[metric.label]) == pytest.approx(metric.scale * expected, abs=1e-3)


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_a_launch_has_its_steps_clips_and_usage(samples, name):
    [plan_file] = samples.glob(f"{name}/launches/*/plan.json")
    launch_directory = plan_file.parent
    run_directories = {samples / name / run.id for run in load_results(samples / name).runs}
    assert {step.output for step in load_plan(launch_directory).steps if step.kind == "run"} == run_directories
    assert 30 in [len(corpus.clips) for corpus in load_inputs(launch_directory).corpora.values()]
    expected = [read_json_file(file)["measurement"] for file in sorted(launch_directory.glob("usage/*"))]
    assert expected
    assert [vars(usage.measurement) for usage in read_task_usages(launch_directory)] == expected


def test_uncalibrated_outputs_rebuild_the_ensemble(samples):
    directory = samples / "calibrated"
    [ensemble] = load_results(directory).ensembles
    scores, temperature = write_average(samples / "rebuilt", [directory / member for member in ensemble.members])
    assert temperature == pytest.approx(ensemble.temperature, rel=1e-4)
    assert scores["mine"].ece == pytest.approx(ensemble.scores["mine"].ece, abs=1e-4)


def test_a_newer_format_of_uncalibrated_outputs_raises_an_error_that_names_the_file(tmp_path):
    np.savez(tmp_path / "uncalibrated.npz", format=99)
    with pytest.raises(UserError, match=r"uncalibrated\.npz has format 99"):
        read_uncalibrated_outputs(tmp_path)


def test_ledgers_give_the_stored_total_epsilon(samples):
    results = load_results(samples / "private")
    ledgers = [read_ledgers(samples / "private" / run.id) for run in results.runs]
    statement = build_privacy_statement(ledgers, "clip", results.privacy.delta)
    assert statement["epsilon"] == pytest.approx(results.privacy.epsilon, rel=1e-3)
    assert statement["colluding_clients"] == 1


def test_a_release_log_resends_its_committed_message(samples):
    directory = samples / "release_log"
    sender = Sender(0, Ledger(**read_ledgers(directory)[0]), directory, Randomness())
    assert sender.release_statistic("sums", np.zeros(4), 1.0).tolist() == read_json_file(directory / "sent.json")


def test_a_feature_cache_finds_its_features_and_rejected_clips(samples):
    cache = FeatureCache(samples / "features", verify_checksums=True)
    items = [ExtractionItem(entry_id, f"{entry_id}.wav", None, None, 0) for entry_id in "abc"]
    assert cache.find_missing(items) == items[2:]
    store = cache.open("ab")
    assert store.read("a", "frames").tolist() == [[0, 1], [2, 3], [4, 5]]
    assert store.extraction_index.rejected["b"].code == ExclusionCode.SILENT
