"""`doctor --submit` on nodes that are separate hosts, and its slower cases on one host."""

import re
import signal

import pytest

from tests.helpers import run_slurm_command
from tests.slurm.separate_hosts import cut_link, get_address
from tests.slurm.test_doctor import HELD_SITE, interrupt_sbatch, list_doctor_jobs, run_doctor

TWO_NODES = {"sbatch": {"exclude": "n2"}}  # n1's name resolves to 127.0.1.1, and n3's to an unreachable address


@pytest.mark.namespaces
@pytest.mark.parametrize(("site", "interface"), [({}, "eth0"), ({"interface": "eth0", "cpu_interface": "ib0"}, "ib0")])
def test_the_connection_uses_the_network_of_real_jobs(separate_hosts, tmp_path, site, interface):
    output = run_doctor(separate_hosts, tmp_path, TWO_NODES | site, "--no-gpu", status=0).text
    assert f"on n1: {get_address('n1', interface)} connects to and from n3 at {get_address('n3', interface)}" in output


@pytest.mark.namespaces
def test_a_cut_link_fails_the_connection(separate_hosts, tmp_path):
    with cut_link(separate_hosts, "n3", "ib0"):
        output = run_doctor(separate_hosts, tmp_path, TWO_NODES | {"interface": "ib0"}, "--no-gpu").text
    assert f"FAIL  two-node CPU job, connection on n1: cannot connect to n3 at {get_address('n3', 'ib0')}" in output


@pytest.mark.namespaces
def test_a_node_local_cache_fails(separate_hosts, tmp_path):
    output = run_doctor(separate_hosts, tmp_path, {"cache": "/dev/shm/features"}, "--no-gpu").text
    assert re.search(r"FAIL  CPU job, cache on n\d: /dev/shm/features is not shared", output)


@pytest.mark.namespaces
def test_a_node_local_workspace_fails(separate_hosts, tmp_path):
    output = run_doctor(separate_hosts, tmp_path, {}, "--no-gpu", "--out=/dev/shm/runs").text
    assert re.search(r"FAIL  CPU job: job \d+ ended without a log.*shared file system", output)
    assert run_slurm_command(separate_hosts, "squeue", "--noheader") == ""


def test_a_refused_job_is_reported_with_slurms_reason(cluster, tmp_path):
    output = run_doctor(cluster, tmp_path, {"sbatch": {"constraint": "absent"}}, "--no-gpu").text
    assert re.search(r"FAIL  CPU job: SLURM refused .*Invalid feature", output)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_a_termination_signal_leaves_no_job(cluster, tmp_path, signal_number):
    assert interrupt_sbatch(cluster, tmp_path, signal_number) == 130
    assert list_doctor_jobs(cluster) == []


def test_a_timeout_cancels_a_running_job(cluster, tmp_path):
    output = run_doctor(cluster, tmp_path, {"setup": "sleep 300"}, "--no-gpu", "--timeout=8").text
    assert "was cancelled. It was RUNNING" in output
    assert list_doctor_jobs(cluster) == []


def test_max_submit_jobs_delays_a_submission(cluster, tmp_path):
    site = HELD_SITE | {"max_submit_jobs": 3, "cpu_partition": "urgent"}
    output = run_doctor(cluster, tmp_path, site, "--timeout=3").text
    assert output.count("was cancelled") == 3
    assert "FAIL  two-node GPU job: it was not submitted" in output


def test_a_partition_with_one_node_skips_the_connection(cluster, tmp_path):
    run_slurm_command(cluster, "scontrol", "create", "PartitionName=single", "Nodes=n1")
    try:
        output = run_doctor(cluster, tmp_path, {"partition": "single"}, "--no-gpu", status=0).text
    finally:
        run_slurm_command(cluster, "scontrol", "delete", "PartitionName=single")
    assert "the two-node CPU job (its partition has one node)" in output
