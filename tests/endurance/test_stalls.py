"""Stopped processes in real launches."""

import json
import os
import re
import signal

import psutil
import pytest

from tests.endurance.checks import assert_matches_uninterrupted_run, list_job_processes, wait_for_launch
from tests.helpers import launch_spec, run_cli, start_launch, wait_until

SHORT_TIMEOUT = "resources.stall_minutes=0.4"


def read_logs(cluster, launch):
    return run_cli("logs", launch.directory, "-n", "9999", env=cluster).text


def read_status(directory, env=None):
    return run_cli("status", directory, "--json", env=env).text


def stop_claim_owner(directory, claim_number):
    pattern = f"*.partial/.claim-{claim_number:06}"
    claim = wait_until(lambda: "".join(file.read_text() for file in directory.glob(pattern)), 600)
    os.kill(json.loads(claim)["owner"]["pid"], signal.SIGSTOP)


@pytest.mark.parametrize("workload", ["private"], indirect=True)
def test_a_stopped_private_client_is_named_and_the_requeued_job_sends_each_round_once(cluster, tmp_path, workload):
    """The job has no scontrol, as in a container."""
    (tmp_path / "site.yaml").write_text("container: [env, PATH=/no/slurm/here]")
    arguments = *workload.overrides, SHORT_TIMEOUT, "--site", tmp_path / "site.yaml", "federated.rounds=15"
    launch = launch_spec(workload.spec, tmp_path / "runs", *arguments, backend="slurm", env=cluster)
    wait_until(lambda: list(tmp_path.glob(f"runs/{workload.progress_pattern}")), 600)
    os.kill(int(re.search(r"client 2 .* pid (\d+)", read_logs(cluster, launch))[1]), signal.SIGSTOP)
    wait_until(lambda: "client 2 and those packed with it has stalled" in read_status(launch.directory, cluster))
    wait_until(lambda: "requeued, because the task of client 2" in read_status(launch.directory, cluster))
    wait_for_launch(launch)
    assert_matches_uninterrupted_run(launch, workload, tmp_path / "reference")
    logs = read_logs(cluster, launch)
    assert logs.count("requeued, because") == 1
    round_numbers = [int(number) for number in re.findall(r"step (\d+),", logs)]
    assert set(round_numbers) == set(range(1, 16))
    assert len(round_numbers) <= 16  # the server may aggregate the last stored messages again


@pytest.mark.parametrize("workload", ["hda"], indirect=True)
def test_a_run_that_stalls_in_every_attempt_fails_after_max_requeues(cluster, tmp_path, workload):
    (tmp_path / "site.yaml").write_text("max_requeues: 1")
    arguments = (
        *workload.overrides,
        "hda.steps=1000000",
        "resources.stall_minutes=0.1",
        "--site",
        tmp_path / "site.yaml",
    )
    launch = launch_spec(workload.spec, tmp_path, *arguments, backend="slurm", env=cluster)
    for claim_number in range(2):
        stop_claim_owner(launch.directory, claim_number)
    wait_for_launch(launch)
    assert re.search("has stalled.*max_requeues=1", launch.results["runs"][0]["error"])


@pytest.mark.parametrize("workload", ["sweep"], indirect=True)
def test_a_stopped_trial_is_named_and_fails_its_local_sweep(tmp_path, workload):
    process = start_launch(
        workload.spec, tmp_path, *workload.overrides, "hda={steps: 1000000, checks: 10000}", SHORT_TIMEOUT
    )
    try:
        [metrics_file] = wait_until(lambda: list(tmp_path.glob("*/trial-000.partial/metrics.jsonl")), 600)
        [worker] = [
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if child.status() != psutil.STATUS_ZOMBIE and child.name().startswith("ray::ResourceTrainable")
        ]
        worker.suspend()
        wait_until(lambda: "trial-000 has stalled" in read_status(metrics_file.parents[1]))
        output = process.communicate(timeout=240)[0]
    finally:
        process.terminate()
    assert process.returncode == 1
    assert "trial-000 has stalled" in output
    wait_until(lambda: not list_job_processes(tmp_path))
