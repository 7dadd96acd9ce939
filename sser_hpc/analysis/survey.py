"""Decoding a corpus as extraction would, without storing anything."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from sser_hpc.cluster.machine import get_cpu_count
from sser_hpc.corpora.clips import Clip, Corpus, ExcludedClip
from sser_hpc.corpora.screening import ExtractionIndex, screen_clips
from sser_hpc.features import audio
from sser_hpc.features.extraction import load_waveform
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.speech.detection import contains_speech
from sser_hpc.reasons import ExclusionReason
from sser_hpc.spec.features import FeaturesConfig

_MAX_WORKER_COUNT = 8  # this often runs on a login node


@dataclass(frozen=True)
class CorpusSurvey:
    """The usable and the excluded clips of a decoded corpus."""

    clips: list[Clip]
    seconds: list[float]  # the trimmed duration of each clip
    left_out: list[ExcludedClip]
    warnings: list[str]
    corpus: Corpus
    non_speech_clips: list[Clip]  # those of `clips` that `predict` refuses; empty unless they were checked


class _Measurement(NamedTuple):
    audio_hash: str
    seconds: float  # after trimming
    lacks_speech: bool


def create_decoding_pool(task_count: int) -> ProcessPoolExecutor:
    """Return a pool of processes for `task_count` tasks."""
    worker_count = max(min(get_cpu_count(), _MAX_WORKER_COUNT, task_count), 1)
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"))


def load_clip_waveform(clip: Clip) -> np.ndarray:
    """Return the trimmed and levelled waveform of `clip`."""
    return load_waveform(ExtractionItem.from_clip(clip), FeaturesConfig())[1]


def _measure_clip(clip: Clip, detect_speech: bool) -> _Measurement | ExclusionReason:
    try:
        audio_hash, waveform = load_waveform(ExtractionItem.from_clip(clip), FeaturesConfig())
    except audio.UnusableAudioError as error:
        return error.reason
    return _Measurement(audio_hash, len(waveform) / audio.SAMPLE_RATE, detect_speech and not contains_speech(waveform))


def survey_corpus(corpus: Corpus, detect_speech: bool = False) -> CorpusSurvey:
    """Decode every clip of `corpus`, and return the usable ones with their durations, and the excluded ones.

    With `detect_speech`, the usable clips without speech are listed too.
    """
    measurements, rejections = {}, {}
    ordered_clips = sorted(corpus.clips, key=lambda clip: ExtractionItem.from_clip(clip).span_order)
    with create_decoding_pool(len(ordered_clips)) as pool:
        results = pool.map(partial(_measure_clip, detect_speech=detect_speech), ordered_clips, chunksize=64)
        for clip, result in zip(ordered_clips, results, strict=True):
            if isinstance(result, ExclusionReason):
                rejections[clip.digest] = result
            else:
                measurements[clip.digest] = result
    audio_hashes = {digest: measurement.audio_hash for digest, measurement in measurements.items()}
    clips, excluded_clips = screen_clips(corpus.clips, ExtractionIndex(audio_hashes, rejections))
    return CorpusSurvey(
        clips,
        [measurements[clip.digest].seconds for clip in clips],
        corpus.left_out + excluded_clips,
        corpus.warnings,
        corpus,
        [clip for clip in clips if measurements[clip.digest].lacks_speech],
    )
