"""Converting files, directories, manifests and arrays to clips, and storing their features in memory."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.readers.layout import Take, list_audio_files
from sser_hpc.corpora.readers.manifest import is_manifest, read_manifest
from sser_hpc.corpora.readers.registry import LAYOUTS
from sser_hpc.errors import UserError
from sser_hpc.features import audio
from sser_hpc.files import expand_path, unescape_csv_cell
from sser_hpc.reasons import ExclusionCode

_MAX_CHANNEL_COUNT = 8


class InMemoryFeatureStore(dict[str, dict[str, np.ndarray]]):
    """A `FeatureSource` that maps each clip id to its arrays, by name."""

    def count_rows(self, clip_id: str, name: str) -> int:
        """Return the row count of the array `name` of `clip_id`."""
        return len(self[clip_id][name])

    def read(self, clip_id: str, name: str) -> np.ndarray:
        """Return the array `name` of `clip_id`."""
        return self[clip_id][name]


def _list_clips(path: Path, allow_missing: bool) -> Iterator[Clip]:
    if path.is_dir():
        yield from (Clip("", file, "", "") for file in list_audio_files(path))
    elif not path.exists() and not allow_missing:
        raise UserError(f"There is no file or directory {path}.")
    elif path.exists() and is_manifest(str(path)):
        yield from read_manifest(path.stem, path, required_columns=["path"]).clips
    else:
        yield Clip("", str(path), "", "")


def _infer_corpus(path: str, corpus_names: Collection[str]) -> str:
    """Return the one of `corpus_names` whose layout matches `path`, or an empty string. Its label is not used."""
    file = Path(path).absolute()
    for name in corpus_names:
        take = LAYOUTS[name].parse(str(file.with_suffix("")).lower()) if name in LAYOUTS else None
        if isinstance(take, Take) and take.label in LAYOUTS[name].classes:
            return name
        if name.startswith("synthetic-") and file.parent.name.startswith(f"{name}-"):
            return name
    return ""


def assign_corpus(clip: Clip, corpus_names: Collection[str]) -> Clip:
    """Return `clip` with its corpus set to one of `corpus_names`, or to an empty string."""
    declared_corpus = unescape_csv_cell(clip.metadata.get("corpus", clip.corpus))
    return replace(
        clip, corpus=declared_corpus if declared_corpus in corpus_names else _infer_corpus(clip.path, corpus_names)
    )


def collect_clips(paths: Iterable[Path], corpus_names: Collection[str], *, allow_missing: bool = False) -> list[Clip]:
    """Return the clips of `paths`, each with one of `corpus_names` or none. Only a manifest gives speakers.

    With `allow_missing`, a path that does not exist is a clip, which extraction then excludes.
    """
    return [
        assign_corpus(clip, corpus_names) for path in paths for clip in _list_clips(expand_path(path), allow_missing)
    ]


def parse_paths(source: Any) -> list[Path]:
    """Return the paths in `source`, which is one path or an iterable of them."""
    try:
        return [Path(source)] if isinstance(source, str | os.PathLike) else [Path(path) for path in source]
    except TypeError:
        raise UserError("Give a path, a list of paths, or one array with its rate: predict(samples, 16000).") from None


def _scale_integers(samples: np.ndarray) -> np.ndarray:
    """Map the dtype's range to [-1, 1), as for PCM in a file."""
    limits = np.iinfo(samples.dtype)
    full_scale = 2.0 ** (limits.bits - 1)
    scaled = samples / full_scale - (1 if limits.min == 0 else 0)
    if limits.bits > 16 and scaled.size and np.ptp(scaled) < audio.SILENT_PEAK:
        raise audio.UnusableAudioError(
            f"silent at the full scale of {samples.dtype}: if these are 16-bit samples, convert them to int16",
            ExclusionCode.SILENT,
        )
    return scaled


def convert_to_samples(array: np.ndarray, rate: int, max_seconds: float = audio.MAX_SECONDS) -> np.ndarray:
    """Convert `array` at `rate` Hz, with channels along either axis, to float32 (sample_count, channel_count)."""
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        raise UserError(f"Audio must be a 1-D or 2-D array of floats or integers, not {array.dtype} {array.shape}.")
    if array.ndim == 1:
        samples = array[:, None]
    elif array.shape[0] < array.shape[1]:
        samples = array.T
    else:
        samples = array
    if not 0 < samples.shape[1] <= _MAX_CHANNEL_COUNT:
        raise UserError(f"An array of shape {array.shape} is not one recording of 1 to {_MAX_CHANNEL_COUNT} channels.")
    if len(samples) > max_seconds * rate:
        raise UserError(
            f"At {rate} Hz this array is longer than {max_seconds} s. Check the rate, or use `predict_segments`."
        )
    return (samples if samples.dtype.kind == "f" else _scale_integers(samples)).astype(np.float32)


def convert_array(source: Any, rate: int | None, max_seconds: float = audio.MAX_SECONDS) -> np.ndarray | None:
    """Return `convert_to_samples` of `source` at `rate` Hz if it is a numeric array or tensor, and None otherwise."""
    if isinstance(source, torch.Tensor):
        source = (source.double() if source.is_floating_point() else source).numpy(force=True)
    if not hasattr(source, "__array__") or np.asarray(source).dtype.kind in "OU":  # those dtypes hold paths
        return None
    if not rate or rate <= 0:
        raise UserError("An array needs its sample rate: predict(samples, rate=16000).")
    return convert_to_samples(np.asarray(source), rate, max_seconds)
