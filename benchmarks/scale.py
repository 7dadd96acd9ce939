"""How the launcher scales: `python -m benchmarks.scale grid` and `python -m benchmarks.scale clips`.

`grid` starts a private SLURM cluster, so it needs root and SLURM's daemons.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import typer
from scipy.io import wavfile

from benchmarks.measure import Sample
from tests.helpers import ROOT, TINY_HDA, build_command, launch_spec, run_cli, wait_until, write_manifest
from tests.slurm.private_cluster import start_private_cluster

app = typer.Typer(add_completion=False, no_args_is_help=True)
_BATCH_SIZE = 64
_SAMPLE_RATE = 16_000
_CLIP_SAMPLE_COUNT = 12_000


def _install_query_logger(directory: Path) -> dict[str, str]:
    """Return an environment in which each SLURM query appends a line to `directory/queries`."""
    for name in "squeue", "scontrol", "sacct", "sinfo":
        (directory / name).write_text(f'#!/bin/sh\necho {name} >>{directory}/queries\nexec {shutil.which(name)} "$@"\n')
        (directory / name).chmod(0o700)
    return {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


@app.command()
def grid(runs: int = 1000) -> None:
    """Submit a grid of tiny runs to a cluster whose arrays have at most 50 tasks, and time it and `status`."""
    with tempfile.TemporaryDirectory() as work_directory, start_private_cluster(max_array_size=50) as cluster:
        directory = Path(work_directory)
        start_time = time.perf_counter()
        overrides = *TINY_HDA, "hda={steps: 2, checks: 1}", f"grid.seeds={list(range(runs))}"
        launch = launch_spec("jobs/hda.yaml", directory / "runs", *overrides, backend="slurm", env=cluster)
        print(f"Submission of {runs:,} runs: {time.perf_counter() - start_time:.1f} s")

        def time_status(stage: str) -> None:
            (directory / "queries").write_text("")
            environment = {**cluster, **_install_query_logger(directory)}
            status_start_time = time.perf_counter()
            run_cli("status", launch.directory, env=environment)
            queries = (directory / "queries").read_text().split()
            print(f"status {stage}: {time.perf_counter() - status_start_time:.1f} s, scheduler queries: {queries}")

        def is_half_done() -> bool:
            time.sleep(1)  # listing the runs competes with them for CPU time
            return len(list(launch.directory.glob("*/run.json"))) > runs / 2

        time_status("at the start")
        wait_until(is_half_done, 3600)
        time_status("halfway")
        wait_until(lambda: list(launch.directory.glob("launches/*/finished")), 3600)
        time_status("at the end")
        done_count = sum(run["status"] == "done" for run in launch.results["runs"])
        print(f"{done_count:,} of {runs:,} runs done after {time.perf_counter() - start_time:.0f} s")


def _write_corpus(directory: Path, clip_count: int) -> Path:
    rng = np.random.default_rng(clip_count)
    times = np.arange(_CLIP_SAMPLE_COUNT) / _SAMPLE_RATE
    noise = rng.normal(0, 0.02, 2 * _CLIP_SAMPLE_COUNT)
    rows = []
    for index in range(clip_count):
        label, frequency = [("sadness", 120), ("anger", 260)][index % 2]
        path = directory / str(index // 1000) / f"{index}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        tone = 0.4 * np.sin(2 * np.pi * frequency * rng.uniform(0.8, 1.2) * times)
        offset = rng.integers(_CLIP_SAMPLE_COUNT)
        waveform = tone + noise[offset : offset + _CLIP_SAMPLE_COUNT]
        wavfile.write(path, _SAMPLE_RATE, (waveform * 2**15).astype(np.int16))
        rows.append((path, index // 2 % 100, label))
    return write_manifest(directory / "generated.csv", rows)


def _time_launch(*arguments: object) -> Sample:
    """Measure a local launch. Memory is the sum of its processes' proportional set sizes."""
    start_time = time.perf_counter()
    cpu_seconds_by_pid: dict[int, float] = {}
    peak_bytes = 0
    launcher = psutil.Popen(
        build_command("launch", *arguments, "--backend", "local"), cwd=ROOT, stdout=subprocess.DEVNULL
    )
    while launcher.poll() is None:
        with suppress(psutil.Error):
            processes = [launcher, *launcher.children(recursive=True)]
            cpu_seconds_by_pid |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
            peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))
        time.sleep(0.25)
    if launcher.returncode:
        raise SystemExit(f"The launch exited with status {launcher.returncode}: {arguments}")
    return Sample(time.perf_counter() - start_time, sum(cpu_seconds_by_pid.values()), peak_bytes)


@app.command()
def clips(fewer: int = 10_000, more: int = 100_000, memory_gb: float = 1.5) -> None:
    """Extract 0.75 s clips and train on them for one epoch, at two sizes."""
    print("| Clips | Features, GB | Stage | Seconds | CPU seconds | Peak GB |\n|---|---|---|---|---|---|")
    for clip_count in fewer, more:
        with tempfile.TemporaryDirectory() as work_directory:
            output_directory = Path(work_directory, "runs")
            manifest = _write_corpus(Path(work_directory), clip_count)
            data = f"data={json.dumps({'source': str(manifest), 'target': None, 'test': 0.02, 'validation': 0.02})}"
            epoch = f"hda={{steps: {clip_count // _BATCH_SIZE}, batch_size: {_BATCH_SIZE}, checks: 1}}"
            stages = {
                "extraction": ["jobs/extract.yaml"],
                "one epoch": ["jobs/hda.yaml", *TINY_HDA, epoch, f"resources.train.memory_gb={memory_gb}"],
            }
            for stage, arguments in stages.items():
                sample = _time_launch(*arguments, data, "report.figures=false", "--out", output_directory)
                feature_bytes = sum(shard.stat().st_size for shard in output_directory.glob("cache/features/*/*/*.h5"))
                print(
                    f"| {clip_count:,} | {feature_bytes / 2**30:.2f} | {stage} | {sample.wall_seconds:.1f} "
                    f"| {sample.cpu_seconds:.1f} | {sample.peak_memory_bytes / 2**30:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    app()
