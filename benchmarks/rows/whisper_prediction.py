"""`predict` with a Whisper-small model, from files to probabilities, through the command and through Python."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    Sample,
    build_cli_command,
    build_module_command,
    build_step_command,
    time_command,
    time_steps,
)
from benchmarks.rows.encoders import LAYERS, write_random_encoder
from benchmarks.settings import Settings
from benchmarks.table import Row
from benchmarks.timelines import join_clips
from sser_hpc.corpora.readers.manifest import read_manifest

_PEER = "transformers' pipeline"
_PEER_MODULE = "benchmarks.peers.transformers_pipeline"
_PEER_CLIP_STRIDE = 10  # the peer would take an hour on all clips, and pads each to the same length


def build_prediction_step(
    side: str, directory: str, device: str, warmup_path: str, *paths: str
) -> Callable[[], object]:
    """Build a step that predicts `paths` with the model in `directory`, which has already predicted `warmup_path`.

    `side` is "peer", "clips" or "segments".
    """
    predict: Callable[[Sequence[str]], object]
    if side == "peer":
        from benchmarks.peers.transformers_pipeline import load_classifier

        predict = load_classifier(directory, max(LAYERS), device)
    else:
        import sser_hpc

        model = sser_hpc.load(directory, device)
        predict = model.predict if side == "clips" else lambda paths: model.predict_segments(paths[0])
    predict([warmup_path])
    return partial(predict, list(paths))


def _train_model(settings: Settings, encoder_directory: Path) -> Path:
    """Train a probe on a few clips, since speed does not depend on its weights, and return its directory."""
    output_directory = settings.work_directory / "predict-whisper"
    overrides = (
        "data={source: synthetic-studio, synthetic: {speakers: 3, takes: 1}}",
        f"features.encoder.model={encoder_directory}",
        "report.figures=false",
    )
    time_command(settings.build_launch_command("jobs/own_recordings.yaml", output_directory, *overrides))
    [model_directory] = output_directory.glob("*/*/model")
    return model_directory


def _scale_sample(sample: Sample, factor: float) -> Sample:
    return replace(sample, wall_seconds=factor * sample.wall_seconds, cpu_seconds=factor * sample.cpu_seconds)


def measure_whisper_prediction(settings: Settings) -> Iterator[Row]:
    """Compare `predict` with the pipeline on one clip, many clips and a long recording."""
    encoder_directory = write_random_encoder(settings, "whisper")
    model_directory = _train_model(settings, encoder_directory)
    clips = read_manifest("", settings.write_mixed_manifest(settings.choose_size(1000, 6))).clips
    paths = [clip.path for clip in clips]
    recording = settings.work_directory / "joined.flac"
    minutes = settings.choose_size(60, 1)
    join_clips(itertools.cycle(clips), recording, 60 * minutes)
    core_count = settings.thread_count

    def time_python(side: str, inputs: Sequence[object], repeat_count: int) -> list[Sample]:
        directory = encoder_directory if side == "peer" else model_directory
        arguments = side, directory, settings.device, paths[0], *inputs
        command = build_step_command(build_prediction_step, *arguments, core_count=core_count)
        return time_steps([command], repeat_count, warmup_step_count=0)[0]

    def time_cli(arguments: Sequence[object], repeat_count: int) -> list[Sample]:
        options = ["--csv", *(["--gpu"] if settings.device == "cuda" else [])]
        command = build_cli_command("predict", model_directory, *arguments, *options, core_count=core_count)
        return [time_command(command) for _ in range(repeat_count)]

    def build_rows(workload: str, peer: str, samples: dict[str, tuple[list[Sample], list[Sample]]]) -> Iterator[Row]:
        for interface, sides in samples.items():
            yield Row(f"Whisper-small `predict`, {workload}, {interface}", peer, settings.step_clock, *sides)

    repeat_count = settings.repeat_count
    peer_arguments = encoder_directory, max(LAYERS), settings.device, paths[0]
    peer_command = build_module_command(_PEER_MODULE, *peer_arguments, core_count=core_count)
    yield from build_rows(
        "one clip",
        _PEER,
        {
            "command": (time_cli(paths[:1], repeat_count), [time_command(peer_command) for _ in range(repeat_count)]),
            "Python": (time_python("clips", paths[:1], repeat_count), time_python("peer", paths[:1], repeat_count)),
        },
    )

    repeat_count = settings.long_repeat_count
    peer_paths = paths[::_PEER_CLIP_STRIDE]
    peer_samples = [
        _scale_sample(sample, len(paths) / len(peer_paths)) for sample in time_python("peer", peer_paths, repeat_count)
    ]
    yield from build_rows(
        f"{len(paths):,} clips",
        f"{_PEER}, loaded, scaled from {len(peer_paths)} clips",
        {
            "command": (time_cli(paths, repeat_count), peer_samples),
            "Python": (time_python("clips", paths, repeat_count), peer_samples),
        },
    )

    peer_samples = time_python("peer", [recording], repeat_count)
    yield from build_rows(
        f"segments of {minutes} minutes",
        f"{_PEER}, loaded, on windows of 30 s",
        {
            "command": (time_cli([recording, "--segments"], repeat_count), peer_samples),
            "Python": (time_python("segments", [recording], repeat_count), peer_samples),
        },
    )
