"""A saved model, applied to new recordings."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from sser_hpc.cluster.machine import get_cpu_count
from sser_hpc.corpora.clips import Clip, ExcludedClip
from sser_hpc.corpora.readers.registry import find_known_name
from sser_hpc.errors import UserError
from sser_hpc.features import audio
from sser_hpc.features.extraction import compute_batch_features, extract_entries
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.speech.detection import NO_SPEECH, check_speech, contains_speech
from sser_hpc.features.store import FeatureEntry, FeatureSource
from sser_hpc.files import expand_path
from sser_hpc.inference.ensemble import predict_allowed_classes
from sser_hpc.inference.model_files import find_model, has_class_aware_scaling, read_model
from sser_hpc.inference.recordings import InMemoryFeatureStore, collect_clips, convert_array, parse_paths
from sser_hpc.label_types import get_model_label_type
from sser_hpc.label_types.calibration import apply_temperature, read_temperature
from sser_hpc.reasons import ExclusionCode
from sser_hpc.registries import LazyFunction
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.training.gpu_check import check_kernels

if TYPE_CHECKING:
    from sser_hpc.inference.export.writer import ExportResult
    from sser_hpc.inference.timelines.sources import TimelineProgressCallback
    from sser_hpc.inference.timelines.timeline import Timeline

PathLike = str | os.PathLike[str]
Recordings = PathLike | np.ndarray | torch.Tensor | Sequence[PathLike]
_BatchFunction = Callable[[Sequence[Clip], FeatureSource], np.ndarray]  # returns a row for each clip
_CPU_BATCH_SIZE = 64  # clips whose features are in memory at once, unless a scaling is fitted to all of them
_GPU_BATCH_SIZE = 512
MIN_SCALING_CLIP_COUNT = 5
# By name, so that installing the `export` extra changes no step's cache key.
_export_model = LazyFunction("sser_hpc.inference.export.writer", "export_model")
_get_thread_pools = cache(ThreadpoolController)


def _limit_blas_threads() -> AbstractContextManager:
    """Limit BLAS to one thread: after a matrix product, its threads busy-wait on the cores that torch needs."""
    return _get_thread_pools().limit(limits=1, user_api="blas")


@dataclass(frozen=True)
class Prediction:
    """The result for one recording. An unusable one has only a reason, and that of a regression only `values`."""

    path: str | None  # None for an array
    predicted: str | None
    probabilities: dict[str, float]  # of each of the model's classes; 0 for those that the clip's corpus lacks
    start: float | None = None
    end: float | None = None
    channel: int | None = None
    reason_code: ExclusionCode | None = None
    reason: str | None = None  # the message for `reason_code`
    values: dict[str, float] = field(default_factory=dict)  # of each dimension, in the units of the training labels

    @property
    def is_usable(self) -> bool:
        return self.reason_code is None


def _parse_device(name: str) -> torch.device:
    """Validate `name` before loading, since `read_model` attributes torch's errors to the model's files."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"device={name!r} is not a torch device. Use `cpu`, `cuda` or `cuda:INDEX`.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device={name!r} is unavailable: torch finds {torch.cuda.device_count()} GPUs. Use `cpu`.")
    if device.type == "cuda":
        check_kernels(device)
    return device


def _require_usable(output: np.ndarray | ExcludedClip) -> np.ndarray:
    if isinstance(output, ExcludedClip):
        message = f"{output.path}: {output.reason}" if output.path else output.reason
        if output.code == ExclusionCode.NO_SPEECH:
            message += ". To predict other sounds, such as laughter, pass require_speech=False."
        raise audio.UnusableAudioError(output.reason, output.code, message=message)
    return output


class Model:
    """The model in `directory`, which is a model's, a run's or an experiment's, loaded on `device`.

    With `force_float32`, an encoder does not use bfloat16 on hardware that has it.
    """

    def __init__(self, directory: PathLike, device: str = "cpu", *, force_float32: bool = False) -> None:
        self.directory = find_model(expand_path(directory))
        self.description, self.predictor = read_model(
            self.directory, _parse_device(device), force_float32=force_float32
        )
        self.device = device
        self.features = FeaturesConfig.model_validate(self.description["features"])
        self.label_type = get_model_label_type(self.description)
        self.primary_metric: str = self.description.get("primary_metric", self.label_type.primary_metric)
        self.classes: list[str] = self.description["classes"]  # or the dimensions of a regression
        self.corpora: dict[str, list[str]] = self.description["corpus_classes"]
        self.privacy: dict[str, Any] | None = self.description["privacy"]
        self.temperature = read_temperature(self.description)  # None unless the model is calibrated

    def __repr__(self) -> str:
        return f"<{self.description['method']} model of {', '.join(self.classes)}, from {self.directory}>"

    @property
    def default_corpus(self) -> str:
        """The corpus whose scaling other recordings get: preferably the target. Empty unless scaling is by corpus."""
        return min(self.predictor.scaled_corpora, key=lambda name: name in self.description["sources"], default="")

    def resolve_corpus_name(self, name: str) -> str:
        """Return the model's corpus that `name` spells."""
        corpus = name if name in self.corpora else find_known_name(name)
        if corpus not in self.corpora:
            raise UserError(f"This model has no corpus `{name}`. Its corpora are: {', '.join(self.corpora)}.")
        return str(corpus)

    def assign_corpora(self, clips: Sequence[Clip], corpus: str | None = None, fit_scaling: bool = False) -> list[Clip]:
        """Give each of `clips` an id and a corpus to scale by. `corpus` and `fit_scaling` are as for `predict`."""
        needs_speakers = self.predictor.scales_by == "speaker" and not has_class_aware_scaling(self.description)
        if needs_speakers and not all(clip.speaker for clip in clips):
            raise UserError(
                "This model normalises each speaker by their own clips, so every clip needs a speaker. "
                "Give a CSV manifest with the columns path and speaker."
            )
        if fit_scaling and (corpus or self.predictor.scales_by != "corpus" or len(clips) < MIN_SCALING_CLIP_COUNT):
            raise UserError(
                f"Fitting a scaling needs a model that scales by corpus, {MIN_SCALING_CLIP_COUNT} or more recordings, "
                f"and no `corpus`. This one scales by {self.predictor.scales_by}, and got {len(clips)} recording(s)."
            )
        named_corpus = self.resolve_corpus_name(corpus) if corpus else None
        default_corpus = self.default_corpus
        return [
            replace(
                clip, corpus="" if fit_scaling else named_corpus or clip.corpus or default_corpus, digest=str(index)
            )
            for index, clip in enumerate(clips)
        ]

    def describe_shared_scaling(self, clips: Sequence[Clip]) -> str | None:
        """Return a warning if several of `clips` lack a speaker, and so are scaled as one speaker."""
        if self.predictor.scales_by != "speaker" or sum(not clip.speaker for clip in clips) < 2:
            return None
        return (
            "This model scales by speaker. Recordings without one are scaled together, so each prediction depends on "
            "the others. To name speakers, give a manifest with the columns path and speaker."
        )

    def iterate_batches(self, clips: Sequence[Clip], batch_size: int) -> Iterator[list[Clip]]:
        """Yield batches of `batch_size` `clips`, but an entire corpus if its scaling is fitted to those clips."""
        groups: dict[str, list[Clip]] = {}
        independent_clips = []
        for clip in clips:
            if self.predictor.scales_by == "source" or clip.corpus in self.predictor.scaled_corpora:
                independent_clips.append(clip)
            else:
                groups.setdefault(clip.corpus, []).append(clip)
        yield from groups.values()
        independent_clips.sort(key=lambda clip: ExtractionItem.from_clip(clip).span_order)  # decode a recording once
        yield from (
            independent_clips[start : start + batch_size] for start in range(0, len(independent_clips), batch_size)
        )

    def extract(self, items: Sequence[ExtractionItem], require_speech: bool = False) -> list[FeatureEntry]:
        """Extract the features of `items`. Nothing is cached, so a file that cannot be opened is only rejected.

        With `require_speech`, so is one without speech.
        """
        with _limit_blas_threads():
            return extract_entries(
                items,
                self.features,
                self.device,
                cpu_count=get_cpu_count(),
                rejected_error_type=UserError,
                check_wave=check_speech if require_speech else None,
            )

    def extract_waveforms(self, waveforms: Sequence[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Return the named arrays of each of the trimmed and levelled `waveforms`."""
        with _limit_blas_threads():
            return compute_batch_features(waveforms, self.features, self.device)

    def _prepare_waveform(self, samples: np.ndarray, rate: int) -> np.ndarray:
        return audio.trim_and_level(audio.convert_to_mono_16k(samples, rate), self.features.trim_db)

    def extract_features(
        self, recording: PathLike | np.ndarray | torch.Tensor, rate: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the named feature arrays of the file `recording`, or of an array at `rate` Hz, without scaling.

        An unusable recording raises UserError. It need not contain speech.
        """
        samples = convert_array(recording, rate)
        if samples is not None and rate:
            return self.extract_waveforms([self._prepare_waveform(samples, rate)])[0]
        [path] = parse_paths(recording)
        _, store, excluded_clips = self.load_features([Clip("", str(expand_path(path)), "", "", digest="0")])
        if excluded_clips:
            _require_usable(excluded_clips[0])
        return store["0"]

    def load_features(
        self, clips: Sequence[Clip], require_speech: bool = False
    ) -> tuple[list[Clip], InMemoryFeatureStore, list[ExcludedClip]]:
        """Extract `clips`, and return the usable ones, their features and the excluded ones, each in order."""
        entries = self.extract([ExtractionItem.from_clip(clip) for clip in clips], require_speech)
        store = InMemoryFeatureStore({entry.id: entry.arrays for entry in entries if not entry.rejected})
        excluded_clips = [
            ExcludedClip.from_clip(clip, entry.rejected)
            for clip, entry in zip(clips, entries, strict=True)
            if entry.rejected
        ]
        return [clip for clip in clips if clip.digest in store], store, excluded_clips

    def predict_probabilities(
        self, clips: Sequence[Clip], store: FeatureSource, classes: Sequence[str] = ()
    ) -> np.ndarray:
        """Return (clip_count, class_count) for `clips` in `store`, over `classes` or each corpus's classes."""
        class_masks = [np.isin(self.classes, classes or self.corpora.get(clip.corpus, self.classes)) for clip in clips]
        outputs = predict_allowed_classes(self.predictor, self.label_type, clips, store, np.array(class_masks))
        return apply_temperature(outputs, self.temperature)

    def build_prediction(self, clip: Clip, output: np.ndarray | ExcludedClip) -> Prediction:
        """Return the prediction of `clip` from `output`: its row of `predict_probabilities`, or why it is unusable."""
        segment = clip.start, clip.end, clip.channel
        if isinstance(output, ExcludedClip):
            return Prediction(clip.path, None, {}, *segment, output.code, output.reason)
        outputs = dict(zip(self.classes, output.tolist(), strict=True))
        if not self.label_type.has_classes:
            return Prediction(clip.path or None, None, {}, *segment, values=outputs)
        return Prediction(clip.path or None, self.classes[output.argmax()], outputs, *segment)

    def _map_clips(
        self, clips: Sequence[Clip], compute: _BatchFunction, require_speech: bool
    ) -> list[np.ndarray | ExcludedClip]:
        """Return each clip's row of `compute`, or why the clip is unusable, in the order of `clips`."""
        outputs: dict[str, np.ndarray | ExcludedClip] = {}
        for batch in self.iterate_batches(clips, _CPU_BATCH_SIZE if self.device == "cpu" else _GPU_BATCH_SIZE):
            usable_clips, store, excluded_clips = self.load_features(batch, require_speech)
            outputs.update(
                zip((clip.digest for clip in batch if clip.digest not in store), excluded_clips, strict=True)
            )
            if usable_clips:
                outputs.update(zip((clip.digest for clip in usable_clips), compute(usable_clips, store), strict=True))
        return [outputs[clip.digest] for clip in clips]

    def _map_recordings(
        self,
        recordings: Recordings,
        rate: int | None,
        corpus: str | None,
        fit_scaling: bool,
        compute: _BatchFunction,
        require_speech: bool,
    ) -> tuple[list[Clip], list[np.ndarray | ExcludedClip]]:
        """Return the clips that `recordings` names, and their outputs as in `_map_clips`."""
        samples = convert_array(recordings, rate)
        if samples is not None and rate:
            clips = self.assign_corpora([Clip("", "", "", "")], corpus, fit_scaling)
            waveform = self._prepare_waveform(samples, rate)
            if require_speech and not contains_speech(waveform):
                return clips, [ExcludedClip.from_clip(clips[0], NO_SPEECH)]
            store = InMemoryFeatureStore({clips[0].digest: self.extract_waveforms([waveform])[0]})
            return clips, list(compute(clips, store))
        is_list = not isinstance(recordings, str | os.PathLike)
        clips = self.assign_corpora(
            collect_clips(parse_paths(recordings), self.corpora, allow_missing=is_list), corpus, fit_scaling
        )
        if warning := self.describe_shared_scaling(clips):
            warnings.warn(warning, stacklevel=3)  # at the call of `predict` or `embed`
        return clips, self._map_clips(clips, compute, require_speech)

    def predict_clips(self, clips: Sequence[Clip], require_speech: bool = True) -> list[Prediction]:
        """Return a prediction for each of `clips`, which come from `assign_corpora`, in their order."""
        outputs = self._map_clips(clips, self.predict_probabilities, require_speech)
        return list(map(self.build_prediction, clips, outputs))

    def predict(
        self,
        source: Recordings,
        rate: int | None = None,
        *,
        corpus: str | None = None,
        fit_scaling: bool = False,
        require_speech: bool = True,
    ) -> Prediction | list[Prediction]:
        """Predict the emotion of one recording, or of each of several in order.

        Args:
            source: An audio file or an array, which gives one prediction and raises UserError if it is unusable. Or a
                directory, a manifest or a list of paths, which gives a list with unusable recordings marked.
            rate: An array's sample rate in Hz.
            corpus: The model's corpus whose scaling and classes to use.
            fit_scaling: Whether to scale by the statistics of these recordings.
            require_speech: Whether a recording without speech is unusable, with the reason code `no_speech`.
        """
        clips, outputs = self._map_recordings(
            source, rate, corpus, fit_scaling, self.predict_probabilities, require_speech
        )
        is_array = len(clips) == 1 and not clips[0].path
        is_file = isinstance(source, str | os.PathLike) and clips[0].path == str(expand_path(Path(source)))
        if is_array or is_file:
            return self.build_prediction(clips[0], _require_usable(outputs[0]))
        return list(map(self.build_prediction, clips, outputs))

    def predict_segments(
        self,
        source: Recordings,
        rate: int | None = None,
        *,
        split_channels: bool = False,
        corpus: str | None = None,
        fit_scaling: bool = False,
        on_progress: "TimelineProgressCallback | None" = None,
    ) -> "Timeline | list[Timeline]":
        """Predict each speech segment of one recording of any length, or of each of several in order.

        Args:
            source: As for `predict`. A recording without speech gives a timeline without segments, and never raises.
            rate: An array's sample rate in Hz.
            split_channels: Whether to segment each channel separately, as its own speaker.
            corpus: The model's corpus whose scaling and classes to use.
            fit_scaling: Whether to scale by the statistics of all segments of these recordings.
            on_progress: Called with a `TimelineProgress` for every ten seconds of audio.
        """
        from sser_hpc.inference.timelines.prediction import predict_segments

        return predict_segments(self, source, rate, split_channels, corpus, fit_scaling, on_progress)

    def embed(
        self, recordings: Recordings, rate: int | None = None, *, corpus: str | None = None, fit_scaling: bool = False
    ) -> np.ndarray:
        """Return the classifier's input for each of `recordings`, in order, as float32 (recording_count, width).

        `recordings`, `rate`, `corpus` and `fit_scaling` are as for `predict`. An unusable recording raises UserError.
        One without speech is embedded, since an embedding is not an emotion.
        """
        _, outputs = self._map_recordings(
            recordings, rate, corpus, fit_scaling, self.predictor.compute_embeddings, require_speech=False
        )
        if not outputs:
            raise UserError("`recordings` is empty, so there is nothing to embed.")
        return np.stack([_require_usable(output) for output in outputs]).astype(np.float32)

    def export(self, path: PathLike, *, corpus: str | None = None) -> "ExportResult":
        """Write this model to the ONNX file `path`, with the scaling and classes of `corpus`, as in `predict`.

        It raises UserError, and writes nothing, unless onnxruntime reproduces `predict` on generated speech.
        """
        return _export_model(self.directory, expand_path(path), corpus)
