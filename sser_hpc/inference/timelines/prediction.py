"""Predicting the speech segments of recordings of any length."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import AudioError
from sser_hpc.files import expand_path
from sser_hpc.inference.model import MIN_SCALING_CLIP_COUNT, Model, Recordings
from sser_hpc.inference.model_files import has_class_aware_scaling
from sser_hpc.inference.recordings import collect_clips, convert_array, parse_paths
from sser_hpc.inference.timelines.extraction import SegmentedRecording, SegmentExtractor
from sser_hpc.inference.timelines.recordings import Recording, assign_scaling, group_by_file
from sser_hpc.inference.timelines.segment_predictors import open_segment_predictor
from sser_hpc.inference.timelines.sources import ArraySource, TimelineProgressCallback
from sser_hpc.inference.timelines.timeline import ModelSummary, Timeline
from sser_hpc.reasons import ExclusionCode, ExclusionReason

_NO_SEGMENT_CODES = (ExclusionCode.NO_SPEECH, ExclusionCode.SILENT)


def _fits_scaling(model: Model, clip: Clip) -> bool:
    return model.predictor.scales_by != "source" and clip.corpus not in model.predictor.scaled_corpora


def _group_by_scaling(model: Model, recordings: Sequence[Recording]) -> list[list[int]]:
    """Return the indices of `recordings`, grouped so that those that share a fitted scaling are together."""
    groups: list[list[int]] = []
    group_by_key: dict[tuple[str, str], list[int]] = {}
    by_speaker = model.predictor.scales_by == "speaker"
    for index, recording in enumerate(recordings):
        fitted_clips = [clip for clip in recording.clips if _fits_scaling(model, clip)]
        keys = [(clip.corpus, clip.speaker if by_speaker else "") for clip in fitted_clips]
        group = [index]
        for key in keys:
            if (other_group := group_by_key.get(key, group)) is not group:  # a call may join two speakers' groups
                group += other_group
                other_group.clear()
                group_by_key = {name: group if value is other_group else value for name, value in group_by_key.items()}
            group_by_key[key] = group
        groups.append(group)
    return [sorted(group) for group in groups if group]


def _reject_small_group(model: Model, tracks: list[SegmentedRecording]) -> list[SegmentedRecording]:
    """Return `tracks`, as unusable if they have too few segments for `model` to fit its scaling to."""
    segment_count = sum(len(track.clips) for track in tracks)
    is_class_aware_by_speaker = model.predictor.scales_by == "speaker" and has_class_aware_scaling(model.description)
    if segment_count >= MIN_SCALING_CLIP_COUNT or is_class_aware_by_speaker:
        return tracks
    reason = ExclusionReason(
        ExclusionCode.TOO_SHORT,
        f"fitting a scaling by {model.predictor.scales_by} needs {MIN_SCALING_CLIP_COUNT} or more speech segments, "
        f"and it has {segment_count}",
    )
    return [replace(track, clips=[], reason=track.reason or reason) for track in tracks]


def _build_timeline(model: Model, track: SegmentedRecording, outputs: dict[str, np.ndarray]) -> Timeline:
    clips = sorted(track.clips, key=lambda clip: clip.start or 0.0)
    return Timeline(
        track.path,
        track.duration,
        track.channels,
        [model.build_prediction(clip, outputs[clip.digest]) for clip in clips],
        [model.build_prediction(clip, excluded_clip) for clip, excluded_clip in track.excluded_clips],
        track.source,
        track.speech_peak,
        ModelSummary(model.description["method"], model.classes, model.label_type, model.description["synthetic"]),
        track.reason.code if track.reason else None,
        track.reason.text if track.reason else None,
    )


def _predict_group(
    model: Model, recordings: Sequence[Recording], split_channels: bool, on_progress: TimelineProgressCallback | None
) -> list[Timeline]:
    fits_scaling = any(_fits_scaling(model, clip) for clip in recordings[0].clips)
    with open_segment_predictor(model, fits_scaling=fits_scaling) as predictor:
        extractor = SegmentExtractor(model, predictor, split_channels, on_progress)
        tracks = [extractor.extract_recording(recording) for recording in recordings]
        if fits_scaling:
            tracks = _reject_small_group(model, tracks)
        outputs = predictor.compute_outputs([clip for track in tracks for clip in track.clips])
    return [_build_timeline(model, track, outputs) for track in tracks]


def iterate_timelines(
    model: Model,
    recordings: Sequence[Recording],
    *,
    split_channels: bool = False,
    on_progress: TimelineProgressCallback | None = None,
) -> Iterator[Timeline]:
    """Yield the timeline of each of `recordings` in order, as soon as it and those before it are complete."""
    completed: dict[int, Timeline] = {}
    next_index = 0
    for indices in _group_by_scaling(model, recordings):
        timelines = _predict_group(model, [recordings[index] for index in indices], split_channels, on_progress)
        completed.update(zip(indices, timelines, strict=True))
        while next_index in completed:
            yield completed.pop(next_index)
            next_index += 1


def predict_segments(
    model: Model,
    source: Recordings,
    rate: int | None,
    split_channels: bool,
    corpus: str | None,
    fit_scaling: bool,
    on_progress: TimelineProgressCallback | None,
) -> Timeline | list[Timeline]:
    """Implement `Model.predict_segments`, which documents the arguments."""
    samples = convert_array(source, rate, max_seconds=math.inf)
    if samples is not None and rate:
        clips = assign_scaling(model, [Clip("", "", "", "")], corpus, fit_scaling)
        recordings = [Recording(ArraySource(samples, round(rate)), clips)]
        is_single = True
    else:
        is_list = not isinstance(source, str | os.PathLike)
        paths = parse_paths(source)
        clips = collect_clips(paths, model.corpora, allow_missing=is_list)
        recordings = group_by_file(assign_scaling(model, clips, corpus, fit_scaling))
        is_single = not is_list and Path(clips[0].path) == expand_path(paths[0])
    timelines = list(iterate_timelines(model, recordings, split_channels=split_channels, on_progress=on_progress))
    if not is_single:
        return timelines
    [timeline] = timelines
    if timeline.reason_code and timeline.reason_code not in _NO_SEGMENT_CODES:
        message = f"{timeline.path or 'The array'}: {timeline.reason}"
        raise AudioError(str(timeline.reason), timeline.reason_code, message=message)
    return timeline
