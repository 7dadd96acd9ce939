"""Helpers that run the command line and write small corpora."""

import csv
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from sser_hpc.corpora.speech_synthesis import PROSODY, synthesize_utterance
from sser_hpc.corpora.synthetic import DOMAINS

ROOT = Path(__file__).parents[1]
NO_FIGURES = "report.figures=false"  # figures take seconds to render; a later override can enable them
SMALL_DATA = ["data.synthetic={speakers: 4, takes: 2}"]
TWO_CORES = {"SLURM_CPUS_PER_TASK": "2"}
_ONE_THREAD = "resources.train.cpus=1"
TINY_HDA = [
    *SMALL_DATA,
    _ONE_THREAD,
    "hda={steps: 20, batch_size: 8, window_segments: 4, frame_width: 8, segment_width: 16}",
]
TINY_FEDERATION = [
    *SMALL_DATA,
    _ONE_THREAD,
    "federated={rounds: 2, local_epochs: 1, batch_size: 4, nominal_client_size: 8, alpha: 5, model.frames: 16}",
    "federated.degraded_copies=0",
    "federated.pso={particles: 2, iterations: 2}",
]


@dataclass
class CommandResult:
    """A command's exit status and output, and the files of the experiment that it launched."""

    status: int
    text: str

    @property
    def directory(self):
        return Path(re.search(r"^Experiment: (.+)$", self.text, re.MULTILINE)[1])

    @property
    def results(self):
        return json.loads((self.directory / "results.json").read_text())

    def read_predictions(self, run_id=None):
        results = self.results
        [run] = [run for run in results["runs"] if run["id"] == (run_id or results["best"])]
        return read_csv(self.directory / run["predictions"])


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def build_command(*arguments):
    script = Path(sys.executable).with_name("sser-hpc")  # `make test-gpu` may run where the package is not installed
    return [*([str(script)] if script.exists() else [sys.executable, "-m", "sser_hpc"]), *map(str, arguments)]


def _get_login_prefix(environment):
    """Return the prefix that runs a command on the login host, if `environment` is that of separate hosts."""
    hosts_directory = (environment or {}).get("HOSTS_DIRECTORY")
    return [f"{hosts_directory}/login"] if hosts_directory else []


def run_cli(*arguments, status=0, env=None, cwd=ROOT):
    """Run sser-hpc with `arguments`. Assert no traceback, and the exit status `status` unless that is None."""
    process = subprocess.run(
        [*_get_login_prefix(env), *build_command(*arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=400,
    )
    text = process.stdout + process.stderr
    if arguments[0] != "logs":  # Ray's workers sometimes log a traceback when they are terminated
        assert "Traceback" not in text, text
    assert status is None or process.returncode == status, text
    return CommandResult(process.returncode, text)


def launch_spec(spec, output_directory, *arguments, backend="local", **options):
    return run_cli("launch", spec, "--out", output_directory, "--backend", backend, NO_FIGURES, *arguments, **options)


def start_launch(spec, output_directory, *arguments, env=None):
    """Start a local launch of `spec` in the background, and return its process."""
    arguments = build_command("launch", spec, "--out", output_directory, "--backend", "local", NO_FIGURES, *arguments)
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A shell makes its background jobs, and so their children, ignore Ctrl-C.
    return subprocess.Popen(
        ["env", "--default-signal=INT", *arguments], cwd=ROOT, env={**os.environ, **(env or {})}, **pipe_options
    )


def run_slurm_command(cluster, *command, check=True):
    command = *_get_login_prefix(cluster), *command
    return subprocess.run(command, env={**os.environ, **cluster}, capture_output=True, text=True, check=check).stdout


def wait_until(condition, timeout=240, interval=0.05):
    """Poll `condition` every `interval` seconds for at most `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)
    return value


def wait_for_job(cluster, job_id, timeout=400):
    """Wait until the job `job_id` has ended. `sbatch --wait` would notice that up to 32 s late."""
    wait_until(lambda: not run_slurm_command(cluster, "squeue", "--noheader", f"--jobs={job_id}"), timeout, 0.5)


def generate_tone(frequency=220.0, seconds=0.5, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * rate)) / rate)


def write_tone(path, frequency=220.0, seconds=0.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_tone(frequency, seconds), 16_000, format="WAV")
    return path


def generate_utterance(seed=0, emotion="anger"):
    """Return 1.3 to 2 s of synthetic speech at 16 kHz, which `predict` accepts, unlike a tone."""
    rng = np.random.default_rng(seed)
    return synthesize_utterance(PROSODY[emotion], DOMAINS["synthetic-studio"], rng.normal(size=2), rng)


def write_utterance(path, seed=0, emotion="anger"):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_utterance(seed, emotion), 16_000, format="WAV")
    return path


def write_manifest(path, rows, header=("path", "speaker", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_tone_corpus(directory, speakers, base_frequency=150):
    """Write distinct tones, low for sadness and high for anger, and return their (path, speaker, label) rows."""
    return [
        (
            write_tone(directory / f"{speaker}-{label}-{take}.wav", base_frequency + pitch + 11 * index + take),
            speaker,
            label,
        )
        for index, speaker in enumerate(speakers)
        for label, pitch in (("sadness", 0), ("anger", 600))
        for take in range(3)
    ]
