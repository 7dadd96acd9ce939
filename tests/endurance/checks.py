import hashlib
import json
from pathlib import Path

import h5py
import psutil
import safetensors.numpy

from tests.helpers import launch_spec, read_csv, run_cli, wait_until


def validate_published_outputs(output_directory):
    """Assert that every published shard and run is complete, and return their modification times by directory."""
    modification_times = {}
    for directory in output_directory.glob("cache/features/*/" + "?" * 16):
        with h5py.File(directory / "shard.h5", locking=False) as shard:
            assert all(shard["offsets"][name][-1] == len(rows[:]) for name, rows in shard["arrays"].items())
        modification_times[directory] = (directory / "shard.h5").stat().st_mtime_ns
    for run_file in output_directory.glob("*/*/run.json"):
        if run_file.parent.suffix != ".partial":
            if json.loads(run_file.read_text())["status"] == "done":
                assert read_csv(run_file.parent / "predictions.csv")
                assert safetensors.numpy.load_file(run_file.parent / "model/weights.safetensors")
            modification_times[run_file.parent] = run_file.stat().st_mtime_ns
    return modification_times


def list_job_processes(output_directory):
    """Return the processes that run in the frozen code's directory: batch scripts, srun, Python and Ray."""
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if (process.info["cwd"] or "").startswith(f"{output_directory}/code") and process.info["status"] != "zombie"
    ]


def wait_for_launch(launch, timeout=900):
    latest_plan_file = max(launch.directory.glob("launches/*/plan.json"), key=lambda file: file.stat().st_mtime)
    wait_until((latest_plan_file.parent / "finished").exists, timeout)


def wait_for_file(launch, pattern, timeout=600):
    """Return the first match of `pattern` in the experiment of `launch`. Fail at once if that ends without one."""
    directory = launch.directory
    wait_until(lambda: any(directory.glob(pattern)) or any(directory.glob("launches/*/finished")), timeout)
    files = sorted(directory.glob(pattern))
    assert files, launch.results["unfinished"]
    return files[0]


def read_logs(cluster, launch):
    return run_cli("logs", launch.directory, "-n", "9999", env=cluster).text


def read_comparable_outputs(launch):
    """Return the predictions of `launch` without paths, or the shard digests if it only extracted features."""
    if not launch.results["runs"]:
        return [hashlib.sha256(Path(shard).read_bytes()).digest() for shard in launch.results["shards"]]
    return [{**row, "path": ""} for row in launch.read_predictions()]


def assert_matches_uninterrupted_run(launch, workload, reference_directory, *overrides):
    results = launch.results
    assert results["unfinished"] == []
    assert not [run for run in results["runs"] if run["status"] == "failed"]
    if results["selection"]:
        return  # a resumed search depends on the trials that had finished, so it has no unique reference
    privacy = results["runs"][0]["privacy"] if results["runs"] else None
    if privacy:
        rounds = results["provenance"]["spec"]["federated"]["rounds"]
        assert {client["steps"] for client in privacy["clients"]} == {rounds * 2}  # 8 nominal clips in batches of 4
        return
    reference = launch_spec(workload.spec, reference_directory, *workload.overrides, *overrides)
    assert read_comparable_outputs(launch) == read_comparable_outputs(reference)
