"""A warm prediction, from a file to probabilities."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import soundfile

from benchmarks.measure import build_step_command, time_command, time_steps
from benchmarks.settings import Settings
from benchmarks.table import Row
from sser_hpc.corpora.speech_synthesis import PROSODY, SAMPLE_RATE, synthesize_utterance
from sser_hpc.corpora.synthetic import DOMAINS
from sser_hpc.report.messages import format_count

CLIP_SECONDS = 3


def build_prediction_step(model_directory: str, clip_path: str, device: str) -> Callable[[], object]:
    """Load the model in `model_directory`, and return a step that predicts `clip_path`."""
    import sser_hpc

    return partial(sser_hpc.load(model_directory, device).predict, clip_path)


def measure_warm_prediction(settings: Settings) -> Iterator[Row]:
    """Time `predict` with a FedEmoNet trained for one round on a few clips: speed does not depend on the weights."""
    output_directory = settings.work_directory / "predict"
    size = settings.choose_size("paper", "small")
    core_count = min(2, settings.core_count)
    overrides = (
        f"federated={{rounds: 1, local_epochs: 1, algorithm: centralised, model: {{size: {size}, frames: 256}}}}",
        "data={source: synthetic-studio, target: null, validation: 0, synthetic: {speakers: 2, takes: 1}}",
        "federated.pso.fit=none",
        "report.figures=false",
        "features.trim_db=null",
    )
    time_command(settings.build_launch_command("jobs/federated.yaml", output_directory, *overrides))
    rng = np.random.default_rng(0)
    waveform = np.concatenate(
        [synthesize_utterance(PROSODY["neutral"], DOMAINS["synthetic-studio"], np.zeros(2), rng) for _ in range(4)]
    )
    clip_path = output_directory / "clip.wav"
    soundfile.write(clip_path, waveform[: CLIP_SECONDS * SAMPLE_RATE], SAMPLE_RATE)
    [model_directory] = output_directory.glob("*/*/model")
    arguments = model_directory, clip_path, settings.device
    command = build_step_command(build_prediction_step, *arguments, core_count=core_count)
    [samples] = time_steps([command], 3 * settings.repeat_count, step_count=10)
    workload = f"Warm `predict` of {CLIP_SECONDS} s, FedEmoNet's {size} size, {format_count(core_count, 'core')}"
    yield Row(workload, "", "wall", samples)
