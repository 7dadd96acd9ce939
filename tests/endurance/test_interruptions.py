import math
import re
import subprocess
import sys

import pytest

from tests.endurance.checks import (
    assert_matches_uninterrupted_run,
    list_job_processes,
    read_logs,
    validate_published_outputs,
    wait_for_file,
    wait_for_launch,
)
from tests.helpers import (
    ROOT,
    TINY_FEDERATION,
    TINY_HDA,
    launch_spec,
    run_slurm_command,
    start_launch,
    wait_until,
)


def run_with_interruption(cluster, tmp_path, reference_directory, workload, interrupt):
    """Launch `workload`, call `interrupt` midway, assert that it recovers unattended, and return its logs."""
    output_directory = tmp_path / "runs"
    launch = launch_spec(workload.spec, output_directory, *workload.overrides, backend="slurm", env=cluster)
    wait_until(lambda: list(output_directory.glob(workload.progress_pattern)), 600)
    interrupt()
    initial_outputs = validate_published_outputs(output_directory)
    wait_for_launch(launch)
    assert initial_outputs.items() <= validate_published_outputs(output_directory).items()
    assert_matches_uninterrupted_run(launch, workload, reference_directory)
    return read_logs(cluster, launch)


@pytest.mark.parametrize("workload", ["extraction", "hda", "federated", "private", "sweep"], indirect=True)
def test_a_preempted_job_finishes_unattended(cluster, tmp_path, reference_directory, workload):
    def preempt_jobs():
        run_slurm_command(cluster, "srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")

    assert "DUE TO PREEMPTION" in run_with_interruption(cluster, tmp_path, reference_directory, workload, preempt_jobs)


@pytest.mark.parametrize("workload", ["hda", "federated"], indirect=True)
def test_a_job_that_loses_a_node_finishes_on_the_others(cluster, tmp_path, reference_directory, workload):
    def fail_last_node():
        nodes = run_slurm_command(cluster, "squeue", "--noheader", "--states=RUNNING", "--format=%N").strip()
        last_node = run_slurm_command(cluster, "scontrol", "show", "hostnames", nodes).split()[-1]
        run_slurm_command(cluster, "scontrol", "update", f"nodename={last_node}", "state=down", "reason=test")

    try:
        assert re.search(
            "DUE TO (NODE FAILURE|JOB REQUEUE)",
            run_with_interruption(cluster, tmp_path, reference_directory, workload, fail_last_node),
        )
    finally:
        run_slurm_command(cluster, "scontrol", "update", "nodename=n[1-3]", "state=resume", check=False)


def shorten_time_limit(cluster, job_id):
    """Set the shortest time limit that leaves the running job `job_id` time for its warning signal.

    A job that starts with a one-minute limit may get that signal after 10 s, before it has made any progress.
    """
    minutes, seconds = run_slurm_command(cluster, "squeue", "--noheader", f"--jobs={job_id}", "--format=%M").split(":")
    limit_minutes = int(minutes) + math.ceil((int(seconds) + 45) / 60)  # SLURM checks time limits every 30 s
    run_slurm_command(cluster, "scontrol", "update", f"job={job_id}", f"TimeLimit={limit_minutes}")


def test_a_job_requeues_itself_at_its_time_limit_up_to_max_requeues(cluster, tmp_path):
    (tmp_path / "site.yaml").write_text("max_requeues: 1\ncontainer: [env, PATH=/no/slurm/here]")
    launch = launch_spec(
        "jobs/hda.yaml",
        tmp_path,
        *TINY_HDA,
        "hda={steps: 1000000, checks: 2000}",
        "--site",
        tmp_path / "site.yaml",
        backend="slurm",
        env=cluster,
    )
    metrics_file = wait_for_file(launch, "*.partial/metrics.jsonl")
    wait_until(lambda: metrics_file.read_text().count("validation_uar") > 1)  # so the first has been checkpointed
    shorten_time_limit(cluster, run_slurm_command(cluster, "squeue", "-h", "--name=sser-train", "--format=%A").strip())
    wait_for_launch(launch)
    assert "time limit" in launch.results["runs"][0]["error"]
    logs = read_logs(cluster, launch)
    assert logs.count("requeues itself") == 1
    _, steps_after_requeue = (
        list(map(int, re.findall(r"step (\d+),", part))) for part in logs.split("requeues itself")
    )
    assert steps_after_requeue[0] > 500


@pytest.mark.parametrize("workload", ["hda", "private"], indirect=True)
def test_a_full_disk_is_reported_and_the_last_checkpoint_is_kept(tmp_path, reference_directory, workload):
    output_directory = tmp_path / "runs"
    output_directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", output_directory], check=True)
    try:
        process = start_launch(workload.spec, output_directory, *workload.overrides)
        [checkpoint] = wait_until(lambda: list(output_directory.glob(workload.progress_pattern)))
        while process.poll() is None:
            subprocess.run(
                ["dd", "if=/dev/zero", f"of={output_directory}/filler", "oflag=append", "conv=notrunc"],
                capture_output=True,
            )
        output = process.stdout.read()
        assert process.returncode == 1
        assert "disk or your quota is full" in output, output
        assert "Traceback" not in output
        first_line = (checkpoint.parent / "metrics.jsonl").read_text().splitlines()[0]
        (output_directory / "filler").unlink()
        relaunch = launch_spec(workload.spec, output_directory, *workload.overrides)
        assert (relaunch.directory / relaunch.results["best"] / "metrics.jsonl").read_text().startswith(first_line)
        assert_matches_uninterrupted_run(relaunch, workload, reference_directory)
    finally:
        subprocess.run(["umount", output_directory], check=True)


def test_two_sweeps_run_concurrently_on_one_node(cluster, tmp_path):
    (tmp_path / "site.yaml").write_text("sbatch: {nodelist: n1}")
    arguments = *TINY_HDA, "sweep.trials=2", "resources.train={cpus: 1, parallel: 1}", "--site", tmp_path / "site.yaml"
    launches = [
        launch_spec("sweeps/hda_lambdas.yaml", tmp_path, *arguments, f"seed={seed}", backend="slurm", env=cluster)
        for seed in (0, 1)
    ]
    wait_until(lambda: len(list(tmp_path.glob("*/launches/*/meetings/*/address"))) == 2, 600)
    assert not list(tmp_path.glob("*/launches/*/meetings/*/ended"))
    for launch in launches:
        wait_for_launch(launch)
        assert launch.results["best"]
        assert not launch.results["unfinished"]


def test_a_sweep_reports_the_failure_of_a_ray_node(cluster, tmp_path):
    launch = launch_spec(
        "sweeps/hda_lambdas.yaml", tmp_path, *TINY_HDA, "hda.steps=100000", backend="slurm", env=cluster
    )
    wait_for_file(launch, "trial-*/metrics.jsonl")
    [agent] = [
        process for process in list_job_processes(tmp_path) if "RuntimeEnvAgent" in " ".join(process.cmdline()[:1])
    ]
    agent.kill()
    wait_for_launch(launch, 200)
    assert "Ray failed to start or exited unexpectedly" in launch.results["unfinished"][0]["cause"]


def test_the_sbatch_script_requeues_itself_at_its_time_limit_and_resumes(cluster, tmp_path):
    long_run_arguments = *TINY_FEDERATION, "federated={clients: 1, rounds: 100000}", "--out", tmp_path
    options = "--parsable", "--ntasks=1", "--cpus-per-task=1", f"--chdir={ROOT}", f"--output={tmp_path}/log"
    job_id = run_slurm_command(
        {**cluster, "SSER_HPC_PYTHON": sys.executable}, "sbatch", *options, "slurm/federated.sh", *long_run_arguments
    ).strip()

    def read_logged_rounds(launch_index):
        logs = sorted(tmp_path.glob("*/launches/*/logs/local.out"))[launch_index:][:1]
        return [int(step) for log in logs for step in re.findall(r"step (\d+),", log.read_text())]

    try:
        wait_until(lambda: len(read_logged_rounds(0)) > 1)
        shorten_time_limit(cluster, job_id)
        wait_until(lambda: len(list(tmp_path.glob("*/launches/*/plan.json"))) == 2)
        run_slurm_command(cluster, "scontrol", "update", f"job={job_id}", "TimeLimit=60")
        assert wait_until(lambda: read_logged_rounds(1))[0] >= read_logged_rounds(0)[-1] > 1
    finally:
        run_slurm_command(cluster, "scancel", job_id)
