"""`doctor --submit` on the private cluster, whose GPUs compute nothing."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from tests.helpers import build_command, run_cli, run_slurm_command, wait_until

pytestmark = pytest.mark.xdist_group("doctor")
HELD_SITE = {"sbatch": {"hold": None}}


def build_arguments(directory, site, *options):
    (directory / "site.yaml").write_text(json.dumps(site))
    return ["doctor", "--submit", "--site", directory / "site.yaml", "--out", directory / "runs", *options]


def run_doctor(cluster, directory, site, *options, status=1, env=None):
    environment = {**cluster, "HF_HUB_CACHE": str(directory / "hub"), **(env or {})}
    return run_cli(*build_arguments(directory, site, *options), status=status, env=environment, cwd=directory)


def list_doctor_jobs(cluster):
    output = run_slurm_command(cluster, "squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%j")
    return [name for name in output.split() if name.startswith("sser-doctor-")]


def write_encoder_files(hub_directory, model):
    directory = hub_directory / f"models--{model.replace('/', '--')}" / "snapshots" / ("a" * 40)
    directory.mkdir(parents=True)
    for name in "config.json", "preprocessor_config.json", "model.safetensors":
        (directory / name).write_text('{"model_type": "whisper"}')


@pytest.fixture(scope="module")
def passing_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("passing")


@pytest.fixture(scope="module")
def passing_output(cluster, passing_directory):
    write_encoder_files(passing_directory / "hub", "lab/tiny")
    return run_doctor(cluster, passing_directory, {}, "--no-gpu", status=0).text


@pytest.fixture(scope="module")
def failing_output(cluster, tmp_path_factory):
    """The output for a site whose CPU jobs have no Python, and whose GPU jobs have a wrong interface and cache."""
    directory = tmp_path_factory.mktemp("failing")
    site = {
        "setup": f"export HF_HUB_CACHE={directory}/other",
        "interface": "absent0",
        "cpu_python": "/absent/python",
    }
    return run_doctor(cluster, directory, site).text


def test_a_working_site_passes_each_node_check(passing_output):
    names = re.findall(r"^ok    CPU job, (.+?) on n\d:", passing_output, re.MULTILINE)
    assert names == ["Python", "workspace", "cache", "encoder cache"]
    assert "hub has lab/tiny" in passing_output


def test_two_nodes_connect_in_both_directions(passing_output):
    pairs = re.findall(r"^ok +two-node CPU job, connection on (n\d): .* from (n\d) at", passing_output, re.MULTILINE)
    assert len(set(pairs)) == 2
    assert pairs[0] == pairs[1][::-1]


def test_a_passing_check_leaves_no_file(passing_output, passing_directory):
    assert [path.name for path in (passing_directory / "runs").rglob("*")] == ["cache"]


@pytest.mark.parametrize(
    "pattern",
    [
        r"FAIL  CPU job: job \d+ ended before its checks did.*/absent/python",
        r"ok    GPU job, Python on n\d",
        r"FAIL  GPU job, encoder cache on n\d: \S+/other is not the submitting host's \S+/hub",
        r"FAIL  GPU job, GPU on n\d: torch .* cannot use",
        r"FAIL  two-node GPU job, connection on n\d: .*`absent0` has no IPv4 address",
    ],
)
def test_a_failing_site_reports_each_cause(failing_output, pattern):
    assert re.search(pattern, failing_output), failing_output


def test_a_timeout_cancels_the_jobs(cluster, tmp_path):
    output = run_doctor(cluster, tmp_path, HELD_SITE, "--timeout=2").text
    assert len(re.findall(r"FAIL .* did not end within --timeout=2 s, and was cancelled", output)) == 3
    assert list_doctor_jobs(cluster) == []


def interrupt_sbatch(cluster, tmp_path, signal_number):
    """Send `signal_number` once sbatch has submitted a job, before it prints the id. Return doctor's exit status."""
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" >/dev/null\nexec sleep 200\n')
    (tmp_path / "sbatch").chmod(0o755)
    environment = {**os.environ, **cluster, "PATH": f"{tmp_path}:{os.environ['PATH']}", "HF_HUB_CACHE": str(tmp_path)}
    command = ["env", "--default-signal=INT", *build_command(*build_arguments(tmp_path, HELD_SITE))]
    with subprocess.Popen(command, env=environment, cwd=tmp_path, start_new_session=True) as process:
        try:
            wait_until(lambda: list_doctor_jobs(cluster))
        finally:
            os.killpg(process.pid, signal_number)
    return process.returncode


def test_ctrl_c_during_sbatch_leaves_no_job_or_file(cluster, tmp_path):
    assert interrupt_sbatch(cluster, tmp_path, signal.SIGINT) == 130
    assert list_doctor_jobs(cluster) == []
    assert list((tmp_path / "runs").rglob(".doctor-*")) == []
