"""Measuring what tasks use, totalling it over attempts, and comparing it with the request."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from sser_hpc.cluster.sbatch import JobRequest
from sser_hpc.cluster.usage_meter import UsageMeter, read_gpu_utilization
from sser_hpc.execution.usage_recording import record_usage
from sser_hpc.execution.usage_summary import summarize_usage
from sser_hpc.planning.plan import Stage
from sser_hpc.report.usage import build_usage_table, list_usage_notes
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.workspace.usage import Allocation, Measurement, TaskUsage, read_task_usages, write_task_usage
from tests.helpers import wait_until

STAGE = Stage("train", [], JobRequest(cpus=2, gpus=0, memory_gb=6, minutes=60))
# It holds 0.25 GB, computes until it has used 0.4 CPU-seconds, and prints the kernel's count of them.
WORKLOAD = """
import time
block = b"x" * 2**28
while time.process_time() < 0.4:
    pass
print(time.process_time())
"""
ALLOCATION = Allocation(total_cpu_count=4, total_gpu_count=1, cpus_per_task=4, memory_gb=8, minutes=120)
MEASUREMENT = Measurement(elapsed_seconds=3600, cpu_seconds=10800, peak_memory_gb=5, gpu_utilization=0.8)


def build_plan(launch, backend="local"):
    return SimpleNamespace(launch=launch, backend=backend, site=SiteConfig())


def run_in_new_process(function):
    """Return the exit status of `function`, in a process that has no earlier children."""
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def write_task(launch, *, allocation=ALLOCATION, outcome="succeeded", job_id="7", restart_count=0, rank=0, **measured):
    launch.mkdir(exist_ok=True)
    measurement = replace(MEASUREMENT, **measured)
    write_task_usage(
        launch, TaskUsage("slurm", "train", job_id, restart_count, rank, 1, allocation, outcome, measurement)
    )


def test_a_stage_is_charged_its_own_children_and_not_those_of_an_earlier_stage(tmp_path):
    def run_workload():
        with (tmp_path / "seconds").open("w") as file:
            return subprocess.run([sys.executable, "-S", "-c", WORKLOAD], stdout=file).returncode == 0

    def run_stages():
        record_usage(build_plan(tmp_path), replace(STAGE, name="extract"), run_workload)
        record_usage(build_plan(tmp_path), STAGE, lambda: False)

    assert run_in_new_process(run_stages) == 0
    extraction, training = read_task_usages(tmp_path)
    assert (extraction.outcome, training.outcome) == ("succeeded", "failed")
    assert extraction.measurement.cpu_seconds == pytest.approx(float((tmp_path / "seconds").read_text()), abs=0.2)
    assert extraction.measurement.peak_memory_gb >= 0.25
    assert training.measurement.cpu_seconds < 0.2


def test_memory_is_summed_over_processes():
    script = "block = b'x' * 2**27; print(flush=True); input()"
    parent_script = f"""
import subprocess, sys
children = [subprocess.Popen([sys.executable, "-Sc", {script!r}]) for _ in range(2)]
for child in children:
    child.wait()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-Sc", parent_script], **pipes) as process:
        assert process.stdout.read(2) == b"\n\n"
        assert 0.25 < UsageMeter(process.pid, gpu_count=0).sample().peak_memory_gb < 0.32


def test_a_killed_task_leaves_its_usage(tmp_path):
    def kill_task():
        subprocess.run([sys.executable, "-S", "-c", WORKLOAD], stdout=subprocess.DEVNULL)
        wait_until(lambda: any(usage.measurement.cpu_seconds > 0.35 for usage in read_task_usages(tmp_path)))
        os.killpg(0, signal.SIGKILL)

    def run_task():
        os.setsid()
        record_usage(build_plan(tmp_path), STAGE, kill_task)

    assert run_in_new_process(run_task) == -signal.SIGKILL
    [usage] = read_task_usages(tmp_path)
    assert usage.outcome == "unfinished"


def test_a_crash_in_nvml_does_not_fail_the_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: os.kill(os.getpid(), signal.SIGKILL))
    stage = replace(STAGE, request=replace(STAGE.request, gpus=1))
    assert record_usage(build_plan(tmp_path), stage, lambda: True)


@pytest.mark.parametrize(
    ("backend", "variables", "expected"),
    [
        ("slurm", {"SLURM_JOB_CPUS_PER_NODE": "3"}, Allocation(3, 0, 2, 6, 60)),
        (
            "allocation",
            {"SLURM_GPUS_PER_TASK": "a100:1", "CUDA_VISIBLE_DEVICES": "0", "SLURM_MEM_PER_CPU": "3072"},
            Allocation(10, 5, 2, 6, None),
        ),
        (
            "allocation",
            {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_MEM_PER_NODE": "8192", "SLURM_GTIDS": "0,1"},
            Allocation(10, 6, 2, 4, None),
        ),
    ],
)
def test_the_allocation_is_read_from_the_job(tmp_path, monkeypatch, backend, variables, expected):
    job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "5", "SLURM_CPUS_PER_TASK": "2", "SLURM_JOB_NUM_NODES": "3"}
    for name, value in (job | {"SLURM_JOB_CPUS_PER_NODE": "4(x2),2"} | variables).items():
        monkeypatch.setenv(name, value)
    record_usage(build_plan(tmp_path, backend), STAGE, lambda: True)
    assert [usage.allocation for usage in read_task_usages(tmp_path)] == [expected]


def test_gpu_utilization_is_the_mean_of_the_visible_devices(monkeypatch):
    percentages = {0: 99, 1: 20, "GPU-b": 60}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,GPU-b")
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", percentages.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", percentages.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda value: pynvml.c_nvmlUtilization_t(gpu=value))
    assert read_gpu_utilization(2) == 0.4


def test_a_device_that_nvml_does_not_know_has_no_utilization(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-unknown")
    assert read_gpu_utilization(1) is None


@pytest.mark.cuda
def test_nvml_reports_the_utilization_of_a_real_gpu():
    assert 0 <= read_gpu_utilization(1) <= 1


def test_totals_include_every_launch_and_requeue(tmp_path):
    launches = [tmp_path / "first", tmp_path / "second"]
    write_task(launches[0], outcome="unfinished", peak_memory_gb=7, gpu_utilization=0.2)
    write_task(launches[0], outcome="unfinished", restart_count=1, elapsed_seconds=1800, cpu_seconds=3600)
    write_task(launches[1], job_id="8", elapsed_seconds=1800, cpu_seconds=3600)
    [stage] = summarize_usage(launches).stages
    assert (stage.attempt_count, stage.cpu_hours, stage.allocated_cpu_hours, stage.gpu_hours) == (3, 5, 8, 2)
    assert (stage.gpu_utilization, stage.peak_memory_gb, stage.requested_memory_gb) == (0.5, 7, 8)


def test_a_job_holds_all_its_gpus_until_its_last_task_ends(tmp_path):
    allocation = replace(ALLOCATION, total_cpu_count=8, total_gpu_count=2)
    write_task(tmp_path, allocation=allocation, gpu_utilization=1)
    write_task(tmp_path, allocation=allocation, gpu_utilization=1, rank=1, elapsed_seconds=1800)
    [stage] = summarize_usage([tmp_path]).stages
    assert (stage.attempt_count, stage.allocated_cpu_hours, stage.gpu_hours, stage.gpu_utilization) == (1, 8, 2, 0.75)


def test_attempts_without_a_valid_record_are_stated_as_not_measured(tmp_path):
    write_task(tmp_path, job_id="7_0", restart_count=2)
    (tmp_path / "usage/train-7_0-1-0.json").write_text('{"backend": "sl')
    (tmp_path / "jobs.json").write_text(json.dumps({"train": "7", "finish": "8"}))
    (tmp_path / "logs").mkdir()
    for job_id in "7_0", "7_1", "8":
        (tmp_path / f"logs/{job_id}_0_log.out").touch()
    assert list_usage_notes(summarize_usage([tmp_path])) == ["Not measured, and not in the totals: 3 attempts."]


def test_a_gpu_without_samples_is_stated_as_not_measured(tmp_path):
    write_task(tmp_path, gpu_utilization=None)
    table = build_usage_table(summarize_usage([tmp_path]))
    assert dict(zip(table.header, table.rows[0], strict=True))["GPU utilisation"] == "not measured"


@pytest.mark.parametrize(
    ("changes", "expected_texts"),
    [
        ({}, []),
        ({"peak_memory_gb": 1.2}, ["Decrease resources.train.memory_gb, to about 2 GB"]),
        ({"peak_memory_gb": 1.2, "outcome": "unfinished"}, []),
        ({"peak_memory_gb": 7.8, "outcome": "failed"}, ["Increase resources.train.memory_gb, to about 12 GB"]),
        ({"cpu_seconds": 3600}, ["Decrease resources.train.cpus, to about 2"]),
        ({"gpu_utilization": 0.05}, ["GPU utilisation was 5%"]),
        (
            {"elapsed_seconds": 20, "cpu_seconds": 5, "gpu_utilization": 0},
            ["20 s of 2 h. Decrease resources.train.min"],
        ),
        ({"elapsed_seconds": 20, "restart_count": 1}, []),
    ],
)
def test_a_request_gets_a_suggestion_only_if_it_was_far_from_the_usage(tmp_path, changes, expected_texts):
    write_task(tmp_path, **changes)
    suggestions = summarize_usage([tmp_path]).suggestions
    for suggestion, expected_text in zip(suggestions, expected_texts, strict=True):
        assert expected_text in suggestion.text


def test_a_request_that_a_later_launch_corrected_gets_no_suggestion(tmp_path):
    write_task(tmp_path / "first", peak_memory_gb=7.9, outcome="failed")
    write_task(tmp_path / "second", job_id="8", peak_memory_gb=9, allocation=replace(ALLOCATION, memory_gb=16))
    assert summarize_usage([tmp_path / "first", tmp_path / "second"]).suggestions == []
