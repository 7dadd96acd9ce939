"""The `predict` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sser_hpc.cli.model_options import (
    CorpusOption,
    FoldOption,
    GpuOption,
    ModelArgument,
    SeedOption,
    VariantOption,
    load_model,
    print_excluded_clip,
)
from sser_hpc.cli.options import AllowNonSpeechOption
from sser_hpc.cli.terminal import build_table, get_console, handle_user_errors, print_diagnostic
from sser_hpc.errors import UserError
from sser_hpc.reasons import ExclusionCode
from sser_hpc.report.messages import format_count

if TYPE_CHECKING:
    from sser_hpc.corpora.clips import Clip
    from sser_hpc.inference.model import Model, Prediction

_LONG_RECORDING_SECONDS = 30


def _print_default_scaling(model: "Model", clips: Sequence["Clip"]) -> None:
    """Say which scaling those of `clips` without a corpus get, if `model` scales by corpus."""
    corpus = model.default_corpus
    recording_count = sum(not clip.corpus for clip in clips)
    if not corpus or not recording_count:
        return
    absent_classes = ", ".join(name for name in model.classes if name not in model.corpora[corpus])
    consequence = f", and so never {absent_classes}" if absent_classes else ""
    print_diagnostic(
        f"{format_count(recording_count, 'recording')} scaled as {corpus}{consequence}. "
        "--corpus chooses another corpus."
    )


def _print_predictions(predictions: list["Prediction"], model: "Model", as_csv: bool, has_spans: bool = False) -> None:
    from sser_hpc.files import format_csv
    from sser_hpc.inference.prediction_table import tabulate_predictions

    header, rows = tabulate_predictions(
        predictions, model.label_type, model.classes, for_display=not as_csv, has_spans=has_spans
    )
    if as_csv:
        typer.echo(format_csv(header, rows).replace("\r\n", "\n").encode(errors="surrogateescape"), nl=False)
    elif rows:
        get_console().print(build_table(header, rows))


def _print_timeline_hint(clip: "Clip") -> None:
    """Suggest --segments if `clip` is a whole recording that is longer than an utterance."""
    from sser_hpc.inference.timelines.sources import FileSource

    if clip.start is not None or clip.end is not None:
        return
    seconds = FileSource(Path(clip.path).absolute()).estimate_seconds() or 0.0
    if seconds > _LONG_RECORDING_SECONDS:
        print_diagnostic(
            f"This is one prediction for {seconds:.0f} s. For one for each speech segment, add --segments."
        )


def _predict_clips(model: "Model", clips: Sequence["Clip"], as_csv: bool, require_speech: bool) -> bool:
    """Print the predictions of `clips`, which come from `assign_corpora`, and return whether all are usable."""
    if warning := model.describe_shared_scaling(clips):
        print_diagnostic(warning)
    predictions = model.predict_clips(clips, require_speech)
    usable_predictions = [prediction for prediction in predictions if prediction.is_usable]
    _print_predictions(usable_predictions, model, as_csv)
    for prediction in predictions:
        if not prediction.is_usable:
            print_excluded_clip(prediction.path, prediction.reason)
    if any(prediction.reason_code == ExclusionCode.NO_SPEECH for prediction in predictions):
        print_diagnostic("To predict sounds other than speech, such as laughter, add --allow-non-speech.")
    if len(clips) == 1 and usable_predictions and require_speech:
        _print_timeline_hint(clips[0])
    return len(usable_predictions) == len(predictions)


def _predict_segments(
    model: "Model",
    clips: Sequence["Clip"],
    as_csv: bool,
    input_paths: Sequence[Path],
    output_patterns: Sequence[Path],
    split_channels: bool,
) -> bool:
    """Print or write the timelines of `clips`, which come from `assign_scaling`. Return whether all are usable."""
    from sser_hpc.cli.segments import predict_and_write_timelines
    from sser_hpc.inference.timelines.recordings import group_by_file

    if model.predictor.scales_by == "speaker":
        print_diagnostic(
            f"This model scales by speaker. Each {'channel' if split_channels else 'recording'} counts as one speaker, "
            "unless a manifest names it, so each prediction depends on that speaker's other segments."
        )
    timelines = predict_and_write_timelines(model, group_by_file(clips), input_paths, output_patterns, split_channels)
    if as_csv or not output_patterns:
        segments = [segment for timeline in timelines for segment in timeline.segments]
        _print_predictions(segments, model, as_csv, has_spans=True)
    return all(timeline.is_usable for timeline in timelines)


@handle_user_errors
def predict(
    model: ModelArgument,
    audio: Annotated[list[Path], typer.Argument(help="Files, directories or CSV manifests.", metavar="AUDIO...")],
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
    segments: Annotated[
        bool, typer.Option("--segments", help="Predict each speech segment of recordings of any length.")
    ] = False,
    split_channels: Annotated[
        bool, typer.Option("--split-channels", help="With --segments: treat each channel separately.")
    ] = False,
    output_patterns: Annotated[
        list[Path] | None,
        typer.Option(
            "--to",
            help="With --segments: write a .csv, a .txt (Audacity labels) or an .html page with playback. "
            "{name} in FILE gives a file for each recording. Repeatable.",
            metavar="FILE",
        ),
    ] = None,
    allow_non_speech: AllowNonSpeechOption = False,
    corpus: CorpusOption = None,
    fit_scaling: Annotated[bool, typer.Option("--fit-scaling", help="Fit the scaling to these recordings.")] = False,
    variant: VariantOption = None,
    seed: SeedOption = None,
    fold: FoldOption = None,
    gpu: GpuOption = False,
) -> None:
    """Predict the emotion of recordings, or of their speech segments. The exit status is 1 if any is unusable."""
    if not segments and (split_channels or output_patterns):
        raise UserError(f"{'--split-channels' if split_channels else '--to'} needs --segments.")
    if segments and allow_non_speech:
        raise UserError("--segments finds speech, so it cannot be combined with --allow-non-speech.")
    from sser_hpc.inference.recordings import collect_clips

    loaded_model = load_model(model, gpu, variant, seed, fold)
    clips = collect_clips(audio, loaded_model.corpora)
    if not corpus and not fit_scaling:
        _print_default_scaling(loaded_model, clips)
    if segments:
        from sser_hpc.inference.timelines.recordings import assign_scaling

        clips = assign_scaling(loaded_model, clips, corpus, fit_scaling)
        are_all_usable = _predict_segments(loaded_model, clips, as_csv, audio, output_patterns or [], split_channels)
    else:
        clips = loaded_model.assign_corpora(clips, corpus, fit_scaling)
        are_all_usable = _predict_clips(loaded_model, clips, as_csv, require_speech=not allow_non_speech)
    raise typer.Exit(not are_all_usable)
