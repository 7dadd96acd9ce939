import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import TINY_HDA, launch_spec, run_cli, run_slurm_command, wait_until

pytestmark = pytest.mark.xdist_group("slurm")


def get_status(cluster, directory):
    return json.loads(run_cli("status", directory, "--json", env=cluster).text)


def describe_job(cluster, job_id):
    return run_slurm_command(cluster, "scontrol", "show", "job", job_id)


def connect_with_wrong_token(address, home_directory):
    script = "import sys; from ray._raylet import GcsClient; GcsClient(sys.argv[1]).get_all_node_info(timeout=5)"
    environment = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64, "HOME": str(home_directory)}
    return subprocess.run([sys.executable, "-c", script, address], env=environment, capture_output=True)


@pytest.fixture(scope="module")
def sweep(cluster, tmp_path_factory):
    """A finished three-node sweep with special characters in its name and path, and its state while it ran."""
    directory = tmp_path_factory.mktemp("sweep")
    output_directory = directory / 'it\'s 100%j "odd" $(touch x):\\'
    sizes = "resources={extract.shard_mb: 1, train: {nodes: 3, runs_per_gpu: 1}}", "sweep.trials=3", "hda.steps=600"
    arguments = "sweeps/hda_lambdas.yaml", output_directory, *TINY_HDA, *sizes, "name=a %j $(b)"
    launch = launch_spec(*arguments, backend="auto", env=cluster)
    sweep = SimpleNamespace(launch=launch, had_results_at_submission=(launch.directory / "results.json").exists())
    sweep.job_ids = get_status(cluster, launch.directory)["jobs"]
    sweep.extract_job_description = describe_job(cluster, sweep.job_ids["extract"])
    sweep.relaunch = launch_spec(*arguments, backend="auto", env=cluster)
    [address_file] = wait_until(lambda: list(launch.directory.glob("launches/*/meetings/*/address")))
    sweep.unauthenticated_client = connect_with_wrong_token(address_file.read_text(), directory)
    wait_until((launch.directory / "report.html").exists)
    return sweep


def test_a_sweep_finishes_after_the_launcher_exits(sweep):
    assert not sweep.had_results_at_submission
    results = sweep.launch.results
    assert (results["name"], results["unfinished"], len(results["runs"])) == ("a %j $(b)", [], 3)


def test_extraction_runs_as_a_job_array(sweep):
    assert "ArrayTaskId" in sweep.extract_job_description
    log_files = sweep.launch.directory.glob(f"launches/*/logs/{sweep.job_ids['extract']}_*_log.out")
    assert sorted(file.name.split("_")[1] for file in log_files) == ["0", "1", "2", "3"]


def test_a_relaunch_reuses_the_queued_jobs(sweep):
    assert f"Already in the queue: extract {sweep.job_ids['extract']}" in sweep.relaunch.text


def test_the_ray_cluster_rejects_a_wrong_token(sweep):
    assert sweep.unauthenticated_client.returncode != 0
    assert b"AuthenticationError" in sweep.unauthenticated_client.stderr


def test_results_record_the_job_ids(sweep):
    results = sweep.launch.results
    assert results["provenance"]["jobs"] == [sweep.job_ids]
    assert {run["job"] for run in results["runs"] if run["status"] == "done"} == {sweep.job_ids["train"]}


def test_trials_run_on_every_node(cluster, sweep):
    logs = run_cli("logs", sweep.launch.directory, "--stage", "train", env=cluster).text
    assert all(f"runs on {node}" in logs for node in ("n1", "n2", "n3"))


@pytest.mark.slow
def test_a_preempted_run_finishes_unattended_with_the_same_predictions(cluster, tmp_path):
    settings = [*TINY_HDA, "hda.steps=1500", "hda.checks=15"]
    job_environment = {**cluster, "SLURM_JOB_ID": "999", "SLURM_MEM_PER_NODE": "10", "SLURM_CPU_BIND": "mask_cpu:0x100"}
    preempted = launch_spec("jobs/hda.yaml", tmp_path / "a", *settings, backend="slurm", env=job_environment)
    wait_until(lambda: list(preempted.directory.glob("*.partial/checkpoint.safetensors")))
    run_slurm_command(cluster, "srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
    reference = launch_spec("jobs/hda.yaml", tmp_path / "b", *settings)
    wait_until((preempted.directory / "results.json").exists)
    assert "DUE TO PREEMPTION" in run_cli("logs", preempted.directory, "-n", "999", env=cluster).text
    assert [row["p_anger"] for row in preempted.read_predictions()] == [
        row["p_anger"] for row in reference.read_predictions()
    ]


@pytest.fixture(scope="module")
def cancellation(cluster, tmp_path_factory):
    """The state before and after `cancel` of a pending experiment that was launched twice, with different resources."""
    directory = tmp_path_factory.mktemp("cancellation")
    (directory / "site.yaml").write_text("sbatch: {begin: now+1hour}")
    arguments = "jobs/hda.yaml", directory, *TINY_HDA, "--site", directory / "site.yaml"
    launch = launch_spec(*arguments, backend="slurm", env={**cluster, "SBATCH_TIMELIMIT": "3"})
    state = SimpleNamespace(launch=launch, first_job_id=get_status(cluster, launch.directory)["jobs"]["train"])
    state.first_job_description = describe_job(cluster, state.first_job_id)
    launch_spec(*arguments, "resources.train.memory_gb=3", backend="slurm", env=cluster)
    state.status_before = get_status(cluster, launch.directory)
    state.second_job_description = describe_job(cluster, state.status_before["jobs"]["train"])
    run_cli("cancel", "hda", "--out", directory, env=cluster)
    state.pending_jobs_after = run_slurm_command(cluster, "squeue", "--noheader", "--states=PENDING")
    state.status_after = get_status(cluster, launch.directory)
    return state


def test_an_sbatch_variable_does_not_override_the_time_limit(cancellation):
    assert "TimeLimit=01:00:00" in cancellation.first_job_description


def test_a_relaunch_with_other_resources_depends_on_the_earlier_job(cancellation):
    assert f"afterany:{cancellation.first_job_id}" in cancellation.second_job_description


def test_cancel_removes_the_jobs_and_records_the_cause(cancellation):
    assert cancellation.pending_jobs_after == ""
    assert (cancellation.status_before["state"], cancellation.status_after["state"]) == ("running", "failed")
    assert "cancelled" in cancellation.launch.results["runs"][0]["error"]


def test_a_rejected_submission_cancels_the_other_jobs(cluster, tmp_path):
    launch = launch_spec(
        "jobs/hda.yaml", tmp_path, *TINY_HDA, "resources.train.gpus=9", backend="slurm", env=cluster, status=1
    )
    assert "SLURM refused the train job" in launch.text
    assert not launch.directory.exists()
    assert run_slurm_command(cluster, "squeue", "--noheader", "--states=PENDING,RUNNING", "--name=sser-extract") == ""


@pytest.fixture
def closed_port():
    """A loopback port that refuses connections. It stays bound, so that no other process can listen on it."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


def test_an_unreachable_controller_is_an_error_and_starts_nothing(cluster, closed_port, tmp_path):
    configuration = Path(cluster["SLURM_CONF"]).read_text()
    (tmp_path / "slurm.conf").write_text(f"{configuration}SlurmctldPort={closed_port}\nMessageTimeout=1\n")
    environment = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    launch = launch_spec("jobs/hda.yaml", tmp_path / "runs", backend="auto", env=environment, status=1)
    assert "--backend local" in launch.text
    assert not (tmp_path / "runs").exists()
