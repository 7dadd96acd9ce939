"""Site policies that the shared test cluster can enforce without an accounting database."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest

from sser_hpc.cluster import slurm
from sser_hpc.cluster.sbatch import JobRequest, submit_job
from sser_hpc.errors import UserError
from sser_hpc.execution import monitoring
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, TINY_HDA, launch_spec, run_slurm_command, wait_until

pytestmark = pytest.mark.xdist_group("slurm")
SMALL_REQUEST = JobRequest(cpus=1, gpus=0, memory_gb=1, minutes=5)


@pytest.fixture
def scontrol(cluster, monkeypatch):
    """A function that runs scontrol. This process uses the cluster, whose queue is emptied after the test."""
    monkeypatch.setenv("SLURM_CONF", cluster["SLURM_CONF"])
    yield partial(run_slurm_command, cluster, "scontrol")
    if job_ids := [job.job_id for job in slurm.list_queued_jobs()]:
        slurm.cancel_jobs(job_ids)


@pytest.fixture
def create_partition(scontrol):
    """A function that creates a partition from a name and settings, until the test ends."""
    with ExitStack() as stack:

        def create(name, *settings):
            scontrol("create", f"PartitionName={name}", *settings)
            stack.callback(wait_until, lambda: is_deleted(name))
            stack.callback(subprocess.run, ["scancel", f"--partition={name}"], check=True)

        def is_deleted(name):
            return subprocess.run(["scontrol", "delete", f"PartitionName={name}"], capture_output=True).returncode == 0

        yield create


@pytest.fixture
def submit(scontrol, tmp_path):
    """A function that submits a job through a site profile, and returns its id."""

    def submit_request(request, site, task=print, dependencies=()):
        return submit_job("test", request, site, ROOT, tmp_path / "logs", dependencies, task)

    return submit_request


@pytest.fixture
def evaluate_in_job(submit, tmp_path):
    """A function that returns the JSON value of `function()` in a job."""

    def evaluate(request, site, function):
        result_file = tmp_path / "result.json"
        result_file.unlink(missing_ok=True)
        job_id = submit(request, site, lambda _: result_file.write_text(json.dumps(function())))
        wait_until(lambda: job_id not in list_job_ids())
        assert result_file.exists(), [file.read_text() for file in tmp_path.glob("logs/*.out")]
        return json.loads(result_file.read_text())

    return evaluate


def list_job_ids():
    return [job.job_id for job in slurm.list_queued_jobs() if job.state != "COMPLETING"]


@pytest.fixture
def environment_under_export_none(evaluate_in_job, monkeypatch):
    for name, value in {"SBATCH_EXPORT": "NONE", "LOGIN_VARIABLE": "set", "HF_HOME": "/models $HOME"}.items():
        monkeypatch.setenv(name, value)
    return evaluate_in_job(SMALL_REQUEST, SiteConfig(setup="export SETUP_VARIABLE=set"), lambda: dict(os.environ))


def test_under_export_none_a_task_gets_only_the_setup_and_the_encoder_cache(environment_under_export_none):
    names = "SETUP_VARIABLE", "HF_HOME", "LOGIN_VARIABLE"
    assert [environment_under_export_none.get(name) for name in names] == ["set", "/models $HOME", None]


def test_a_cpu_job_runs_on_nodes_that_lack_the_gpu_constraint(scontrol, create_partition, evaluate_in_job):
    scontrol("update", "NodeName=n1", "AvailableFeatures=a100", "ActiveFeatures=a100")
    create_partition("cpu", "Nodes=n2")
    site = SiteConfig(cpu_partition="cpu", sbatch={"constraint": "a100"})

    def get_node_name():
        return os.environ["SLURMD_NODENAME"]

    with pytest.raises(UserError, match="cpu_sbatch"):
        evaluate_in_job(SMALL_REQUEST, site, get_node_name)
    site = site.model_copy(update={"cpu_sbatch": {}})
    assert evaluate_in_job(SMALL_REQUEST, site, get_node_name) == "n2"
    assert evaluate_in_job(JobRequest(1, 1, 1, 5), site, get_node_name) == "n1"


@pytest.mark.parametrize("memory_style", ["mem_per_cpu", "mem"])
def test_under_max_mem_per_cpu_a_task_gets_the_requested_memory(create_partition, evaluate_in_job, memory_style):
    create_partition("capped", "Nodes=n1", "MaxMemPerCPU=4000")

    def describe_step():
        command = ["scontrol", "show", "step", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"]
        return subprocess.check_output(command, text=True), os.environ["SLURM_CPUS_PER_TASK"]

    site = SiteConfig(partition="capped", memory_style=memory_style)
    description, cpus_per_task = evaluate_in_job(JobRequest(2, 0, 12, 5), site, describe_step)
    assert (re.search(r"mem=(\w+)", description)[1], cpus_per_task) == ("12G", "2")


@pytest.mark.parametrize(
    ("job_request", "message"),
    [
        (JobRequest(2, 0, 1, 5, ranks=7), "needs 14 CPUs .* `main` has 12 CPUs"),
        (JobRequest(1, 0, 1, 5, ranks=4, spread=True), "4 nodes.* on 3 nodes"),
        (JobRequest(1, 1, 1, 5, ranks=7), "SLURM refused"),
    ],
)
def test_a_dependent_job_that_exceeds_its_partition_is_rejected(submit, job_request, message):
    first_job_id = submit(SMALL_REQUEST, SiteConfig(sbatch={"hold": None}))
    with pytest.raises(UserError, match=message):
        submit(job_request, SiteConfig(), dependencies=[first_job_id])
    assert list_job_ids() == [first_job_id]


def test_a_job_that_exceeds_max_nodes_is_rejected(create_partition, submit):
    create_partition("narrow", "Nodes=n[1-3]", "MaxNodes=1")
    with pytest.raises(UserError, match=r"can never start.*Partition"):
        submit(JobRequest(1, 0, 1, 5, ranks=2, spread=True), SiteConfig(partition="narrow"))


def test_a_job_that_fits_one_of_its_partitions_is_accepted(create_partition, submit):
    create_partition("small", "Nodes=n1")
    site = SiteConfig(partition="main,small", sbatch={"begin": "now+1hour"})
    assert [submit(JobRequest(1, 0, 1, 5, ranks=6), site)] == list_job_ids()


def test_a_job_that_waits_for_drained_nodes_is_accepted(scontrol, create_partition, submit):
    create_partition("drained", "Nodes=n3")
    scontrol("update", "NodeName=n3", "State=DRAIN", "Reason=test")
    try:
        assert [submit(SMALL_REQUEST, SiteConfig(partition="drained"))] == list_job_ids()
    finally:
        scontrol("update", "NodeName=n3", "State=RESUME")


def test_status_reports_a_queued_job_that_a_new_limit_blocks(cluster, scontrol, create_partition, tmp_path):
    create_partition("shortened", "Nodes=n1")
    (tmp_path / "site.yaml").write_text("partition: shortened\nsbatch: {hold: null}")
    launch = launch_spec("jobs/extract.yaml", tmp_path, TINY_HDA[0], "--site", tmp_path / "site.yaml", backend="slurm")
    scontrol("update", "PartitionName=shortened", "MaxTime=1")
    scontrol("release", min(list_job_ids(), key=int))
    wait_until(lambda: "PartitionTimeLimit" in [job.reason for job in slurm.list_queued_jobs()])
    status = monitoring.wait_for_experiment(launch.directory, 0, print)
    assert status.state == "failed"
    assert "can never start (PartitionTimeLimit)" in status.steps[0].detail


@pytest.mark.parametrize("container", [[], ["env", "PATH=/nonexistent"]], ids=["with scontrol", "without scontrol"])
def test_a_task_requeues_its_job(scontrol, submit, container):
    job_id = submit(SMALL_REQUEST, SiteConfig(container=container), lambda _: slurm.requeue_current_job())
    wait_until(lambda: job_id not in list_job_ids() or "Restarts=1" in scontrol("show", "job", job_id))
    assert "Restarts=1" in scontrol("show", "job", job_id)
