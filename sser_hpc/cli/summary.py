"""The terminal summary of an experiment's results."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sser_hpc.cli.score_tables import print_grid, print_scores, print_trials
from sser_hpc.cli.terminal import print_line
from sser_hpc.corpora.clips import ExcludedClip
from sser_hpc.reasons import ExclusionCode
from sser_hpc.report.messages import (
    PROTOCOL_NOTICES,
    SPEAKER_OVERLAP_NOTICES,
    SYNTHETIC_NOTICE,
    describe_selection,
    format_count,
    format_value,
)
from sser_hpc.report.privacy_total import describe_privacy_total, describe_secure_aggregation
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import (
    EnsembleResult,
    ExcludedClipRecord,
    PrivacyStatement,
    PrivacyTotal,
    Results,
    RunResult,
)

_MAX_LISTED_LINES = 8
# These are listed last, since they do not indicate a defective file.
_ROUTINE_EXCLUSIONS = (ExclusionCode.NOT_A_CLASS, ExclusionCode.DUPLICATE_FILE)


def print_excluded_clips(clips: Sequence[ExcludedClip | ExcludedClipRecord], suffix: str) -> None:
    """Print the count of the excluded `clips`, followed by the text `suffix`, and their first reasons."""
    if not clips:
        return
    distinct_count = len({(clip.path, clip.start, clip.end, clip.channel) for clip in clips})
    print_line(f"Left out: {format_count(distinct_count, 'clip')}{suffix}.")
    clip_counts = Counter((clip.corpus, clip.reason) for clip in clips)

    def describe_clip(clip: ExcludedClip | ExcludedClipRecord) -> str:
        clip_count = clip_counts[clip.corpus, clip.reason]
        return f"{clip.corpus}: {clip_count} clips: {clip.reason}" if clip_count > 3 else f"{clip.path}: {clip.reason}"

    lines = list(dict.fromkeys(map(describe_clip, sorted(clips, key=lambda clip: clip.code in _ROUTINE_EXCLUSIONS))))
    for line in lines[:_MAX_LISTED_LINES]:
        print_line(f"  {line}")
    if len(lines) > _MAX_LISTED_LINES:
        print_line(f"  and {len(lines) - _MAX_LISTED_LINES} more")


def _print_run(run: RunResult, privacy: PrivacyTotal | PrivacyStatement | None, directory: Path) -> None:
    print_scores(run.scores)
    print_scores({f"{corpus} (validation)": scores for corpus, scores in run.validation_scores.items()})
    if run.repeats:
        print_line(f"  Scores are of the averaged predictions of {format_count(len(run.repeats), 'repeat')}.")
    if privacy:
        print_line(f"  Privacy: ε = {privacy.epsilon:.3g}, δ = {privacy.delta:g}, for each {privacy.unit}")
        if text := describe_secure_aggregation(privacy):
            print_line(f"  {text}")
    if not run.scores and not (run.protocol.target or run.protocol.speakers.test):
        print_line("  No speaker was held out for testing, so there is no score.")
    elif not run.scores:
        print_line(f"  No clip has a label to score. Predictions: {directory / run.id / paths.PREDICTIONS_FILE}")


def _print_missing_classes(runs: Sequence[RunResult]) -> None:
    run_counts = Counter(
        (corpus, ", ".join(score.missing_classes))
        for run in runs
        for corpus, score in run.scores.items()
        if score.missing_classes
    )
    for (corpus, class_names), run_count in run_counts.items():
        scope = f" in {run_count} of {len(runs)} runs" if len(runs) > 1 else ""
        print_line(f"{corpus}: UAR and macro-F1 leave out {class_names}{scope}, since no scored clip has that label.")


def _print_ensembles(ensembles: Sequence[EnsembleResult], directory: Path) -> None:
    if not ensembles:
        print_line("No ensemble was built: one needs two fully trained runs or trials, and none still to finish.")
    for ensemble in ensembles:
        print_line(f"Ensemble of {ensemble.label}: {directory / ensemble.model}")
        print_scores(ensemble.scores)


def _print_failures_and_warnings(results: Results) -> None:
    labeled_messages = [(step.step, f"failed: {step.cause}") for step in results.unfinished]
    for run in results.runs:
        messages = [f"failed: {run.error}"] if run.error is not None else run.warnings
        labeled_messages += [(run.label or run.id, message) for message in messages]
    labels_by_message: dict[str, list[str]] = {}
    for label, message in dict.fromkeys(labeled_messages):
        labels_by_message.setdefault(message, []).append(label)
    for message, labels in list(labels_by_message.items())[:_MAX_LISTED_LINES]:
        suffix = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        print_line(f"{labels[0]}{suffix}: {message}")


def print_results(results: Results, directory: Path) -> None:
    """Print a summary of `results`, those of the experiment in `directory`."""
    runs = results.runs
    best = results.best_run
    print_excluded_clips(results.left_out, ", listed in results.json")
    for name, corpus in results.corpora.items():
        print_line(f"{name}: {format_count(corpus.clips, 'clip')} of {format_count(corpus.speakers, 'speaker')}")
    if results.selection and runs:
        print_trials(results)
    elif len(runs) > 1:
        print_grid(runs)
    if best:
        params = " ".join(f"{key}={format_value(value)}" for key, value in best.params.items())
        print_line(f"Winner: {best.id} ({describe_selection(results)}): {params}" if results.selection else "Result:")
        _print_run(best, results.privacy or best.privacy, directory)
    if results.ensembles is not None:
        _print_ensembles(results.ensembles, directory)
    _print_missing_classes(runs)

    if results.front is not None:
        print_line(f"The front of ε against validation {results.metric.label}: {', '.join(results.front)}")
    if results.privacy and (results.selection or len(runs) > 1):
        print_line(describe_privacy_total(results, results.privacy))

    _print_failures_and_warnings(results)
    for flag, text in PROTOCOL_NOTICES.items():
        if any(getattr(run.protocol, flag) for run in runs):
            print_line(text)
    for overlap, text in SPEAKER_OVERLAP_NOTICES.items():
        if any(scores.speaker_overlap == overlap for run in runs for scores in run.scores.values()):
            print_line(text)
    if results.synthetic:
        print_line(SYNTHETIC_NOTICE)
    if best and results.selection:
        print_line(
            f"To rerun the winner: sser-hpc launch {shlex.quote(str(directory / paths.WINNER_FILE))} "
            "'grid.seeds=[0,1,2]'"
        )
    if (best or len(results.ensembles or []) == 1) and not results.synthetic:
        print_line(f"To use the model: sser-hpc predict {shlex.quote(str(directory))} AUDIO")
    print_line(f"Results: {directory / paths.RESULTS_FILE}")
