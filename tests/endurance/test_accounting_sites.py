"""Whole launches on two real clusters, `home` and `far`, that share an accounting database."""

import json
import re
import sys
from types import SimpleNamespace

import pytest

from sser_hpc.files import read_json
from tests.helpers import (
    NO_FIGURES,
    ROOT,
    TINY_FEDERATION,
    TINY_HDA,
    launch_spec,
    run_cli,
    run_slurm_command,
    wait_until,
)
from tests.slurm.accounting_database import find_missing_programs, start_accounting_database
from tests.slurm.private_cluster import find_missing_requirement, start_private_cluster

BILLING_PROFILE = "{partition: gpu, account: gpu-project, qos: gpu, cpu_partition: cpu%s}"
HELD_PROFILE = "{sbatch: {hold: null%s}, cpu_sbatch: {hold: null}}"


@pytest.fixture(scope="module")
def clusters():
    """The environments of the clients of `home` and `far`."""
    if missing := find_missing_requirement() or find_missing_programs():
        pytest.skip(f"clusters with accounting need {missing}")
    with (
        start_accounting_database() as settings,
        start_private_cluster(4, CLUSTER_NAME="home", **settings) as home,
        start_private_cluster(4, CLUSTER_NAME="far", **settings) as far,
    ):
        yield SimpleNamespace(home=home, far=far)


@pytest.fixture(scope="module")
def billing_cluster(clusters):
    """`home`, with GPU and CPU partitions that each admit only their own account. The QOS `gpu` needs 1 or 2 GPUs."""
    commands = (
        "sacctmgr -i add qos gpu MinTRESPerJob=gres/gpu=1 MaxTRESPerJob=gres/gpu=2",
        "sacctmgr -i add account gpu-project,cpu-project cluster=home",
        "sacctmgr -i add user root account=gpu-project cluster=home qos=gpu",
        "sacctmgr -i add user root account=cpu-project cluster=home qos=normal",
        "scontrol create PartitionName=gpu Nodes=n[1-2] AllowAccounts=gpu-project",
        "scontrol create PartitionName=cpu Nodes=n3 AllowAccounts=cpu-project",
    )
    for command in commands:
        run_slurm_command(clusters.home, *command.split())
    wait_until(
        lambda: "Account=cpu-project UserName=root" in run_slurm_command(clusters.home, "scontrol", "show", "assoc")
    )
    return clusters.home


def launch_with_profile(environment, directory, profile, *arguments, **options):
    (directory / "site.yaml").write_text(profile)
    arguments = *TINY_HDA, "--site", directory / "site.yaml", *arguments
    return launch_spec("jobs/hda.yaml", directory, *arguments, backend="slurm", env=environment, **options)


def list_job_ids(environment):
    return set(
        run_slurm_command(environment, "squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%F").split()
    )


def get_status(environment, directory):
    return json.loads(run_cli("status", "--out", directory, "--json", env=environment).text)


def test_cpu_and_gpu_jobs_are_billed_to_their_own_accounts(billing_cluster, tmp_path):
    profile = BILLING_PROFILE % ", cpu_account: cpu-project, cpu_qos: ''"
    environment = {**billing_cluster, "SBATCH_QOS": "gpu", "SBATCH_EXPORT": "NONE"}
    launch = launch_with_profile(environment, tmp_path, profile, "--wait")
    [job_ids] = launch.results["provenance"]["jobs"]
    options = "--noheader", "--parsable2", "--allocations", "--format=JobName,Account,QOS"
    command = "sacct", f"--jobs={','.join(job_ids.values())}", *options
    wait_until(lambda: "sser-finish" in run_slurm_command(billing_cluster, *command))
    assert set(run_slurm_command(billing_cluster, *command).split()) == {
        "sser-extract|cpu-project|normal",
        "sser-train|gpu-project|gpu",
        "sser-finish|cpu-project|normal",
    }


def test_a_cpu_job_under_the_gpu_account_is_rejected_with_the_keys_to_set(billing_cluster, tmp_path):
    launch = launch_with_profile(billing_cluster, tmp_path, BILLING_PROFILE % "", status=1)
    assert "the extract job" in launch.text
    assert "cpu_account" in launch.text
    assert not list_job_ids(billing_cluster)


def test_waiting_ends_when_a_job_exceeds_its_qos_limit(billing_cluster, tmp_path):
    (tmp_path / "site.yaml").write_text(BILLING_PROFILE % ", cpu_account: cpu-project, cpu_qos: normal")
    arguments = *TINY_FEDERATION, "federated.clients=3", "--site", tmp_path / "site.yaml", "--wait"
    launch = launch_spec("jobs/federated.yaml", tmp_path, *arguments, backend="slurm", env=billing_cluster, status=1)
    run_cli("cancel", "--out", tmp_path, env=billing_cluster)
    assert re.search(r"can never start job \d+ \(QOSMaxGRESPerJob\)", launch.text)


@pytest.fixture(
    scope="module",
    params=[(", clusters: far", {}), ("", {"SLURM_CLUSTERS": "far"})],
    ids=["site profile", "SLURM_CLUSTERS"],
)
def remote_launch(request, clusters, tmp_path_factory):
    """The states of held jobs that `home` submitted to `far`. Later commands lack the launch's SLURM_CLUSTERS."""
    directory = tmp_path_factory.mktemp("remote")
    option, variables = request.param
    profile = HELD_PROFILE % option
    launch_with_profile({**clusters.home, **variables}, directory, profile)
    state = SimpleNamespace(status=get_status(clusters.home, directory))
    state.relaunch = launch_with_profile({**clusters.home, **variables}, directory, profile)
    state.home_launch = launch_with_profile(clusters.home, directory, "{}", status=1)
    state.job_ids = {name: list_job_ids(environment) for name, environment in vars(clusters).items()}
    run_cli("cancel", "--out", directory, env=clusters.home)
    state.job_ids_after_cancel = list_job_ids(clusters.far)
    return state


def test_every_job_is_submitted_once_to_the_requested_cluster(remote_launch):
    assert remote_launch.job_ids == {"home": set(), "far": set(remote_launch.status["jobs"].values())}
    assert "Already in the queue" in remote_launch.relaunch.text


def test_status_finds_the_jobs_of_another_cluster(remote_launch):
    assert remote_launch.status["state"] == "running"
    assert {step["detail"] for step in remote_launch.status["steps"]} == {"JobHeldUser"}


def test_a_launch_is_rejected_while_its_experiment_has_jobs_on_another_cluster(remote_launch):
    assert "on cluster `far`" in remote_launch.home_launch.text


def test_cancel_ends_the_jobs_of_another_cluster(remote_launch):
    assert remote_launch.job_ids_after_cancel == set()


def test_local_jobs_are_found_from_another_cluster_despite_slurm_clusters(clusters, tmp_path):
    launch_with_profile(clusters.home, tmp_path, HELD_PROFILE % "")
    environment = {**clusters.far, "SLURM_CLUSTERS": "far"}
    assert get_status(environment, tmp_path)["state"] == "running"
    run_cli("cancel", "--out", tmp_path, env=environment)
    assert not list_job_ids(clusters.home)


def test_an_experiment_finishes_on_another_cluster(clusters, tmp_path):
    launch = launch_with_profile({**clusters.home, "SLURM_CLUSTERS": "far"}, tmp_path, "{}", "--wait")
    [run] = launch.results["runs"]
    command = "sacct", f"--jobs={run['job']}", "--noheader", "--allocations", "--format=JobName"
    assert run["status"] == "done"
    assert run_slurm_command(clusters.far, *command).strip() == "sser-train"


def test_the_federated_script_runs_on_another_cluster_under_export_none(clusters, tmp_path):
    environment = {**clusters.home, "SLURM_CLUSTERS": "far", "SBATCH_EXPORT": "NONE"}
    (tmp_path / ".venv").symlink_to(sys.prefix)
    options = "--parsable", f"--chdir={tmp_path}", "--ntasks=3", "--cpus-per-task=1"
    script = ROOT / "slurm/federated.sh", ROOT / "jobs/federated.yaml", NO_FIGURES, *TINY_FEDERATION
    run_slurm_command(environment, "sbatch", *options, *script, "federated.clients=3")
    wait_until(lambda: list(tmp_path.glob("runs/*/launches/*/jobs.json")) or not list_job_ids(clusters.far))
    assert get_status(clusters.home, tmp_path / "runs")["state"] == "running"
    wait_until(lambda: not list_job_ids(clusters.far))
    [results_file] = tmp_path.glob("runs/*/results.json")
    assert [run["status"] for run in read_json(results_file)["runs"]] == ["done"]
