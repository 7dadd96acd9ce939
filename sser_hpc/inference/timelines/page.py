"""The self-contained HTML page of timelines. `page.js` draws it from the JSON and audio that are embedded here."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile

import jinja2

from sser_hpc.errors import UserError
from sser_hpc.files import replace_atomically, strip_common_directory
from sser_hpc.inference.prediction_table import list_outputs
from sser_hpc.inference.timelines.playback import ENVELOPE_RATE, ENVELOPE_STEP_DB, encode_playback
from sser_hpc.inference.timelines.sources import TimelineProgressCallback
from sser_hpc.inference.timelines.timeline import Timeline

MAX_PAGE_HOURS = 12  # a browser holds the whole page in memory
_AUDIO_CHUNK_BYTES = 3 * 2**18
_OUTPUT_DECIMALS = 4
_SYNTHETIC_WARNING = "This model was made with synthetic data: it says nothing about real speech."


def check_page_duration(path: Path, seconds: float) -> None:
    """Raise UserError if `seconds` of audio exceed the limit of the page `path`."""
    if seconds > MAX_PAGE_HOURS * 3600:
        raise UserError(
            f"The page {path} would hold {seconds / 3600:.1f} hours of audio, and the limit is {MAX_PAGE_HOURS}. "
            "Write a page for each recording, or CSV or labels, which have no limit."
        )


def _list_display_names(timelines: Sequence[Timeline]) -> list[str]:
    """Return file names without directories, which a shared page should not reveal.

    If two are equal, return the paths below their common directory.
    """
    paths = [Path(timeline.path or "Recording") for timeline in timelines]
    names = [path.name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, strip_common_directory(paths)))


def _describe_recording(timeline: Timeline, name: str) -> dict[str, object]:
    """Return what `parseRecording` in page.js reads, apart from the envelopes."""
    segments = [
        [
            segment.start,
            segment.end,
            timeline.channels.index(segment.channel),
            None if segment.predicted is None else timeline.model.names.index(segment.predicted),
            [round(output, _OUTPUT_DECIMALS) for output in list_outputs(segment)],
        ]
        for segment in timeline.segments
    ]
    return {
        "name": name,
        "duration": timeline.duration,
        "channels": timeline.channels,
        "reason": timeline.reason,
        "segments": segments,
    }


def _iterate_audio_chunks(
    timeline: Timeline, envelopes: list[str], directory: Path, on_progress: TimelineProgressCallback | None
) -> Iterator[str]:
    """Yield the encoded audio of `timeline` as base64, after adding its base64 envelopes to `envelopes`."""
    if not timeline.duration:
        return
    with TemporaryFile(dir=directory) as file:
        envelopes += [base64.b64encode(envelope).decode() for envelope in encode_playback(timeline, file, on_progress)]
        file.seek(0)
        while chunk := file.read(_AUDIO_CHUNK_BYTES):
            yield base64.b64encode(chunk).decode()


def write_page(timelines: Sequence[Timeline], path: Path, on_progress: TimelineProgressCallback | None = None) -> None:
    """Write `timelines`, which are of one model, to the page `path`. Their recordings are decoded again."""
    check_page_duration(path, sum(timeline.duration for timeline in timelines))
    model = timelines[0].model
    names = _list_display_names(timelines)
    recordings = []
    audio_chunks = []
    for timeline, name in zip(timelines, names, strict=True):
        envelopes: list[str] = []  # filled while the template streams the audio, which precedes the JSON
        recordings.append(_describe_recording(timeline, name) | {"envelopes": envelopes})
        audio_chunks.append(_iterate_audio_chunks(timeline, envelopes, path.parent, on_progress))
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    parts = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).generate(
        title=names[0] if len(names) == 1 else f"{len(names)} recordings",
        warnings=[_SYNTHETIC_WARNING] if model.is_synthetic else [],
        audio_chunks=audio_chunks,
        data={
            "method": model.method,
            "names": model.names,
            "hasClasses": model.label_type.has_classes,
            "envelopeRate": ENVELOPE_RATE,
            "envelopeStepDb": ENVELOPE_STEP_DB,
            "recordings": recordings,
        },
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(parts)
