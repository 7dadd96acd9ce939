"""Accuracy, memory and time of `predict --segments`, on long recordings joined from labelled clips.

python -m benchmarks.timelines accuracy MODEL CORPUS... --root DIR --work DIR [--minutes 60]
python -m benchmarks.timelines growth MODEL WORK/joined.flac --work DIR --minutes 6 60 600
"""

import argparse
import itertools
import multiprocessing
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile
from sklearn.metrics import recall_score

import sser_hpc
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.index import index_single_corpus
from sser_hpc.errors import UserError
from sser_hpc.features.audio import SAMPLE_RATE, convert_to_mono_16k, decode_audio
from sser_hpc.files import write_csv
from sser_hpc.inference.model import Model, Prediction

_PAUSE_SECONDS = (0.6, 2.1)
_NOISE_BURST_FRACTION = 0.3  # of the pauses
_NOISE_BURST_SECONDS = (0.3, 1.5)
_NOISE_BURST_RMS = (0.005, 0.05)  # log-uniform; about the range of the clips' levels
_PAUSE_NOISE_RMS = 0.001
_MIN_COVERAGE = 0.5
_CORE_ENERGY_QUANTILES = (0.05, 0.95)


@dataclass(frozen=True)
class Utterance:
    """A clip in a joined recording. Times are in seconds; the core holds the middle 90% of the clip's energy."""

    clip_path: str
    speaker: str
    label: str
    start: float
    end: float
    core_start: float
    core_end: float


@dataclass(frozen=True)
class TimelineScores:
    """How a timeline matches the utterances of its recording. Fractions and UARs are from 0 to 1."""

    utterance_count: int
    segment_count: int
    found_fraction: float
    split_count: int  # utterances with several segments
    merged_count: int  # segments that overlap the cores of several utterances
    spurious_count: int  # segments that overlap no clip
    timeline_uar: float
    clip_uar: float


def _generate_noise(seconds: float, rms: float, pole: float, rng: np.random.Generator) -> np.ndarray:
    noise = scipy.signal.lfilter([1], [1, -pole], rng.normal(size=round(seconds * SAMPLE_RATE)))
    return noise * (rms / noise.std())


def _generate_pause(rng: np.random.Generator) -> np.ndarray:
    """Return faint noise, sometimes around a loud burst of white noise, rumble or mains hum."""
    pause = _generate_noise(rng.uniform(*_PAUSE_SECONDS), _PAUSE_NOISE_RMS, 0.9, rng)
    if rng.random() >= _NOISE_BURST_FRACTION:
        return pause
    rms = np.exp(rng.uniform(*np.log(_NOISE_BURST_RMS)))
    burst = _generate_noise(rng.uniform(*_NOISE_BURST_SECONDS), rms, rng.choice([0, 0.98]), rng)
    if rng.random() < 1 / 3:
        phases = 2 * np.pi * rng.choice([50, 60]) * np.arange(len(burst)) / SAMPLE_RATE
        burst = rms * sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 8))
    return np.insert(pause, len(pause) // 2, burst)


def join_clips(clips: Iterable[Clip], path: Path, seconds: float, seed: int = 0) -> list[Utterance]:
    """Write `clips` at their own levels, with pauses between them, to `path`, until it lasts `seconds`."""
    rng = np.random.default_rng(seed)
    utterances = []
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for clip in clips:
            file.write(_generate_pause(rng))
            waveform = convert_to_mono_16k(*decode_audio(Path(clip.path), clip.start, clip.end, clip.channel))
            energy = np.cumsum(np.square(waveform - waveform.mean(), dtype=float))
            core_indices = np.searchsorted(energy, energy[-1] * np.array(_CORE_ENERGY_QUANTILES))
            times = (file.frames + np.array([0, len(waveform), *core_indices])) / SAMPLE_RATE
            utterances.append(Utterance(clip.path, clip.speaker, clip.label, *times.tolist()))
            file.write(np.clip(waveform, -1, 1))
            if file.frames >= seconds * SAMPLE_RATE:
                break
        file.write(_generate_pause(rng))
    return utterances


def _compute_overlaps(first_spans: Sequence[tuple], second_spans: Sequence[tuple]) -> np.ndarray:
    first = np.array(first_spans, float).reshape(-1, 1, 2)
    second = np.array(second_spans, float).reshape(1, -1, 2)
    return np.maximum(np.minimum(first[..., 1], second[..., 1]) - np.maximum(first[..., 0], second[..., 0]), 0)


def score_timeline(
    utterances: Sequence[Utterance], segments: Sequence[Prediction], clip_predictions: Sequence[str | None]
) -> TimelineScores:
    """Score `segments` against `utterances`, whose own clips were predicted as `clip_predictions`.

    A segment belongs only to the utterance whose core it overlaps most. An utterance is found if its segments cover
    half of its core, and gets the class of the one that covers most. One that is not found counts as an error.
    """
    spans = [(segment.start, segment.end) for segment in segments]
    cores = [(utterance.core_start, utterance.core_end) for utterance in utterances]
    overlaps = _compute_overlaps(cores, spans)
    owned_overlaps = overlaps * (np.arange(len(cores))[:, None] == overlaps.argmax(axis=0))
    is_found = owned_overlaps.sum(axis=1) >= _MIN_COVERAGE * np.diff(cores)[:, 0]
    predictions = [
        segments[row.argmax()].predicted if is_row_found else ""
        for row, is_row_found in zip(owned_overlaps, is_found, strict=True)
    ]
    labels = [utterance.label for utterance in utterances]
    clip_overlaps = _compute_overlaps([(utterance.start, utterance.end) for utterance in utterances], spans)

    def compute_uar(predicted: Sequence[str | None]) -> float:
        return float(
            recall_score(labels, [name or "" for name in predicted], labels=sorted({*labels}), average="macro")
        )

    return TimelineScores(
        len(utterances),
        len(segments),
        float(is_found.mean()),
        int((np.count_nonzero(owned_overlaps, axis=1) > 1).sum()),
        int((np.count_nonzero(overlaps, axis=0) > 1).sum()),
        int((clip_overlaps.sum(axis=0) == 0).sum()),
        compute_uar(predictions),
        compute_uar(clip_predictions),
    )


def _select_unseen_clips(model: Model, clips: Sequence[Clip]) -> list[Clip]:
    """Return those of `clips` that have a class of `model`, and a speaker id that it was not trained on."""
    seen_speakers = {name: source["seen"] for name, source in model.description["sources"].items()}
    all_seen_speakers = set(itertools.chain(*seen_speakers.values()))
    return [
        clip
        for clip in clips
        if clip.label in model.classes and clip.speaker not in seen_speakers.get(clip.corpus, all_seen_speakers)
    ]


def measure_accuracy(model: Model, clips: Sequence[Clip], directory: Path, minutes: float) -> TimelineScores:
    """Join a seeded shuffle of the unseen `clips` into `directory`/joined.flac, and score the timeline of `model`."""
    unseen_clips = _select_unseen_clips(model, clips)
    shuffled_clips = [unseen_clips[index] for index in np.random.default_rng(0).permutation(len(unseen_clips))]
    utterances = join_clips(shuffled_clips, directory / "joined.flac", 60 * minutes)
    if utterances[-1].end < 60 * minutes:
        raise UserError(f"The unseen speakers' clips fill only {utterances[-1].end / 60:.1f} of {minutes:g} minutes.")
    write_csv(directory / "utterances.csv", [field.name for field in fields(Utterance)], map(astuple, utterances))
    timeline = model.predict_segments(directory / "joined.flac")
    timeline.write(directory / "segments.csv")
    # Without their corpus, so that both sides get the same scaling and classes.
    anonymous_clips = [Clip("", utterance.clip_path, "", "") for utterance in utterances]
    clip_predictions = model.predict_clips(model.assign_corpora(anonymous_clips), require_speech=False)
    return score_timeline(utterances, timeline.segments, [prediction.predicted for prediction in clip_predictions])


def _write_repeated(recording: Path, path: Path, minutes: float) -> None:
    samples = soundfile.read(recording, dtype="int16")[0]
    sample_count = round(60 * minutes * SAMPLE_RATE)
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_16") as file:
        while file.frames < sample_count:
            file.write(samples[: sample_count - file.frames])


def _read_peak_megabytes() -> float:
    """Return this process's peak resident memory. Unlike `getrusage`, it excludes the parent's before `exec`."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e6


def _measure_outputs(model_directory: Path, path: Path) -> list[str]:
    """Predict `path`, and write a CSV file and then a page. Return table cells of the process's cost up to each."""
    model = sser_hpc.load(model_directory)
    cells = [f"{time.process_time():.1f}"]
    timeline = model.predict_segments(path)
    for suffix in ".csv", ".html":
        timeline.write(path.with_suffix(suffix))
        cells += [f"{time.process_time():.1f}", f"{_read_peak_megabytes():.0f}"]
    return [*cells, f"{path.with_suffix('.html').stat().st_size / 1e6:.1f}", str(len(timeline.segments))]


def print_growth(model_directory: Path, recording: Path, directory: Path, durations: Sequence[float]) -> None:
    """Print the cost, in a new process, of `recording` cut or repeated to each of `durations` in minutes."""
    print("| Minutes | Start-up CPU s | CSV: CPU s | Peak MB | And page: CPU s | Peak MB | Page MB | Segments |")
    for minutes in durations:
        path = directory / f"{minutes:g}-minutes.wav"
        _write_repeated(recording, path, minutes)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cells = pool.submit(_measure_outputs, model_directory, path).result()
        path.unlink()
        print(f"| {minutes:g} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurement", choices=["accuracy", "growth"])
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", nargs="+", help="Known corpora or manifests; for `growth`, one 16 kHz recording.")
    parser.add_argument("--root", type=Path, default=Path("corpora"), help="The directory of the known corpora.")
    parser.add_argument("--work", type=Path, required=True, help="The directory for the recordings.")
    parser.add_argument("--minutes", type=float, nargs="+", default=[60])
    arguments = parser.parse_args()
    directory = arguments.work.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    if arguments.measurement == "growth":
        print_growth(arguments.model.absolute(), Path(arguments.inputs[0]), directory, arguments.minutes)
        return
    clips = [clip for name in arguments.inputs for clip in index_single_corpus(name, arguments.root, directory).clips]
    print(measure_accuracy(sser_hpc.load(arguments.model), clips, directory, arguments.minutes[0]))


if __name__ == "__main__":
    main()
