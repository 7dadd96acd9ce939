import itertools
import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sser_hpc
from sser_hpc.errors import UserError
from tests.helpers import (
    ROOT,
    TINY_HDA,
    launch_spec,
    run_cli,
    run_slurm_command,
    start_launch,
    wait_until,
    write_manifest,
    write_tone_corpus,
    write_utterance,
)

HDA_SPEC = ROOT / "jobs/hda.yaml"
# The Python form of `TINY_HDA`.
OVERRIDES = {
    "data.synthetic": {"speakers": 4, "takes": 2},
    "resources.train.cpus": 1,
    "hda": {"steps": 20, "batch_size": 8, "window_segments": 4, "frame_width": 8, "segment_width": 16},
    "report.figures": False,
}
LONG_RUN = {**OVERRIDES, "hda.steps": 100_000, "hda.checks": 2000}


def list_paths_accessible_to_others(directory):
    return [path for path in (directory, *directory.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A workspace with one experiment, whose launching process exited without waiting."""
    directory = tmp_path_factory.mktemp("api") / "runs"
    script = (
        "import sser_hpc\n"
        f"experiment = sser_hpc.launch_experiment({str(HDA_SPEC)!r}, {OVERRIDES}, backend='local')\n"
        "print(experiment.get_status().state)"
    )
    caller = subprocess.run(
        [sys.executable, "-W", "error", "-c", script], cwd=directory.parent, capture_output=True, text=True, umask=0
    )
    assert (caller.stdout, caller.stderr) == ("running\n", "")
    wait_until(lambda: list(directory.glob("*/launches/report.json")))
    return directory


def test_a_local_launch_writes_its_results_and_report_after_the_caller_exits(workspace):
    [report] = workspace.glob("hda-*/report.html")
    assert json.loads(report.with_name("results.json").read_text())["runs"][0]["status"] == "done"


def test_a_workspace_is_accessible_only_to_its_owner(workspace):
    assert list_paths_accessible_to_others(workspace) == []


def test_python_overrides_name_the_same_experiment_as_the_command(workspace, call):
    overrides = {**OVERRIDES, "hda.steps": np.int64(20)}
    experiment = call(sser_hpc.launch_experiment, HDA_SPEC, overrides, backend="local", output_directory=workspace)
    assert call(experiment.get_status).state == "done"
    assert experiment.directory == launch_spec(HDA_SPEC, workspace, *TINY_HDA, "--dry-run").directory


def test_results_load_by_name_and_match_the_stored_file(workspace, call):
    experiment = call(sser_hpc.load_experiment, "hda", output_directory=workspace)
    [stored_run] = json.loads((experiment.directory / "results.json").read_text())["runs"]
    table = call(experiment.load_results).to_dataframe()
    expected = {corpus: scores["uar"] for corpus, scores in stored_run["scores"].items()}
    assert dict(zip(table["corpus"], table["uar"], strict=True)) == expected


def test_the_event_file_has_each_loss_of_the_metrics_log(workspace):
    [metrics_file] = workspace.glob("hda-*/*/metrics.jsonl")
    [event_directory] = workspace.glob("hda-*/tensorboard/*")
    records = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    events = EventAccumulator(str(event_directory)).Reload().Scalars("cross_entropy")
    assert {event.step: event.value for event in events} == pytest.approx(
        {record["step"]: record["cross_entropy"] for record in records}
    )


def test_a_local_launch_has_usage_and_no_request(workspace):
    experiment = sser_hpc.load_experiment("hda", output_directory=workspace)
    usage = experiment.get_status().usage
    assert [(stage.stage, stage.allocated_cpu_hours) for stage in usage.stages] == [("extract", None), ("train", None)]
    assert f"{usage.stages[1].peak_memory_gb:.2f} GB" in run_cli("status", experiment.directory).text
    assert "CPU-hours used" in (experiment.directory / "report.html").read_text()


def test_a_model_loads_by_its_experiments_name(workspace, monkeypatch):
    monkeypatch.chdir(workspace.parent)
    assert [sser_hpc.load("hda").directory] == list(workspace.glob("hda-*/*/model"))


def test_an_unknown_name_is_an_error_that_names_the_output_directory(workspace):
    with pytest.raises(UserError, match=f"`other`.*output_directory='{workspace}'"):
        sser_hpc.load_experiment("other", output_directory=workspace)


def test_override_values_reach_the_spec_unchanged(tmp_path):
    manifest = write_manifest(tmp_path / "a #1: é.csv", write_tone_corpus(tmp_path / "audio", "abc"))
    overrides = {"data.source": (manifest,), "data.target": None, "name": "null", "hda.learning_rate": 1e-5}
    options = {"backend": "local", "output_directory": tmp_path}
    experiment = sser_hpc.launch_experiment(HDA_SPEC, {**OVERRIDES, **overrides}, **options)
    experiment.cancel()
    spec = experiment.load_results().provenance.spec
    assert (spec["data"]["source"], spec["data"]["target"]) == ([str(manifest)], None)
    assert (spec["name"], spec["hda"]["learning_rate"]) == ("null", 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"hda.stepz": 1}}, "stepz"),
        ({"overrides": {"hda.steps": object()}}, r"overrides\['hda.steps'\]"),
        ({"overrides": ["hda.steps=1"]}, "not a mapping"),
        ({"backend": "cloud"}, "backend='cloud'"),
        ({"site": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(arguments, message, tmp_path, call_in_thread):
    with pytest.raises(UserError, match=message):
        call_in_thread(sser_hpc.launch_experiment, HDA_SPEC, output_directory=tmp_path / "runs", **arguments)
    assert not (tmp_path / "runs").exists()


def test_a_timeout_leaves_the_experiment_running_until_it_is_cancelled(workspace, call):
    overrides = {**LONG_RUN, "name": "long"}
    experiment = call(sser_hpc.launch_experiment, HDA_SPEC, overrides, backend="local", output_directory=workspace)
    try:
        with pytest.raises(TimeoutError):
            call(experiment.wait, timeout=0.1)
        with pytest.raises(UserError, match="still running"):  # the second case has the first one's stale results
            call(experiment.load_results)
    finally:
        assert call(experiment.cancel) is True
    assert call(experiment.wait).state == "failed"
    assert "cancelled" in call(experiment.load_results).runs[0].error
    assert call(experiment.cancel) is False


def test_wait_reports_progress_and_returns_after_the_report(workspace, call_in_thread, caplog):
    caplog.set_level(logging.INFO, "sser_hpc")
    overrides = {**OVERRIDES, "name": "second", "seed": 5}
    experiment = call_in_thread(
        sser_hpc.launch_experiment, HDA_SPEC, overrides, backend="local", output_directory=workspace
    )
    statuses = []
    final_status = call_in_thread(experiment.wait, on_progress=statuses.append)
    assert (experiment.directory / "report.html").exists()
    assert (statuses[0].state, statuses[-1], final_status.state) == ("running", final_status, "done")
    assert "train: 1 done" in caplog.messages[-1]


def test_status_watch_ends_with_a_local_launch(workspace):
    with start_launch(HDA_SPEC, workspace, *TINY_HDA, "name=watched", "seed=6") as launcher:
        wait_until(lambda: list(workspace.glob("watched-*/launches/*/plan.json")))
        assert ": done" in run_cli("status", "watched", "--out", workspace, "--watch").text
        launcher.communicate()


def test_a_second_launch_in_one_process_sees_an_edit_to_the_package(tmp_path):
    script = f"""
import pathlib, shutil, sys
shutil.copytree({str(ROOT / "sser_hpc")!r}, "copy/sser_hpc")
sys.path.insert(0, "copy")
import sser_hpc
for _ in range(2):
    experiment = sser_hpc.launch_experiment({str(HDA_SPEC)!r}, {OVERRIDES}, backend="local")
    experiment.cancel()
    print(experiment.directory)
    with open("copy/sser_hpc/models/hda.py", "a") as file:
        file.write("EDITED = True\\n")
"""
    caller = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert len(set(caller.stdout.splitlines())) == 2, caller.stderr


def test_launching_and_reading_results_load_neither_torch_nor_ray(workspace):
    script = (
        "import sys, sser_hpc\n"
        f"experiment = sser_hpc.launch_experiment({str(HDA_SPEC)!r}, {OVERRIDES}, backend='local')\n"
        "experiment.wait(), experiment.load_results(), experiment.cancel()\n"
        "print({'torch', 'ray'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=workspace.parent, text=True) == "set()\n"


def test_the_documented_example_runs(tmp_path, monkeypatch, capsys):
    takes = itertools.product("abcd", ["anger", "sadness"], range(3))
    rows = [
        (write_utterance(tmp_path / f"recordings/{seed}.wav", seed, label), speaker, label)
        for seed, (speaker, label, _) in enumerate(takes)
    ]
    write_manifest(tmp_path / "mine.csv", rows)
    write_utterance(tmp_path / "clip.wav", len(rows), "anger")
    (tmp_path / "jobs").mkdir()
    spec = {"extends": str(HDA_SPEC), **OVERRIDES, "data.target": None, "hda.steps": 40}
    (tmp_path / "jobs/own_recordings.yaml").write_text(json.dumps(spec))  # the shipped one downloads an encoder
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.+?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    namespace = {}
    exec(example, namespace)
    assert capsys.readouterr().out.endswith("anger\n")
    assert len(namespace["embeddings"]) == len(list(Path("recordings").iterdir()))


@pytest.fixture
def job_environment(cluster, monkeypatch):
    """The test cluster's environment, with variables that a submission must not inherit."""
    for name, value in {**cluster, "SLURM_MEM_PER_NODE": "10", "SBATCH_TIMELIMIT": "3"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.xdist_group("slurm")
@pytest.mark.usefixtures("job_environment")
@pytest.mark.slow
def test_an_experiment_runs_on_slurm_from_a_thread(tmp_path, call_in_thread):
    experiment = call_in_thread(sser_hpc.launch_experiment, HDA_SPEC, OVERRIDES, output_directory=tmp_path / "runs")
    status = call_in_thread(experiment.wait, timeout=300)
    assert status.state == "done"
    assert (experiment.directory / "report.html").exists()
    assert call_in_thread(experiment.load_results).best_run.job == status.job_ids["train"]
    training = status.usage.stages[-1]
    assert (training.attempt_count, training.requested_memory_gb, training.requested_minutes) == (1, 6, 60)
    assert training.gpu_hours == training.allocated_cpu_hours > 0  # one GPU and one CPU
    assert status.usage.unmeasured_attempt_count == 0


@pytest.mark.xdist_group("slurm")
@pytest.mark.usefixtures("job_environment")
def test_cancel_removes_the_jobs_from_the_queue(cluster, tmp_path, call_in_thread):
    (tmp_path / "site.yaml").write_text("sbatch: {begin: now+1hour}")
    options = {"backend": "slurm", "output_directory": tmp_path, "site": tmp_path / "site.yaml"}
    experiment = call_in_thread(sser_hpc.launch_experiment, HDA_SPEC, OVERRIDES, **options)
    squeue_command = "squeue", "--noheader", "--states=PENDING", "--format=%F"
    assert set(run_slurm_command(cluster, *squeue_command).split()) == set(experiment.get_status().job_ids.values())
    assert call_in_thread(experiment.cancel) is True
    assert run_slurm_command(cluster, *squeue_command) == ""
    assert call_in_thread(experiment.wait).state == "failed"
