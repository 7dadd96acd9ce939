"""The recordings to segment, with the corpus and speaker by which each is scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import UserError
from sser_hpc.inference.model import Model
from sser_hpc.inference.timelines.sources import AudioSource, FileSource


@dataclass(frozen=True)
class Recording:
    """A `source`, and a clip without a span for each listed channel of it, or for their mix."""

    source: AudioSource
    clips: list[Clip]

    @property
    def path(self) -> str | None:
        return self.clips[0].path or None


def assign_scaling(model: Model, clips: Sequence[Clip], corpus: str | None, fit_scaling: bool) -> list[Clip]:
    """Give each of `clips` the corpus by which `model` scales it. The arguments are as for `Model.predict`.

    A clip without a speaker gets its path as one.
    """
    if fit_scaling and (corpus or model.predictor.scales_by != "corpus"):
        raise UserError(
            "Fitting a scaling needs a model that scales by corpus, and no `corpus`. "
            f"This one scales by {model.predictor.scales_by}."
        )
    clips = model.assign_corpora([replace(clip, speaker=clip.speaker or f"\n{clip.path}") for clip in clips], corpus)
    return [replace(clip, corpus="") for clip in clips] if fit_scaling else clips


def group_by_file(clips: Sequence[Clip]) -> list[Recording]:
    """Return a recording for each distinct path of `clips`. A manifest may list channels, but no spans."""
    clips_by_path: dict[str, dict[int | None, Clip]] = {}
    for clip in clips:
        if clip.start is not None or clip.end is not None:
            raise UserError(
                f"{clip.location} has `start` or `end`, so it is already a segment. "
                "Predict this manifest without --segments, or give its recordings."
            )
        clip_by_channel = clips_by_path.setdefault(clip.path, {})
        clip_by_channel.setdefault(clip.channel, clip)
        if None in clip_by_channel and len(clip_by_channel) > 1:
            raise UserError(f"{clip.path} is listed both with and without a `channel`. Keep one of the two.")
    return [
        Recording(FileSource(Path(path).absolute()), list(clip_by_channel.values()))
        for path, clip_by_channel in clips_by_path.items()
    ]


def list_channel_clips(source: AudioSource, clips: list[Clip]) -> list[Clip]:
    """Return a clip for each channel of `source`, each with its own speaker, unless `clips` already have channels."""
    if clips[0].channel is not None:
        return clips
    channel_count = next(source.iterate_blocks()).samples.shape[1]
    return [
        replace(clips[0], channel=channel, speaker=f"{clips[0].speaker}\n{channel}") for channel in range(channel_count)
    ]
