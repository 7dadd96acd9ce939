"""Federated jobs and Ray sweeps between hosts that share only a workspace and a private network."""

import re
from types import SimpleNamespace

import pytest

from tests.endurance.checks import read_logs, wait_for_file, wait_for_launch
from tests.helpers import TINY_FEDERATION, TINY_HDA, launch_spec, run_cli, run_slurm_command, wait_until
from tests.slurm.separate_hosts import cut_link, get_address, run_on_host
from tests.slurm.test_federation import SPEC, load_weights, read_client_placements, run_sbatch_script

pytestmark = pytest.mark.namespaces


@pytest.fixture(autouse=True)
def cancel_remaining_jobs(separate_hosts):
    yield
    run_slurm_command(separate_hosts, "scancel", "--me")
    wait_until(lambda: not run_slurm_command(separate_hosts, "squeue", "--noheader"))


@pytest.fixture
def ib0_site(tmp_path):
    """The options for a site whose tasks communicate over ib0, so that cutting it leaves SLURM's network intact."""
    (tmp_path / "site.yaml").write_text("interface: ib0")
    return "--site", tmp_path / "site.yaml"


def launch_sweep(cluster, output_directory, *arguments):
    settings = *TINY_HDA, "resources.train={nodes: 2, runs_per_gpu: 1}", "sweep.prune=false", *arguments
    return launch_spec("sweeps/hda_lambdas.yaml", output_directory, *settings, backend="slurm", env=cluster)


def wait_for_requeue(cluster):
    """Wait until the training job is pending again."""
    wait_until(lambda: run_slurm_command(cluster, "squeue", "--noheader", "--name=sser-train", "--states=PENDING"))


def test_five_clients_on_three_hosts_match_the_local_weights_by_both_routes(separate_hosts, tmp_path):
    local_launch = launch_spec(SPEC, tmp_path / "local", *TINY_FEDERATION)
    slurm_launch = launch_spec(SPEC, tmp_path / "a", *TINY_FEDERATION, "--wait", backend="slurm", env=separate_hosts)
    for launch in slurm_launch, run_sbatch_script(separate_hosts, tmp_path / "b", "--cpus-per-task=1"):
        clients, nodes, _, _ = zip(*read_client_placements(separate_hosts, launch), strict=True)
        assert (sorted(clients), set(nodes)) == (list("01234"), {"n1", "n2", "n3"})
        assert load_weights(launch) == load_weights(local_launch)


def test_a_link_cut_in_mid_round_is_named_and_the_run_resumes_to_the_same_weights(separate_hosts, tmp_path, ib0_site):
    settings = *TINY_FEDERATION, "federated.rounds=12"
    arguments = *settings, "resources.stall_minutes=0.4", *ib0_site
    launch = launch_spec(SPEC, tmp_path / "a", *arguments, backend="slurm", env=separate_hosts)
    checkpoint_file = wait_for_file(launch, "*.partial/checkpoint-server.safetensors")
    with cut_link(separate_hosts, "n3", "ib0"):
        first_round = (checkpoint_file.parent / "metrics.jsonl").read_text().splitlines()[0]
        cut_clients = {client for client, node, _, _ in read_client_placements(separate_hosts, launch) if node == "n3"}

        def find_stalled_client():
            status = run_cli("status", launch.directory, env=separate_hosts).text
            return re.search(r"client (\d) has stalled", status)

        assert wait_until(find_stalled_client, 120)[1] in cut_clients
        wait_for_requeue(separate_hosts)
    wait_for_launch(launch, 240)
    rounds = (launch.directory / launch.results["best"] / "metrics.jsonl").read_text().splitlines()
    assert (rounds[0], len(rounds)) == (first_round, 12)
    assert load_weights(launch) == load_weights(launch_spec(SPEC, tmp_path / "local", *settings))


@pytest.fixture(scope="module")
def sweep(separate_hosts, tmp_path_factory):
    """A finished sweep on n1 and n3, with those hosts' listening sockets and Ray's logs while it ran."""
    directory = tmp_path_factory.mktemp("sweep")
    (directory / "site.yaml").write_text("sbatch: {exclude: n2}")
    arguments = "sweep.trials=2", "hda={steps: 400, checks: 20}", "--site", directory / "site.yaml"
    sweep = SimpleNamespace(launch=launch_sweep(separate_hosts, directory, *arguments), sockets="", ray_logs={})
    wait_for_file(sweep.launch, "trial-*/metrics.jsonl")
    for node in "n1", "n3":
        sweep.sockets += run_on_host(separate_hosts, node, "ss", "--listening", "--tcp", "--numeric")
        sweep.ray_logs[node] = run_on_host(separate_hosts, node, "sh", "-c", "cat /tmp/sser-*/session_latest/logs/*.*")
    wait_for_launch(sweep.launch, 240)
    return sweep


def test_a_sweep_runs_trials_on_two_hosts(separate_hosts, sweep):
    logs = read_logs(separate_hosts, sweep.launch)
    assert [run["status"] for run in sweep.launch.results["runs"]] == ["done"] * 2, logs
    assert set(re.findall(r"runs on (\w+)", logs)) == {"n1", "n3"}


def test_a_sweep_leaves_no_files_on_its_hosts(separate_hosts, sweep):
    for node in "n1", "n3":
        assert run_on_host(separate_hosts, node, "find", "/tmp", "-maxdepth", "1", "-name", "sser-*") == ""


def test_ray_listens_on_none_of_its_fixed_ports(sweep):
    [address_file] = sweep.launch.directory.glob("launches/*/meetings/*/address")
    head_address, head_port = address_file.read_text().strip().split(":")
    ports = set(re.findall(r":(\d+) ", sweep.sockets))
    assert head_address == get_address("n1")
    assert head_port in ports
    assert not ports & {"6379", "8265", "10001", "10002", "52365"}


def test_ray_looks_for_no_route_to_an_external_host(sweep):
    for node, logs in sweep.ray_logs.items():
        assert get_address(node) in logs
        assert "external connectivity" not in logs  # Ray's warning when it has no route to a public DNS server


def test_a_sweep_that_loses_the_link_to_a_host_is_requeued_and_finishes(separate_hosts, tmp_path, ib0_site):
    launch = launch_sweep(separate_hosts, tmp_path, "sweep.trials=2", "hda={steps: 900, checks: 30}", *ib0_site)
    for trial in "trial-000", "trial-001":
        wait_for_file(launch, f"{trial}.partial/checkpoint.safetensors")
    with cut_link(separate_hosts, "n2", "ib0"):
        wait_for_requeue(separate_hosts)
    wait_for_launch(launch, 240)
    assert [run["status"] for run in launch.results["runs"]] == ["done"] * 2
    assert "Ray lost the connection" in read_logs(separate_hosts, launch)
