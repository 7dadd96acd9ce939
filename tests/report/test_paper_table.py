"""The table for a paper, on simulated predictions, and the test of a mean over tasks."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from sser_hpc.analysis import statistics
from sser_hpc.analysis.estimators import UarEstimator
from tests.helpers import read_csv
from tests.report.test_validity import ExperimentBuilder

HOSTILE_NAME = r"[a]_&%$#\input{x}~^ Żółć 方法 ħ"


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    builder = ExperimentBuilder(tmp_path_factory.mktemp("experiment"))
    for variant, recall in ("baseline", 0.5), ("better", 0.8), (HOSTILE_NAME, 0.5):
        for source in "first", "second":
            for seed in range(4):
                builder.add_run(variant, recall, seed=seed, **{"data.source": [source]})
    builder.write_report()
    return builder


def test_entries_are_the_mean_and_deviation_of_the_seeds(experiment):
    accuracies = [
        100 * np.mean([row["label"] == row["predicted"] for row in read_csv(experiment.directory / run["predictions"])])
        for run in experiment.results["runs"]
        if run["variant"] == "baseline"
    ]
    by_task = np.reshape(accuracies, (2, 4))
    expected = [f"{row.mean():.1f} ± {row.std(ddof=1):.1f}" for row in (*by_task, by_task.mean(axis=0))]

    rows = read_csv(experiment.directory / "report/paper-table.csv")
    assert [list(row.values()) for row in rows if row["variant"] == "baseline"] == [
        [metric, "baseline", *expected] for metric in ("UAR", "WAR")
    ]


def test_only_the_better_variant_is_bold_and_marked(experiment):
    lines = (experiment.directory / "report/paper-table.tex").read_text().splitlines()
    rows = [line for line in lines if r"\pm" in line and line.endswith(r"\\")]
    assert [row.count(r"\mathbf") for row in rows] == [0, 3, 0, 0, 3, 0]
    assert [len(re.findall(r"\^\{\*+\}", row)) for row in rows] == [0, 3, 0, 0, 0, 0]


def test_the_caption_and_the_header_describe_one_task_with_folds_and_one_seed(experiment, tmp_path):
    builder = ExperimentBuilder(tmp_path)
    task = {"data.source": ["first"], "data.target": "target"}
    for variant in "baseline", "other":
        for fold, speakers in enumerate(["abcd", "efgh"]):
            builder.add_run(variant, speakers=speakers, **task, **{"data.fold": fold})
    assert list(builder.read_table("paper-table")[0]) == ["metric", "variant", "first → target"]
    phrases = "deviation over seeds", "over the means", "folds are pooled"
    for directory, expected in (tmp_path, [False, False, True]), (experiment.directory, [True, True, False]):
        document = (directory / "report/paper-table.tex").read_text()
        assert [phrase in document for phrase in phrases] == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_document_compiles(experiment, tmp_path):
    command = [
        "pdflatex",
        "-interaction=nonstopmode",
        "-halt-on-error",
        experiment.directory / "report/paper-table.tex",
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Overfull" not in process.stdout


def create_pair(hits, baseline_hits, corpus):
    """Return a task with ten clips of one class for each speaker, from (seed_count, speaker_count) hit counts."""
    samples = (statistics.Sample(values.mean(axis=0)[:, None], values[..., None]) for values in (hits, baseline_hits))
    speaker_count = hits.shape[1]
    estimator = UarEstimator(np.full((speaker_count, 1), 10.0))
    return statistics.TaskPair(*samples, estimator, corpus, list(map(str, range(speaker_count))))


def test_tasks_on_the_same_speakers_give_the_paired_t_test_of_their_means():
    hits = np.random.default_rng(0).binomial(10, 0.6, size=(3, 2, 1, 8)).astype(float)
    difference = statistics.compute_mean_difference([create_pair(*task, "corpus") for task in hits])
    assert difference.p_value == pytest.approx(stats.ttest_rel(*hits.mean(axis=(0, 2))).pvalue)


def test_mean_test_holds_its_level_when_a_seed_affects_all_tasks():
    rng = np.random.default_rng(0)

    def simulate_p_value():
        seed_effects = rng.normal(0, 0.08, size=(2, 3, 1))
        speaker_effects = {corpus: rng.normal(0, 0.08, size=(2, 1, 8)) for corpus in "ab"}
        tasks = [
            create_pair(*rng.binomial(10, np.clip(0.5 + seed_effects + speaker_effects[corpus], 0, 1)) * 1.0, corpus)
            for corpus in "aabb"
        ]
        return statistics.compute_mean_difference(tasks).p_value

    assert np.mean([simulate_p_value() < 0.05 for _ in range(300)]) <= 0.05
