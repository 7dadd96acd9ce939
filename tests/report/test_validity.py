"""What a report may claim, on experiments with simulated predictions in the format that release 0.2.0 stored."""

import copy
import html
import json
import re

import numpy as np
import pytest
from scipy import stats

from sser_hpc.execution.reporting import read_experiment
from sser_hpc.report.builder import write_report
from sser_hpc.spec.analysis import ReportConfig
from sser_hpc.workspace.records import parse_results
from tests.helpers import ROOT, read_csv, write_manifest

STORED_RESULTS = json.loads((ROOT / "tests/stored/1/hda/results.json").read_text())
STORED_SCORES = STORED_RESULTS["runs"][0]["scores"]["synthetic-phone"]
CLASSES = ["anger", "fear", "happiness", "sadness"]
SPEAKERS = tuple("abcdefgh")
RUN_PRIVACY = {"unit": "utterance", "epsilon": 0.99, "delta": 1e-5, "clients": [], "not_covered": []}
TEST_COLUMNS = {"95% low", "95% high", "Cohen's d", "p", "p, Holm"}


class ExperimentBuilder:
    def __init__(self, directory):
        self.directory = directory
        self.results = copy.deepcopy(STORED_RESULTS) | {"runs": [], "best": None}
        self.rng = np.random.default_rng(0)

    def add_run(self, variant, recall=0.6, *, speakers=SPEAKERS, train=("x", "y"), labels=CLASSES, **params):
        run_id = f"run-{len(self.results['runs'])}"
        rows = []
        for speaker in speakers:
            for label in labels:
                for clip_index in range(20):
                    predicted = label if self.rng.random() < recall else CLASSES[CLASSES.index(label) - 1]
                    rows.append((f"{clip_index}.wav", "target", speaker, label, predicted, "", "", *[0.25] * 4))
        header = "path", "corpus", "speaker", "label", "predicted", "start", "end", *(f"p_{name}" for name in CLASSES)
        (self.directory / run_id).mkdir(parents=True)
        write_manifest(self.directory / run_id / "predictions.csv", rows, header)
        run = copy.deepcopy(STORED_RESULTS["runs"][0])
        run |= {"id": run_id, "variant": variant, "params": params, "classes": CLASSES, "warnings": []}
        run |= {"predictions": f"{run_id}/predictions.csv", "scores": {"target": STORED_SCORES | {"uar": recall}}}
        run["privacy"] = RUN_PRIVACY if "privacy" in params else None
        run["protocol"]["speakers"]["train"] = {"source": list(train)}
        self.results["runs"].append(run)

    def write_report(self, *others):
        experiments = [
            read_experiment(builder.directory, parse_results(builder.results)) for builder in (self, *others)
        ]
        write_report(self.directory / "report.html", experiments, ReportConfig(figures=False))
        return html.unescape((self.directory / "report.html").read_text())

    def read_table(self, name, *others):
        self.write_report(*others)
        return read_csv(self.directory / "report" / f"{name}.csv")

    def read_total_epsilon(self):
        return re.findall(r'class="card">Total ε<b>(.*?)</b>', self.write_report())


@pytest.fixture
def experiment(tmp_path):
    return ExperimentBuilder(tmp_path / "experiment")


def assert_no_test(rows, explanation):
    assert rows
    for row in rows:
        assert not TEST_COLUMNS & row.keys()
        assert explanation in row["why no test"]


def test_six_seeds_entered_as_variants_get_no_test(experiment):
    for seed in range(6):
        experiment.add_run(f"seed {seed}", 0.4 + seed / 20, seed=seed)
    assert_no_test(experiment.read_table("paired-tests"), "add grid.seeds")
    assert not (experiment.directory / "report/anova.csv").exists()
    assert {row["interval covers"] for row in experiment.read_table("scores")} == {"speakers, not training variance"}


@pytest.mark.parametrize("method", ["probe", "coral", "tca", "self_training", "private_head"])
def test_deterministic_methods_get_the_paired_t_test_without_seeds(experiment, method):
    experiment.add_run("baseline", 0.6, method="probe")
    experiment.add_run("other", 0.65, method=method)
    uars = np.reshape([float(row["UAR"]) for row in experiment.read_table("scores-by-speaker")], (2, -1))
    [row] = experiment.read_table("paired-tests")
    assert float(row["p"]) == pytest.approx(stats.ttest_rel(*uars).pvalue)


def test_a_private_head_with_noise_needs_seeds(experiment):
    experiment.add_run("open", method="private_head")
    experiment.add_run("private", method="private_head", privacy={"epsilon": 1})
    assert_no_test(experiment.read_table("paired-tests"), "one seed")


@pytest.mark.parametrize(("recalls", "is_significant"), [((0.45, 0.7, 0.95), False), ((0.7, 0.7, 0.7), True)])
def test_a_gain_is_significant_only_if_the_seeds_agree(experiment, recalls, is_significant):
    experiment.add_run("baseline", 0.5, method="probe")
    for seed, recall in enumerate(recalls):
        experiment.add_run("network", recall, seed=seed)
    [row] = experiment.read_table("paired-tests")
    assert (float(row["p"]) < 0.05, float(row["95% low"]) > 0) == (is_significant, is_significant)
    assert (float(experiment.read_table("scores")[1]["95% low"]) > 55) == is_significant


@pytest.mark.parametrize("seed_and_fold_pairs", [[(0, 0), (0, 1)], [(0, 0), (0, 1), (1, 0)]])
def test_folds_and_incomplete_seeds_are_not_replicates(experiment, seed_and_fold_pairs):
    for variant in "baseline", "other":
        for seed, fold in seed_and_fold_pairs:
            experiment.add_run(variant, speakers=SPEAKERS[fold::2], seed=seed, **{"data.fold": fold})
    assert_no_test(experiment.read_table("paired-tests"), "one seed")


@pytest.mark.parametrize(
    ("selection", "method", "explanation"), [("label_free", "hda", "winner.yaml"), ("oracle", "coral", "test labels")]
)
def test_a_sweep_winner_gets_no_test_against_another_experiment(experiment, tmp_path, selection, method, explanation):
    experiment.add_run(None, method="probe")
    sweep = ExperimentBuilder(tmp_path / "sweep")
    sweep.add_run(None, 0.8, method=method)
    sweep.results |= {"selection": selection, "best": "run-0"}
    sweep.results["provenance"]["spec"]["sweep"] = {"space": {}}
    assert_no_test(experiment.read_table("paired-tests", sweep), explanation)


@pytest.mark.parametrize(
    ("changes", "explanation"),
    [
        ({"train": ["x"]}, "training speakers differ"),
        ({"train": ["z"], "data.train_fraction": 0.5}, "training speakers differ"),
        ({"speakers": SPEAKERS[1:]}, "test speakers, clips or classes differ"),
        ({"labels": CLASSES[1:]}, "test speakers, clips or classes differ"),
    ],
)
def test_variants_with_different_splits_get_no_test(experiment, changes, explanation):
    experiment.add_run("probe", method="probe")
    experiment.add_run("coral", method="coral", **changes)
    assert_no_test(experiment.read_table("paired-tests"), explanation)


def test_a_subsample_of_the_same_training_split_is_tested(experiment):
    experiment.add_run("full", 0.8, method="probe")
    experiment.add_run("reduced", 0.4, method="probe", train=["x"], **{"data.train_fraction": 0.1})
    assert float(experiment.read_table("paired-tests")[0]["p"]) < 0.001


def test_chance_equals_the_uar_of_a_constant_prediction_and_unscored_classes_are_named(experiment):
    experiment.add_run(None, 1, labels=["anger", "fear"])
    [row] = experiment.read_table("scores")
    assert (float(row["UAR"]), float(row["chance"]), row["classes without clips"]) == (100, 50, "happiness, sadness")
    assert "happiness or sadness: UAR, macro-F1 and chance are over 2 of the 4 classes" in experiment.write_report()


def test_a_speaker_score_names_the_classes_that_the_speaker_lacks(experiment):
    experiment.add_run(None, speakers="a", **{"data.fold": 0})
    experiment.add_run(None, speakers="b", labels=CLASSES[1:], **{"data.fold": 1})
    assert [row["classes without clips"] for row in experiment.read_table("scores-by-speaker")] == ["", "anger"]


@pytest.mark.parametrize(
    ("total", "expected"),
    [
        ({"epsilon": 1.83, "run_count": 3}, "1.83"),
        ({"epsilon": None, "run_count": 3, "unprotected_runs": ["a"], "private_training_epsilon": 1.83}, "unbounded"),
        (None, "unknown"),
    ],
)
def test_the_headline_of_a_grid_shows_its_total_epsilon(experiment, total, expected):
    for seed in range(3):
        experiment.add_run(None, seed=seed, privacy={"epsilon": 1})
    experiment.results["privacy"] = RUN_PRIVACY | total if total else None
    assert experiment.read_total_epsilon() == [expected]
    assert experiment.read_table("scores")[0]["ε of one run"] == "0.99"


def test_a_stored_single_run_has_its_own_epsilon_as_the_total(experiment):
    experiment.add_run(None, privacy={"epsilon": 1})
    assert experiment.read_total_epsilon() == ["0.99"]


def test_a_stored_sweep_total_that_charged_only_executed_steps_is_not_shown(experiment):
    experiment.add_run(None, privacy={"epsilon": 1})
    experiment.results |= {"selection": "validation", "best": "run-0", "privacy": RUN_PRIVACY | {"epsilon": 1.88}}
    experiment.results["provenance"]["spec"]["sweep"] = {"space": {}}
    assert experiment.read_total_epsilon() == ["unknown"]
    assert "1.88" not in experiment.write_report()
