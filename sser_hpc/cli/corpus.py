"""The commands `corpus download`, `corpus check`, `corpus segment` and `corpus embedding`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sser_hpc.cli.model_options import print_excluded_clip
from sser_hpc.cli.options import AllowNonSpeechOption, RootOption
from sser_hpc.cli.terminal import build_table, get_console, handle_user_errors, print_line
from sser_hpc.errors import UserError
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY
from sser_hpc.report.messages import format_count
from sser_hpc.workspace import paths

if TYPE_CHECKING:
    from sser_hpc.analysis.survey import CorpusSurvey
    from sser_hpc.corpora.clips import Clip

corpus = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Download, inspect or segment a corpus.")

CorpusArgument = Annotated[str, typer.Argument(help="A known name, a table or a directory.", metavar="CORPUS")]
_EMBEDDING_SAMPLE_COUNT = 8000
_DEFAULT_MANIFEST = Path("segments.csv")
_UNKNOWN_SPEAKER = "(unknown)"


@corpus.command()
@handle_user_errors
def download(
    name: Annotated[str, typer.Argument(help="emodb or ravdess. The others print instructions.")],
    root: RootOption = None,
    url: Annotated[str | None, typer.Option(help="A mirror of the same archive.")] = None,
) -> None:
    """Download a corpus, check its checksum and unpack it."""
    from sser_hpc.corpora import downloads
    from sser_hpc.corpora.known_corpora import read_layout
    from sser_hpc.corpora.readers.registry import find_known_name
    from sser_hpc.spec.data import DEFAULT_CORPORA_DIRECTORY, resolve_corpora_root

    name = find_known_name(name) or name
    root = resolve_corpora_root(root) or DEFAULT_CORPORA_DIRECTORY.resolve()
    source = downloads.get_download_source(name, root)
    directory = root / name
    print_line(source.notice)
    if directory.exists() and any(directory.iterdir()):
        print_line(f"{directory} already exists, so nothing was downloaded.")
    else:
        downloads.download_corpus(url or source.url, source.checksum, directory)
    clip_count_text = format_count(len(read_layout(name, root).clips), "clip")
    print_line(f"{directory} has {clip_count_text}. Use them with {shlex.quote(f'data.root={root}')}")


def _load_survey(
    reference: str, root: Path | None, overrides: Sequence[str] = (), detect_speech: bool = False
) -> "CorpusSurvey":
    from sser_hpc.analysis.survey import survey_corpus
    from sser_hpc.corpora.index import index_single_corpus
    from sser_hpc.corpora.labelling import LABEL_DIMENSION, has_continuous_labels, select_dimensions
    from sser_hpc.spec.loader import parse_overrides

    options = parse_overrides(overrides)
    data_options = options.pop("data", {})
    if options or not isinstance(data_options, dict):
        raise UserError("Only keys of the `data` section apply to a corpus, as in data.columns.path=file_id.")
    root = data_options.pop("root", root)
    cache_directory = DEFAULT_OUTPUT_DIRECTORY / paths.CACHE_DIRECTORY
    indexed_corpus = index_single_corpus(reference, root, cache_directory, **data_options)
    if indexed_corpus.origin == "synthetic":
        raise UserError(f"`{reference}` is generated when an experiment needs it, so there are no files to inspect.")
    if has_continuous_labels(indexed_corpus):
        indexed_corpus = select_dimensions(indexed_corpus, [LABEL_DIMENSION])
    survey = survey_corpus(indexed_corpus, detect_speech)
    if not survey.clips:
        raise UserError(f"`{reference}` has no usable clip. {survey.left_out[-1].path}: {survey.left_out[-1].reason}.")
    return survey


def _print_clip_counts(speakers: list[str], labels: list[str]) -> None:
    """Print the clip counts by speaker and label. `speakers` and `labels` have one item per clip."""
    cell_counts = Counter(zip(speakers, labels, strict=True))
    label_counts = Counter(labels)
    columns = sorted(label_counts)
    rows = [
        [speaker, *(cell_counts[speaker, label] for label in columns), clip_count]
        for speaker, clip_count in sorted(Counter(speakers).items())
    ]
    rows.append(["all", *(label_counts[label] for label in columns), len(labels)])
    get_console().print(build_table(["speaker", *(label or "(no label)" for label in columns), "all"], rows))


def _describe_label(clip: "Clip") -> str:
    return clip.label or ("(no majority)" if clip.votes else "")


def _print_labels_and_splits(survey: "CorpusSurvey") -> None:
    """Print the votes, dimensions, splits and folds of `survey`, where it has them."""
    from sser_hpc.corpora.labelling import list_dimensions

    clips = survey.clips
    if rated_count := sum(bool(clip.votes) for clip in clips):
        print_line(f"Votes: {format_count(rated_count, 'clip')}.")
    if dimensions := list_dimensions(survey.corpus):
        print_line(f"Dimensions: {', '.join(dimensions)}.")
    split_counts = Counter(clip.test_set or clip.split for clip in clips if clip.split)
    if split_counts:
        print_line(f"Splits: {', '.join(f'{name} {count:,}' for name, count in sorted(split_counts.items()))}.")
    if survey.corpus.fold_columns:
        print_line(f"Published folds: {len(survey.corpus.fold_columns)}.")


def _print_non_speech_clips(clips: Sequence["Clip"]) -> None:
    from sser_hpc.features.speech.detection import NO_SPEECH

    if not clips:
        return
    print_line(
        f"Without speech: {len(clips):,} of the usable clips. `predict` refuses them, but training and `evaluate` use "
        "them unless you remove them."
    )
    for clip in clips:
        span = f", from {clip.start} s" if clip.start is not None else ""
        channel = f", channel {clip.channel}" if clip.channel is not None else ""
        print_line(f"  {clip.path}{span}{channel}: {NO_SPEECH}")


@corpus.command()
@handle_user_errors
def check(
    reference: CorpusArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Such as data.columns.path=file_id.", metavar="[KEY=VALUE]...")
    ] = None,
    root: RootOption = None,
    allow_non_speech: AllowNonSpeechOption = False,
) -> None:
    """Decode every clip, and summarise speakers, classes, durations, rejected clips and those without speech."""
    from statistics import median

    from sser_hpc.corpora.clips import is_unknown_speaker
    from sser_hpc.corpora.task_warnings import describe_small_classes

    survey = _load_survey(reference, root, overrides or (), detect_speech=not allow_non_speech)
    clips = survey.clips
    print_line(f"Reader: {survey.corpus.reader}")
    seconds = survey.seconds
    speakers = [_UNKNOWN_SPEAKER if is_unknown_speaker(clip.speaker) else clip.speaker for clip in clips]
    speaker_count = len(set(speakers) - {_UNKNOWN_SPEAKER})
    _print_clip_counts(speakers, [_describe_label(clip) for clip in clips])
    _print_labels_and_splits(survey)
    print_line(
        f"{format_count(len(clips), 'usable clip')} of {format_count(speaker_count, 'speaker')}, "
        f"{sum(seconds) / 60:.1f} minutes."
    )
    print_line(
        f"Trimmed clips last from {min(seconds):.1f} to {max(seconds):.1f} s, with a median of {median(seconds):.1f}."
    )
    print_line(f"Left out: {format_count(len(survey.left_out), 'clip')}.")
    for excluded_clip in survey.left_out:
        print_line(f"  {excluded_clip.path}: {excluded_clip.reason}")
    _print_non_speech_clips(survey.non_speech_clips)
    for warning in (*survey.warnings, *describe_small_classes(clips)):
        print_line(f"Warning: {warning}")
    if survey.corpus.has_official_split:
        return
    if unknown_count := speakers.count(_UNKNOWN_SPEAKER):
        print_line(f"Warning: training leaves out {format_count(unknown_count, 'clip')} whose speaker is unknown.")
    if not speaker_count:
        print_line(
            "Name the speakers in a `speaker` column. Without such a column, set data.speaker_pattern to a regular "
            "expression that finds the speaker in a path."
        )
    elif speaker_count < 3:
        print_line("Training, validation and test need a speaker each, so this corpus is too small to be used alone.")


@corpus.command()
@handle_user_errors
def segment(
    audio: Annotated[list[Path], typer.Argument(help="Files or directories, of any length.", metavar="AUDIO...")],
    manifest_path: Annotated[
        Path, typer.Option("--to", help="The CSV manifest to write. It must not exist.", metavar="FILE")
    ] = _DEFAULT_MANIFEST,
    split_channels: Annotated[bool, typer.Option("--split-channels", help="Treat each channel separately.")] = False,
    max_seconds: Annotated[
        float | None, typer.Option(help="Split longer speech at its quietest point. Default: 10.", metavar="SECONDS")
    ] = None,
) -> None:
    """List the speech segments of long recordings in a manifest. The exit status is 1 if any recording has none."""
    from sser_hpc.analysis.segmentation import segment_recordings, write_segment_manifest
    from sser_hpc.features.speech.segmenter import DEFAULT_MAX_SECONDS
    from sser_hpc.files import expand_path

    manifest_path = expand_path(manifest_path)
    max_seconds = DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds
    recordings = []
    for recording in segment_recordings(audio, manifest_path, split_channels, max_seconds):
        recordings.append(recording)
        if recording.reason:
            print_excluded_clip(str(recording.path), recording.reason.text)
        else:
            print_line(f"{recording.path}: {format_count(len(recording.spans), 'segment')}")
    write_segment_manifest(manifest_path, recordings)
    seconds = [span.end - span.start for recording in recordings for span in recording.spans]
    print_line(f"Wrote {manifest_path}: {format_count(len(seconds), 'segment')}, {sum(seconds) / 60:.1f} minutes.")
    print_line("To train on them, fill in its speaker and label columns.")
    raise typer.Exit(any(recording.reason for recording in recordings))


@corpus.command()
@handle_user_errors
def embedding(
    reference: CorpusArgument,
    root: RootOption = None,
    clip_count: Annotated[int, typer.Option("--clips", help="Clips to sample.", min=1)] = 30,
) -> None:
    """Estimate the phase-space delay τ and dimension d. For a private run, use a public corpus."""
    from statistics import median

    from sser_hpc.analysis.survey import load_clip_waveform
    from sser_hpc.features.fedemonet.embedding import estimate_delay, estimate_dimension

    waveforms = [load_clip_waveform(clip) for clip in _load_survey(reference, root).clips[:clip_count]]
    delay = round(median(map(estimate_delay, waveforms)))
    print_line(f"The first minimum of mutual information has a median of {delay} samples: features.delay={delay}")
    dimension_counts: Counter[str] = Counter()
    for waveform in waveforms:
        start = max(0, (len(waveform) - _EMBEDDING_SAMPLE_COUNT) // 2)
        dimension = estimate_dimension(waveform[start : start + _EMBEDDING_SAMPLE_COUNT], delay, tolerance=0.1)
        dimension_counts[str(dimension or "over 6")] += 1
    print_line("The least d with under 10% false nearest neighbours (the `fedemonet` features always use 3):")
    get_console().print(build_table(["d", "clips"], sorted(dimension_counts.items())))
