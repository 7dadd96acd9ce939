import itertools
import random
import time
from contextlib import suppress

import psutil
import pytest

from tests.endurance.checks import assert_matches_uninterrupted_run, list_job_processes, validate_published_outputs
from tests.helpers import launch_spec, run_slurm_command, wait_until


def kill_random_process(output_directory, launch, rng, max_cpu_seconds):
    """Kill a job process after a random fraction of `max_cpu_seconds`. Return False if `launch` ended first."""
    cpu_threshold = rng.uniform(0, max_cpu_seconds)
    cpu_seconds_by_pid = {}
    while any(not (plan.parent / "finished").exists() for plan in launch.directory.glob("launches/*/plan.json")):
        with suppress(psutil.NoSuchProcess):
            processes = list_job_processes(output_directory)
            cpu_seconds_by_pid |= {process.pid: process.cpu_times().user for process in processes}
            if (
                sum(cpu_seconds_by_pid.values()) >= cpu_threshold
                and any(launch.directory.parent.glob("**/*.partial"))
                and processes
            ):
                # Weighted by CPU time, since busy processes are the most likely to be in the middle of a write.
                [target] = rng.choices(processes, [0.3 + cpu_seconds_by_pid[process.pid] for process in processes])
                print(f"after {cpu_threshold:.1f} CPU-s: kill -9 {' '.join(target.cmdline())[:100]}")
                target.kill()
                return True
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("workload", "kill_count", "max_cpu_seconds"),
    [("extraction", 12, 4), ("hda", 12, 7), ("federated", 9, 20), ("private", 9, 16), ("sweep", 8, 22)],
    indirect=["workload"],
)
def test_sigkill_never_loses_repeats_or_corrupts_published_outputs(
    cluster, tmp_path, reference_directory, workload, kill_count, max_cpu_seconds
):
    rng = random.Random(kill_count)
    output_directory = tmp_path / "runs"
    previous_outputs = {}
    for seed in itertools.count():
        # Each iteration needs a new cache key.
        override = f"features.delay={seed + 1}" if "extract" in workload.spec else f"seed={seed}"
        while True:
            launch = launch_spec(
                workload.spec, output_directory, *workload.overrides, override, backend="slurm", env=cluster
            )
            if "All of it is cached" in launch.text:
                break
            if kill_count and kill_random_process(output_directory, launch, rng, max_cpu_seconds):
                kill_count -= 1
            wait_until(lambda: not run_slurm_command(cluster, "squeue", "--noheader"), 900)
            wait_until(lambda: not list_job_processes(output_directory), 60)
            current_outputs = validate_published_outputs(output_directory)
            assert {output: current_outputs.get(output) for output in previous_outputs} == previous_outputs
            previous_outputs = current_outputs
        assert_matches_uninterrupted_run(launch, workload, reference_directory, override)
        if not kill_count:
            return
