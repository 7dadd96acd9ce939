"""One pass over a recording: finding its speech segments, and extracting their features in batches."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sser_hpc.corpora.clips import Clip, ExcludedClip
from sser_hpc.errors import AudioError
from sser_hpc.features import audio
from sser_hpc.features.audio.timeline import Block
from sser_hpc.features.speech.detection import NO_SPEECH
from sser_hpc.features.speech.segmenter import segment_blocks
from sser_hpc.inference.model import Model
from sser_hpc.inference.recordings import InMemoryFeatureStore
from sser_hpc.inference.timelines.recordings import Recording, list_channel_clips
from sser_hpc.inference.timelines.segment_predictors import SegmentPredictor
from sser_hpc.inference.timelines.sources import AudioSource, TimelineProgress, TimelineProgressCallback
from sser_hpc.reasons import ExclusionCode, ExclusionReason

_CPU_BATCH_SECONDS = 60  # of speech
_GPU_BATCH_SECONDS = 1200
_PROGRESS_INTERVAL_SECONDS = 10  # of audio
_Batch = list[tuple[Clip, np.ndarray]]  # segments and their trimmed waveforms


@dataclass
class SegmentedRecording:
    """The segments of one sound track, as clips whose features a `SegmentPredictor` has taken."""

    path: str | None
    source: AudioSource
    channels: list[int | None] = field(default_factory=list)
    duration: float = 0.0
    is_silent: bool = True
    speech_peak: float = 0.0
    clips: list[Clip] = field(default_factory=list)
    excluded_clips: list[tuple[Clip, ExcludedClip]] = field(default_factory=list)
    reason: ExclusionReason | None = None

    def exclude_clip(self, clip: Clip, reason: ExclusionReason) -> None:
        self.excluded_clips.append((clip, ExcludedClip.from_clip(clip, reason)))


class SegmentExtractor:
    """Segments recordings, and passes the features that `model` needs to `predictor`."""

    def __init__(
        self,
        model: Model,
        predictor: SegmentPredictor,
        split_channels: bool,
        on_progress: TimelineProgressCallback | None,
    ) -> None:
        self._model = model
        self._predictor = predictor
        self._split_channels = split_channels
        self._on_progress = on_progress
        self._segment_ids = itertools.count()

    def extract_recording(self, recording: Recording) -> SegmentedRecording:
        """Return the first sound track of `recording` that has speech, or else its first track with a reason."""
        empty_tracks = []
        try:
            for source in recording.source.iterate_tracks():
                track = SegmentedRecording(recording.path, source)
                clips = list_channel_clips(source, recording.clips) if self._split_channels else recording.clips
                for clip in clips:
                    self._extract_channel(track, clip)
                if track.clips:
                    return track
                empty_tracks.append(track)
        except AudioError as error:
            return SegmentedRecording(recording.path, recording.source, reason=error.reason)
        return replace(empty_tracks[0], reason=_explain_empty_track(empty_tracks[0]))

    def _read_blocks(self, track: SegmentedRecording, channel: int | None) -> Iterator[Block]:
        """Yield `channel` of `track`, and update the track's `duration` and `is_silent`."""
        total_seconds = track.source.estimate_seconds() if self._on_progress else None
        next_report_seconds = 0.0
        for block in track.source.iterate_blocks(channel):
            track.duration = block.end_index / block.rate
            track.is_silent = track.is_silent and np.ptp(block.samples, axis=0).max() < 2 * audio.SILENT_PEAK
            if self._on_progress and track.duration >= next_report_seconds:
                self._on_progress(TimelineProgress("predicting", track.path, channel, track.duration, total_seconds))
                next_report_seconds = track.duration + _PROGRESS_INTERVAL_SECONDS
            yield block

    def _extract_channel(self, track: SegmentedRecording, channel_clip: Clip) -> None:
        track.channels.append(channel_clip.channel)
        max_batch_seconds = _CPU_BATCH_SECONDS if self._model.device == "cpu" else _GPU_BATCH_SECONDS
        batch: _Batch = []
        batch_seconds = 0.0
        for segment in segment_blocks(self._read_blocks(track, channel_clip.channel)):
            clip = replace(channel_clip, start=segment.start, end=segment.end, digest=str(next(self._segment_ids)))
            track.speech_peak = max(track.speech_peak, float(np.abs(segment.samples).max()))
            try:
                batch.append((clip, audio.trim_and_level(segment.compute_waveform(), self._model.features.trim_db)))
            except audio.UnusableAudioError as error:
                track.exclude_clip(clip, error.reason)
            batch_seconds += segment.end - segment.start
            if batch_seconds >= max_batch_seconds:
                self._submit_batch(track, batch)
                batch = []
                batch_seconds = 0.0
        self._submit_batch(track, batch)

    def _compute_features(self, track: SegmentedRecording, batch: _Batch) -> dict[str, dict[str, np.ndarray]]:
        """Return the arrays of `batch` by digest. A segment that the extractor rejects is excluded from `track`."""
        try:
            arrays = self._model.extract_waveforms([waveform for _, waveform in batch])
        except audio.UnusableAudioError as error:
            if len(batch) > 1:
                return {key: value for item in batch for key, value in self._compute_features(track, [item]).items()}
            track.exclude_clip(batch[0][0], error.reason)
            return {}
        return dict(zip((clip.digest for clip, _ in batch), arrays, strict=True))

    def _submit_batch(self, track: SegmentedRecording, batch: _Batch) -> None:
        store = InMemoryFeatureStore(self._compute_features(track, batch) if batch else {})
        clips = [clip for clip, _ in batch if clip.digest in store]
        if clips:
            self._predictor.add_batch(clips, store)
            track.clips += clips


def _explain_empty_track(track: SegmentedRecording) -> ExclusionReason:
    if track.excluded_clips:
        excluded_clip = track.excluded_clips[0][1]
        return ExclusionReason(excluded_clip.code, excluded_clip.reason)
    if track.is_silent:
        return ExclusionReason(ExclusionCode.SILENT, "silent")
    return NO_SPEECH
