import csv
import html
import json
import re
import shutil
from collections import defaultdict

import numpy as np
import pytest
import yaml
from sklearn.metrics import recall_score
from typer.testing import CliRunner

from sser_hpc.cli.main import app
from sser_hpc.errors import UserError
from sser_hpc.execution import reporting
from sser_hpc.label_types import get_label_type
from sser_hpc.planning.plan import load_plan
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.report import builder
from sser_hpc.report.outcome_files import read_outcomes
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.workspace.records import parse_results
from sser_hpc.workspace.scores import METRICS
from tests.browser import read_page
from tests.helpers import ROOT, TINY_FEDERATION, TINY_HDA, launch_spec, read_csv, write_manifest, write_tone_corpus

pytestmark = pytest.mark.xdist_group("report")
SPECIAL_NAMES = ["<script>", "=1+1", "a_b%", "$x^$ [é]"]


def run_report(*arguments, status=0):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_table(directory, name):
    return read_csv(directory / "report" / f"{name}.csv")


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    """Every user-defined name needs escaping. Some target labels are wrong, so that speakers differ."""
    directory = tmp_path_factory.mktemp("ablation")
    rng = np.random.default_rng(0)
    source = write_manifest(directory / "a_b%.csv", write_tone_corpus(directory / "source", ["p", "q", "r"]))
    rows = write_tone_corpus(directory / "target", [*SPECIAL_NAMES, "s", "t"], base_frequency=400)
    rows = [
        (*row[:2], rng.choice([row[2], row[2], "anger", "sadness"]), SPECIAL_NAMES[index % 3])
        for index, row in enumerate(rows)
    ]
    target = write_manifest(directory / "=1+1.csv", rows, ("path", "speaker", "label", "<b>"))
    variants = {
        name: {"hda.steps": 2 + 9 * index, "data.train_fraction": 1 - index / 3}
        for index, name in enumerate(SPECIAL_NAMES[:3])
    }
    spec = {"name": "<script>", "method": "hda", "data": {"source": str(source), "target": str(target)}}
    spec |= {"grid": {"variants": variants, "seeds": [0, 1]}}
    (directory / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    arguments = directory / "spec.yaml", directory / "out", *TINY_HDA, "report.figures=true"
    return launch_spec(*arguments), arguments


@pytest.fixture
def experiment_copy(ablation, tmp_path):
    return shutil.copytree(ablation[0].directory, tmp_path / "experiment")


def test_an_ablation_renders_in_a_browser_with_names_escaped(ablation):
    text, figures = read_page(ablation[0].directory / "report.html")
    assert all(
        name in text for name in [*SPECIAL_NAMES, "a_b% → =1+1", "Scores by <b>", "Adaptation:", "real recordings"]
    )
    expected = {"UAR with intervals", "Reduced data", "Confusion matrices", "t-SNE by corpus", "t-SNE of each emotion"}
    assert expected | {"Learning curves"} <= set(figures)
    pdfs = [file.read_bytes() for file in (ablation[0].directory / "report").glob("*.pdf")]
    assert len(pdfs) == len(figures)
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in pdfs)


def test_names_are_escaped_in_csv_and_latex(ablation):
    directory = ablation[0].directory
    assert [row["variant"] for row in read_table(directory, "scores")] == ["<script>", "'=1+1", "a_b%"]
    for file in (directory / "report").glob("*.csv"):
        assert not [cell for row in csv.reader(file.read_text().splitlines()) for cell in row if cell.startswith("=")]
    latex = (directory / "report/scores-by-speaker.tex").read_text()
    for name in r"\textless{}script\textgreater{}", "=1+1", r"a\_b\%", r"\$x\textasciicircum{}\$ {[}é{]}":
        assert f" & {name} & " in latex


def test_scores_and_tests_average_seeds_first_and_pair_by_speaker(ablation):
    launch = ablation[0]
    uars_by_variant = defaultdict(list)
    hits_by_key = defaultdict(list)
    for run in launch.results["runs"]:
        rows = launch.read_predictions(run["id"])
        uars_by_variant[run["variant"]].append(
            recall_score([row["label"] for row in rows], [row["predicted"] for row in rows], average="macro")
        )
        for row in rows:
            hits_by_key[run["variant"], row["speaker"], row["label"]].append(row["label"] == row["predicted"])
    scores = read_table(launch.directory, "scores")
    assert [float(row["UAR"]) for row in scores] == pytest.approx(
        [100 * np.mean(uars) for uars in uars_by_variant.values()], abs=1e-3
    )
    assert {(row["speakers"], row["clips"], row["runs"]) for row in scores} == {("6", "36", "2")}
    gains = [float(row["Δ UAR"]) for row in read_table(launch.directory, "paired-tests")]
    assert gains == pytest.approx([float(row["UAR"]) - float(scores[0]["UAR"]) for row in scores[1:]], abs=1e-3)
    recalls = {row["variant"]: float(row["anger"]) for row in read_table(launch.directory, "recall-by-emotion")}
    anger = [
        hit
        for (variant, _, label), hits in hits_by_key.items()
        if (variant, label) == ("a_b%", "anger")
        for hit in hits
    ]
    assert recalls["a_b%"] == pytest.approx(100 * np.mean(anger), abs=1e-3)


def test_a_cached_launch_keeps_its_report_and_imports_no_heavy_library(ablation):
    launch, arguments = ablation
    modification_time = (launch.directory / "report.html").stat().st_mtime_ns
    relaunch = launch_spec(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (launch.directory / "report.html").stat().st_mtime_ns == modification_time
    assert not re.findall(r"\| +(numpy|matplotlib|jinja2|torch)$", relaunch.text, re.MULTILINE)


def test_a_failed_report_leaves_the_results_intact(ablation, monkeypatch):
    launch = ablation[0]
    monkeypatch.setattr(builder, "write_report", lambda *_: 1 / 0)
    plan = load_plan(next(launch.directory.glob("launches/*/plan.json")).parent)
    assert "their report failed: ZeroDivisionError" in reporting.write_report_if_stale(
        plan, parse_results(launch.results | {"name": "changed"})
    )
    assert launch.results["name"] == "<script>"


def test_an_unfinished_experiment_is_reported_from_where_it_was_copied(experiment_copy):
    runs = json.loads((experiment_copy / "results.json").read_text())["runs"]
    (experiment_copy / "results.json").unlink()
    for run in runs[1:4]:
        (experiment_copy / run["id"] / "run.json").unlink()
        (experiment_copy / run["id"]).rename(experiment_copy / f"{run['id']}.partial")
    user_file = experiment_copy / "report/notes.csv"
    user_file.write_text("notes")
    run_report(experiment_copy, "--no-figures")
    assert "unfinished, with 3 steps to go" in (experiment_copy / "report.html").read_text()
    assert [(row["variant"], row["runs"]) for row in read_table(experiment_copy, "scores")] == [
        ("<script>", "1"),
        ("a_b%", "2"),
    ]
    assert user_file.exists()
    assert not list((experiment_copy / "report").glob("*.pdf"))


def test_clips_with_the_same_path_suffix_are_distinct(tmp_path):
    header = "path", "corpus", "speaker", "label", "predicted", "start", "end", "p_anger", "p_fear", "session"
    predictions_by_day = {"1": "anger", "2": "fear"}
    rows = [
        (f"/{day}/ann/anger/1.wav", "c", "ann", "anger", predicted, "", "", 0.5, 0.5, day)
        for day, predicted in predictions_by_day.items()
    ]
    files = [write_manifest(tmp_path / "p.csv", rows, header)] * 2
    [outcomes] = read_outcomes(files, get_label_type("classification"), METRICS["uar"], ["anger", "fear"]).values()
    assert outcomes.confusion.tolist() == [[1, 1], [0, 0]]
    assert outcomes.columns["session"].tolist() == ["1", "2"]


@pytest.fixture(scope="module")
def edited_page(ablation, tmp_path_factory):
    """The report of three variants: one failed, one with two folds, and one with two seeds and a warning."""
    directory = shutil.copytree(ablation[0].directory, tmp_path_factory.mktemp("edited") / "experiment")
    results = json.loads((directory / "results.json").read_text())
    failed, folded, seeded = (results["runs"][index : index + 2] for index in (0, 2, 4))
    for run in failed:
        run |= {"status": "failed", "error": "out of memory", "scores": {}}
    for fold, (run, uar) in enumerate(zip(folded, (0.2, 0.8), strict=True)):
        run["params"] |= {"seed": 0, "data.fold": fold}
        run["scores"]["=1+1"]["uar"] = uar
        run["protocol"]["target"] = "zero-shot"
    for run, uar in zip(seeded, (0.4, 0.6), strict=True):
        run["scores"]["=1+1"]["uar"] = uar
        run["warnings"] = ["both have speaker numbers 1, 2"]
    (directory / "results.json").write_text(json.dumps(results))
    run_report(directory, "--no-figures", "--to", directory / "a #1.html")
    return directory / "a #1.html"


def test_failures_and_warnings_are_stated(edited_page):
    page = html.unescape(edited_page.read_text())
    for expected_text in (
        "<script>: failed: out of memory (2 runs)",
        "speaker numbers 1, 2",
        "since <script> has no score",
    ):
        assert expected_text in page


def test_links_to_exports_are_url_encoded(edited_page):
    assert 'href="a%20%231/scores.csv"' in edited_page.read_text()


def test_the_seed_deviation_excludes_variation_between_folds(edited_page):
    rows = [(row["target use"], row["SD of seeds"]) for row in read_csv(edited_page.with_suffix("") / "scores.csv")]
    assert rows == [("zero-shot", ""), ("adaptation", "14.1421")]


def test_several_experiments_are_compared_against_a_named_baseline(ablation, experiment_copy, tmp_path):
    arguments = ablation[0].directory, experiment_copy, "--no-figures", "--to", tmp_path / "report.html"
    run_report(*arguments, "--baseline", "<script> (2), a_b%")
    gains = {row["variant"]: float(row["Δ UAR"]) for row in read_table(tmp_path, "paired-tests")}
    assert (len(gains), gains["<script> (1), a_b%"]) == (5, 0)
    assert "The choices are: <script> (1), <script>;" in run_report(*arguments, "--baseline", "none", status=1)


def test_a_breakdown_by_a_missing_column_is_reported(experiment_copy):
    run_report(experiment_copy, "--no-figures", "--by", "room")
    assert "No scored clip has a column `room`" in html.unescape((experiment_copy / "report.html").read_text())


def test_the_arousal_table_is_omitted_if_all_classes_are_in_one_group(experiment_copy):
    run_report(experiment_copy, "--no-figures", "--arousal", "paper")  # in which anger and sadness are both high
    assert "Arousal" not in (experiment_copy / "report.html").read_text()


def test_an_output_path_that_is_not_html_is_refused(experiment_copy, tmp_path):
    assert "ends in .html" in run_report(experiment_copy, "--to", tmp_path / "results.json", status=1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=probe", "features.set=logmel", "explain={}"], "`explain` needs `hda`"),
        (["grid.seeds=[0]", "report.baseline=other"], "not one of grid.variants"),
        (["explain.variant=other"], "not one of grid.variants"),
        (["explain={}", "data={target: null, test: 0, validation: 0}"], "needs held-out clips"),
        (["audit.withheld=0.0001"], "too few to withhold"),
    ],
)
def test_a_step_that_cannot_work_is_refused_before_training(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_experiment(load_spec(ROOT / "jobs/hda.yaml", overrides), SiteConfig(), tmp_path, save=False)


@pytest.mark.slow
def test_a_federation_shows_its_clients_and_marks_its_audit(tmp_path):
    grid = "grid.variants={open: {}, private: {privacy.noise_multiplier: 9}, looser: {privacy.noise_multiplier: 4}}"
    steps = "audit.canaries=0.2", "explain={clips: 1, samples: 400}", "data.labels=[anger, sadness]"
    launch = launch_spec(
        "jobs/federated.yaml", tmp_path, *TINY_FEDERATION, "federated.clients=3", grid, *steps, "report.figures=1"
    )
    text, figures = read_page(launch.directory / "report.html")
    assert {"Clips of each emotion by client", "Clients' models by round", "PSO convergence"} <= set(figures)
    assert {"UAR against ε", "Membership ROC, outside the guarantee", "Features of single clips"} <= set(figures)
    for expected_text in (
        "These data are synthetic",
        "too few for an interval",
        "δ = 1e-05 for each utterance",
        "Zero-shot",
    ):
        assert expected_text in text
    assert len(read_table(launch.directory, "membership-inference-outside-the-guarantee")) == 3
    assert len(read_table(launch.directory, "consistency-across-corpora")) == 3
    # Run ids and the directory's name are hashes of the private clips.
    report_text = "".join(file.read_text(errors="ignore") for file in launch.directory.glob("report*/*")) + text
    assert not [
        key
        for key in (launch.directory.name[-8:], *(run["id"] for run in launch.results["runs"]))
        if key in report_text
    ]
