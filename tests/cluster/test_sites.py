"""Site configurations that the test cluster lacks. The stubs' output follows SLURM's manual pages."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sser_hpc.cluster import admission, slurm
from sser_hpc.cluster.sbatch import JobRequest, render_script
from sser_hpc.errors import UserError
from sser_hpc.execution import monitoring
from sser_hpc.execution.job_submission import submit_once
from sser_hpc.execution.launch_state import describe_job_end
from sser_hpc.execution.listing import summarize_experiments
from sser_hpc.planning.cache_keys import get_runtime_versions
from sser_hpc.planning.plan import load_plan
from sser_hpc.spec.loader import load_site
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, SMALL_DATA, launch_spec

CANCELLATION_PREFIX = "[2027-01-01T00:00:00.123] error: *** STEP 7.0 ON n1 CANCELLED AT 2027-01-01T00:00:00"


@pytest.fixture
def stub_commands(tmp_path, monkeypatch):
    """A function that installs stubs of SLURM commands. Each prints a fixed output, or fails if that is None."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def write_stubs(**commands):
        for name, output in commands.items():
            (tmp_path / name).write_text(
                f"#!/bin/sh\ncat <<'END'\n{output}\nEND\n" if output is not None else "#!/bin/false"
            )
            (tmp_path / name).chmod(0o700)

    slurm._read_configuration.cache_clear()
    yield write_stubs
    slurm._read_configuration.cache_clear()


@pytest.fixture
def queued_launch(tmp_path):
    """The directory of an unfinished launch of release 0.2.0, which submitted job 7."""
    [launch] = shutil.copytree(ROOT / "tests/stored/1/hda", tmp_path / "runs/hda-0").glob("launches/*/")
    (launch / "finished").unlink()
    (launch / "jobs.json").write_text('{"train": "7"}')
    return launch


@pytest.mark.parametrize("site", [SiteConfig(), SiteConfig(partition="long")], ids=["same site", "corrected site"])
def test_a_relaunch_is_refused_while_an_earlier_job_can_never_start(stub_commands, queued_launch, site):
    stub_commands(scontrol="ClusterName = mini", squeue="7|PENDING|main|1|1|QOSMaxWallDurationPerJobLimit")
    plan = replace(load_plan(queued_launch), site=site, launch=queued_launch.with_name("second"), cluster="mini")
    with pytest.raises(UserError, match=r"can never start job 7 .* sser-hpc cancel"):
        submit_once(plan, experiment=None)


def test_a_queued_launch_of_an_uninstalled_method_is_listed(stub_commands, queued_launch, tmp_path):
    stub_commands(squeue="7|RUNNING|main|1|1|None")
    plan_file = queued_launch / "plan.json"
    fields = json.loads(plan_file.read_text())
    fields["spec"]["method"] = "uninstalled"
    plan_file.write_text(json.dumps(fields))
    [summary] = summarize_experiments(tmp_path / "runs")
    assert summary.state == "running"
    with pytest.raises(UserError, match=r"cannot load .*plan\.json.* unknown method `uninstalled`"):
        monitoring.get_status(summary.directory)


def test_accounting_gives_the_final_state_of_each_task(stub_commands):
    stub_commands(sacct="7_0|TIMEOUT\n7_0.batch|CANCELLED\n7_1|FAILED\n7_1.0|OUT_OF_MEMORY\n8|CANCELLED by 1000")
    assert slurm.get_final_states(["7", "8"]) == {"7_0": "TIMEOUT", "7_1": "OUT_OF_MEMORY", "8": "CANCELLED"}


def test_final_states_are_empty_without_accounting(stub_commands):
    stub_commands(sacct=None)
    assert slurm.get_final_states(["7"]) == {}


@pytest.mark.parametrize(
    ("log", "accounting_state", "cause"),
    [
        ("", "OUT_OF_MEMORY", "out of memory"),
        ("", "TIMEOUT", "time limit"),
        (
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n1: task 0: Killed",
            None,
            "memory",
        ),
        (
            "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2027-01-01T00:00:00 DUE TO TIME LIMIT ***",
            None,
            "time limit",
        ),
        (
            "*** JOB 7 ON n1 CANCELLED AT 2027-01-01T00:00:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG ***",
            None,
            "node failed",
        ),
        ("DUE TO TIME LIMIT\nLoading pickle\n*** JOB 7 ON n1 CANCELLED AT 2027-01-01T00:00:00 ***", None, "cancelled"),
        (
            "srun: error: n2: task 3: Killed\n*** STEP 7.0 ON n1 CANCELLED AT 2027-01-01T00:00:00 ***",
            None,
            "client 3 died",
        ),
        # The format strings of slurmstepd/req.c in SLURM 25.05 and 25.11.
        (f"{CANCELLATION_PREFIX} DUE to SIGNAL Terminated ***", None, "it was cancelled"),
        (f"{CANCELLATION_PREFIX} DUE to SIGNAL Killed ***", None, "it was cancelled"),
        (f"srun: error: n2: task 3: Killed\n{CANCELLATION_PREFIX} DUE to SIGNAL Killed ***", None, "client 3 died"),
        (
            f"srun: error: n2: tasks 3-4: Bus error\n{CANCELLATION_PREFIX} DUE TO TASK FAILURE ***",
            None,
            "client 3 died",
        ),
        (f"{CANCELLATION_PREFIX} DUE TO PREEMPTION ***", None, "preempted"),
        (f"{CANCELLATION_PREFIX} DUE TO JOB REQUEUE ***", None, "requeued"),
        ("error: *** STEP 7.0 ON n1 UNCORRECTABLE MEMORY ERROR AT 2027-01-01T00:00:00 ***", None, "node failed"),
        # With cgroups in 22.05, then with OverMemoryKill in every release.
        ("error: Detected 1 oom-kill event(s) in StepId=7.0. Some of your processes", None, "out of memory"),
        ("error: StepId=7.0 exceeded memory limit (2048 > 1024), being killed", None, "out of memory"),
        ("error: StepId=7.0 exceeded virtual memory limit (2048 > 1024), being killed", None, "out of memory"),
        ("", "BOOT_FAIL", "failed to boot"),
        ("", "DEADLINE", "deadline"),
    ],
)
def test_a_jobs_end_is_explained_with_or_without_accounting(tmp_path, log, accounting_state, cause):
    (tmp_path / "log").write_text(log)
    train = SimpleNamespace(clients_per_task=1)
    plan = SimpleNamespace(spec=SimpleNamespace(has_clients=True, resources=SimpleNamespace(train=train)))
    assert cause in describe_job_end(plan, [tmp_path / "log"], accounting_state)


def render_directives(site, gpus=1, **request):
    text = render_script("train", JobRequest(4, gpus, 8, 30, **request), site, Path("/code"), Path("/logs"), [])
    return {line.removeprefix("#SBATCH --") for line in text.splitlines()}


def test_five_clients_request_five_tasks_on_one_to_five_nodes():
    lines = render_directives(SiteConfig(), ranks=5)
    assert {"ntasks=5", "nodes=1-5", "gpus-per-task=1", "mem-per-cpu=2048M", "requeue"} <= lines
    assert not [line for line in lines if line.startswith(("wckey", "ntasks-per-node"))]


def test_a_site_profile_sets_the_sbatch_directives_and_setup():
    lines = render_directives(load_site(ROOT / "slurm/site_modules.yaml"))
    assert {"partition=gpu", "account=my-project", "qos=normal", "gres=gpu:a100:1", "mem=8192M"} <= lines
    assert "module load cuda" in lines


def test_a_container_profile_wraps_the_python_command():
    assert any(
        "apptainer exec --nv" in line for line in render_directives(load_site(ROOT / "slurm/site_container.yaml"))
    )


def test_cpu_keys_replace_their_namesakes_only_in_jobs_with_no_gpu():
    site = SiteConfig(
        account="gpu-project",
        qos="gpu",
        sbatch={"constraint": "a100"},
        setup="module load cuda",
        cpu_account="cpu-project",
        cpu_qos="",
        cpu_sbatch={"constraint": "milan"},
        cpu_setup=[],
        cpu_memory_style="mem",
    )
    gpu_lines = render_directives(site)
    cpu_lines = render_directives(site, gpus=0)
    assert {"account=gpu-project", "qos=gpu", "constraint=a100", "module load cuda"} <= gpu_lines - cpu_lines
    assert {"account=cpu-project", "constraint=milan", "mem=8192M"} <= cpu_lines - gpu_lines
    assert not [line for line in cpu_lines if line.startswith("qos")]


def test_a_job_with_no_gpu_inherits_keys_that_have_no_cpu_form():
    assert {"partition=cpu", "qos=normal"} <= render_directives(load_site(ROOT / "slurm/site_modules.yaml"), gpus=0)


@pytest.mark.parametrize("key", ["cpu_python", "cpu_container"])
def test_the_runtime_of_cpu_jobs_is_part_of_the_cache_key(key):
    assert get_runtime_versions(SiteConfig(**{key: "a"})) != get_runtime_versions(SiteConfig(**{key: "b"}))


@pytest.mark.parametrize(
    ("sbatch_options", "environment", "expected_cluster"),
    [
        ({}, {}, None),
        ({"clusters": "Far"}, {"SLURM_CLUSTERS": "other"}, "far"),
        ({"--cluster": "far"}, {}, "far"),
        ({}, {"SBATCH_CLUSTERS": "far"}, "far"),
        ({}, {"SLURM_CLUSTERS": "far", "SBATCH_CLUSTERS": "other"}, "far"),
        ({}, {"SLURM_CLUSTERS": "far,other"}, "far"),
        ({}, {"SLURM_CLUSTERS": "far,home"}, None),
        ({}, {"SLURM_CLUSTERS": "all"}, None),
    ],
)
def test_one_cluster_is_selected(stub_commands, monkeypatch, sbatch_options, environment, expected_cluster):
    stub_commands(scontrol="ClusterName             = home")
    for name, value in {"SLURM_CONF": os.devnull, **environment}.items():
        monkeypatch.setenv(name, value)
    assert slurm.select_cluster(SiteConfig(sbatch=sbatch_options)) == expected_cluster


def test_cpu_jobs_cannot_use_another_cluster(tmp_path):
    (tmp_path / "site.yaml").write_text("sbatch: {clusters: gpu}\ncpu_sbatch: {clusters: smp}")
    with pytest.raises(UserError, match="must run on one cluster"):
        load_site(tmp_path / "site.yaml")


@pytest.mark.parametrize(
    ("reason", "partitions", "expected"),
    [
        ("PartitionNodeLimit", ("gpu",), True),
        ("PartitionTimeLimit", ("short", "long"), False),
        ("QOSMaxGRESPerJob", ("gpu",), True),
        ("AssocMaxWallDurationPerJobLimit", ("gpu",), True),
        ("QOSMinGRES", ("gpu",), True),
        ("Job's QOS not permitted to use this partition (gpu allows high not normal)", ("gpu",), True),
        ("QOSMaxGRESPerUser", ("gpu",), False),
        ("QOSMaxJobsPerUserLimit", ("gpu",), False),
        ("AssocGrpGRES", ("gpu",), False),
        ("PartitionDown", ("gpu",), False),
        ("ReqNodeNotAvail, Reserved for maintenance", ("gpu",), False),
    ],
)
def test_only_limits_that_waiting_does_not_lift_block_a_job(stub_commands, reason, partitions, expected):
    stub_commands(scontrol="PartitionName=gpu State=UP TotalCPUs=8 TotalNodes=2")
    assert admission.is_blocked(slurm.QueuedJob("7", "PENDING", reason, partitions)) is expected


def test_a_job_may_wait_for_a_partition_that_has_scaled_to_zero_nodes(stub_commands):
    stub_commands(
        scontrol="PartitionName=cloud State=UP TotalCPUs=0 TotalNodes=0", squeue="7|PENDING|cloud|1|1|PartitionConfig"
    )
    assert admission.find_blocking_cause("7", None) is None


@pytest.mark.parametrize(("partitions", "expected"), [(None, 30), ("short,day", 1440), ("short,unlimited", None)])
def test_several_partitions_allow_the_longest_time_limit(partitions, expected):
    limits = slurm.ClusterLimits(max_minutes_by_partition={None: 30, "short": 30, "day": 1440})
    assert limits.get_max_minutes(partitions) == expected


@pytest.fixture
def plan_large_grid(stub_commands, tmp_path):
    """A function that returns the dry run of 1,000 seeds on 8 GPUs, on a cluster whose arrays have at most 50 tasks."""
    stub_commands(
        scontrol="ClusterName             = main\nMaxArraySize            = 50",
        sinfo="gpu* 1-00:00:00\nlong infinite",
        squeue="1|RUNNING|gpu|1|1|None",
    )
    overrides = (
        *SMALL_DATA,
        f"grid.seeds={list(range(1000))}",
        "resources.train={max_gpus: 8, minutes: 30, stack_size: 1}",
    )

    def run_dry_run(*options):
        return launch_spec("jobs/hda.yaml", tmp_path / "runs", *overrides, "--dry-run", *options, backend="slurm").text

    return run_dry_run


def test_a_grid_respects_the_array_size_limit_and_max_gpus(plan_large_grid):
    output = plan_large_grid()
    assert "--array=0-49%8\n" in output
    assert "--time=600\n" in output
    assert "At most 5,500.0 GPU-hours" in output


def test_a_grid_respects_max_submit_jobs_and_the_partition_time_limit(plan_large_grid, tmp_path):
    (tmp_path / "site.yaml").write_text("max_submit_jobs: 14")
    output = plan_large_grid("--site", tmp_path / "site.yaml")
    assert "--array=0-9%8\n" in output  # 14, minus one queued job, two shards and the finish job
    assert "--time=1440\n" in output
