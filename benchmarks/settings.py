"""The options and the audio that all rows of a benchmark run share."""

import csv
import itertools
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
import soundfile
import typer

from benchmarks.measure import Command, build_module_command
from benchmarks.table import Clock
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.known_corpora import read_layout
from sser_hpc.corpora.readers.manifest import read_manifest
from sser_hpc.corpora.speech_synthesis import PROSODY, SAMPLE_RATE, synthesize_utterance
from sser_hpc.corpora.synthetic import CLASSES, DOMAINS
from sser_hpc.features import audio

T = TypeVar("T")
RootOption = Annotated[Path | None, typer.Option(help="The directory that contains ravdess and emodb.", metavar="DIR")]


@dataclass(frozen=True)
class Settings:
    """The command-line options of a benchmark run, and its source and target corpora."""

    work_directory: Path  # deleted after the run
    corpus_root: Path | None  # None selects generated audio
    device: str
    repeat_count: int
    thread_count: int
    quick: bool

    @property
    def core_count(self) -> int:
        return len(os.sched_getaffinity(0))

    @property
    def long_repeat_count(self) -> int:
        """The number of repeats of a row that takes minutes."""
        return max(self.repeat_count // 3, 1)

    @property
    def step_clock(self) -> Clock:
        """CPU time, which varies less, unless several threads or a GPU make it meaningless."""
        return "cpu" if self.thread_count == 1 and self.device == "cpu" else "wall"

    def choose_size(self, full: T, quick: T) -> T:
        """Return `quick` under `--quick`, and otherwise `full`."""
        return quick if self.quick else full

    def build_launch_command(self, spec: str, output_directory: Path, *overrides: str, core_count: int = 1) -> Command:
        """Build the command that launches `spec` locally on `device`."""
        gpu_override = f"resources.train.gpus={int(self.device == 'cuda')}"
        arguments = spec, gpu_override, *overrides, "--backend", "local", "--out", output_directory
        return build_module_command("sser_hpc.launch", *arguments, core_count=core_count)

    @cached_property
    def source_clips(self) -> list[Clip]:
        return self._read_corpus("ravdess") if self.corpus_root else self._generate_corpus("synthetic-studio")

    @cached_property
    def target_clips(self) -> list[Clip]:
        return self._read_corpus("emodb") if self.corpus_root else self._generate_corpus("synthetic-phone")

    def _read_corpus(self, name: str) -> list[Clip]:
        clips = [clip for clip in read_layout(name, self.corpus_root).clips if clip.label in CLASSES]
        return sorted(clips, key=lambda clip: clip.path)[:: self.choose_size(1, 9)]

    def _generate_corpus(self, name: str) -> list[Clip]:
        rng = np.random.default_rng(list(name.encode()))
        clips = []
        for speaker, voice in enumerate(rng.normal(size=(self.choose_size(10, 4), 2))):
            for label, take in itertools.product(CLASSES, range(self.choose_size(8, 2))):
                # Two utterances last about 3 s, like a clip of the acted corpora.
                utterances = [synthesize_utterance(PROSODY[label], DOMAINS[name], voice, rng) for _ in range(2)]
                path = self.work_directory / f"{name}-{speaker}-{label}-{take}.wav"
                soundfile.write(path, np.concatenate(utterances), SAMPLE_RATE)
                clips.append(Clip(name, str(path), f"{name}-{speaker}", label))
        return clips

    def write_mixed_manifest(self, clip_count: int) -> Path:
        """Write a manifest of `clip_count` clips from both corpora.

        If they have too few, copies follow. The n-th copy of a clip is n samples shorter, so none is a duplicate.
        """
        originals = [*self.source_clips, *self.target_clips]
        order = np.random.default_rng(0).permutation(len(originals))
        rows = []
        for row_index in range(clip_count):
            copy_index, position = divmod(row_index, len(originals))
            clip = originals[order[position]]
            path = Path(clip.path)
            if copy_index:
                path = self.work_directory / f"copy-{row_index}{path.suffix}"
            if not path.exists():
                soundfile.write(path, *soundfile.read(clip.path, start=copy_index, dtype="int16"))
            rows.append((path, f"{clip.corpus}-{clip.speaker}", clip.label, ""))
        return write_manifest(self.work_directory / f"clips-{clip_count}.csv", rows)


def read_waveforms(manifest: Path) -> list[np.ndarray]:
    """Decode, resample and trim the clips of `manifest`, as feature extraction does."""
    return [
        audio.trim_and_level(audio.convert_to_mono_16k(*audio.decode_audio(Path(clip.path))), trim_db=35)
        for clip in read_manifest("", manifest).clips
    ]


def write_manifest(path: Path, rows: list[tuple[object, str, str, str]]) -> Path:
    """Write `rows` of (path, speaker, label, split) to `path`, and return `path`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "speaker", "label", "split"), *rows])
    return path
