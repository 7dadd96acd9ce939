"""The output of `evaluate`."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sser_hpc.cli.score_tables import format_metrics, print_score_details
from sser_hpc.cli.summary import print_excluded_clips
from sser_hpc.cli.terminal import build_table, get_console, print_line
from sser_hpc.corpora.clips import Clip, is_unknown_speaker
from sser_hpc.inference.evaluation import Evaluation
from sser_hpc.inference.model import Model
from sser_hpc.label_types.base import Cells
from sser_hpc.report.messages import format_count
from sser_hpc.report.outcomes import OUTCOME_TYPES, ClassOutcomes, Outcomes
from sser_hpc.workspace.scores import METRICS, Scores


@dataclass(frozen=True)
class _ScoredSet:
    scores: Scores
    outcomes: Outcomes | None  # None if every clip's votes are tied


def _format_cells(model: Model, clip: Clip, prediction: np.ndarray) -> Cells:
    label_type = model.label_type
    return label_type.format_label(clip, model.classes) | label_type.format_prediction(prediction, model.classes)


def _score_clips(model: Model, clips: list[Clip], predictions: np.ndarray) -> _ScoredSet:
    label_type = model.label_type
    scores = Scores(**label_type.compute_scores(clips, predictions, model.classes))
    training_speakers = model.description["sources"].get(clips[0].corpus, {}).get("seen") or ()
    if any(map(is_unknown_speaker, {*training_speakers, *(clip.speaker for clip in clips)})):
        scores = scores.replace(speaker_overlap="unknown")
    if not scores.clips:
        return _ScoredSet(scores, None)
    rows = [_format_cells(model, clip, prediction) for clip, prediction in zip(clips, predictions, strict=True)]
    columns = {column: [str(row.get(column, "")) for row in rows] for column in rows[0]}
    clip_sums = label_type.read_clip_sums(columns, model.classes)
    is_scored = clip_sums.any(axis=(1, 2))
    outcomes = OUTCOME_TYPES[label_type.name](
        label_type,
        METRICS[model.primary_metric],
        model.classes,
        clip_sums[is_scored],
        {"speaker": np.array([clip.speaker for clip in clips])[is_scored]},
        speaker_overlap=scores.speaker_overlap,
    )
    return _ScoredSet(scores, outcomes)


def _score_test_sets(model: Model, evaluation: Evaluation) -> dict[str, _ScoredSet]:
    scored_sets = {}
    for name in sorted({clip.score_name for clip in evaluation.clips}):
        indices = [index for index, clip in enumerate(evaluation.clips) if clip.score_name == name]
        clips = [evaluation.clips[index] for index in indices]
        scored_sets[name] = _score_clips(model, clips, evaluation.probabilities[indices])
    return scored_sets


def _describe_prediction(model: Model, clip: Clip, prediction: np.ndarray) -> dict[str, Any]:
    fields = {key: getattr(clip, key) for key in ("path", "start", "end", "channel", "speaker")}
    if clip.test_set:
        fields["test_set"] = clip.test_set
    if model.label_type.has_classes:
        return fields | {"label": clip.label, "predicted": model.classes[prediction.argmax()]}
    return fields | {"label": clip.values, "predicted": dict(zip(model.classes, prediction.tolist(), strict=True))}


def _print_json(model: Model, evaluation: Evaluation, scored_sets: dict[str, _ScoredSet]) -> None:
    """Several test sets are never pooled, so their scores are under `test_sets` and not at the top level."""
    scores = {
        name: item.scores.to_json() | {"interval": item.outcomes.interval if item.outcomes else None}
        for name, item in scored_sets.items()
    }
    pairs = zip(evaluation.clips, evaluation.probabilities, strict=True)
    content = {
        "corpus": evaluation.corpus,
        "protocol": evaluation.protocol,
        "classes": model.classes,
        "unscored_classes": evaluation.unscored_classes,
        "warnings": evaluation.warnings,
        "primary_metric": model.primary_metric,
        "temperature": model.temperature,
        **(next(iter(scores.values())) if len(scores) == 1 else {"test_sets": scores}),
        "predictions": [_describe_prediction(model, *pair) for pair in pairs],
        "left_out": [asdict(clip) for clip in evaluation.left_out],
    }
    print_line(json.dumps(content))


def _print_confusion_matrix(outcomes: ClassOutcomes) -> None:
    classes = outcomes.classes
    class_mask = outcomes.confusion.any(axis=0) | outcomes.confusion.any(axis=1)
    rows = [
        [name, *outcomes.confusion[classes.index(name), class_mask].astype(int), f"{100 * recall:.1f}"]
        for name, recall in outcomes.recalls.items()
    ]
    get_console().print(build_table(["true \\ predicted", *np.array(classes)[class_mask], "recall"], rows))


def _print_scores(name: str, scores: Scores, outcomes: Outcomes | None, temperature: float | None) -> None:
    if isinstance(outcomes, ClassOutcomes):
        _print_confusion_matrix(outcomes)
    if outcomes:
        values = {key: getattr(scores, key) for key in outcomes.label_type.metric_names}
        primary_score = format_metrics({outcomes.metric.name: values.pop(outcomes.metric.name)})
        print_line(
            f"{name}: {primary_score} ({outcomes.describe_interval()}), {format_metrics(values)} "
            f"on {format_count(scores.clips, 'clip')}"
        )
    else:
        print_line(f"{name}: no clip's votes have a majority")
    if scores.ece is not None:
        calibration = "not calibrated" if temperature is None else f"temperature {temperature:.2f}"
        print_line(f"  expected calibration error {scores.ece:.3f} ({calibration})")
    print_score_details(scores, indent="  ")
    if outcomes and outcomes.unscored_classes:
        print_line(
            f"UAR and macro-F1 cover {len(outcomes.scored_classes)} of the {len(outcomes.classes)} classes: "
            f"no scored clip is labelled {', '.join(outcomes.unscored_classes)}."
        )


def print_evaluation(model: Model, evaluation: Evaluation, as_json: bool) -> None:
    """Print the scores of `model` in `evaluation`: as text or, with `as_json`, as JSON with every prediction."""
    scored_sets = _score_test_sets(model, evaluation)
    if as_json:
        _print_json(model, evaluation, scored_sets)
        return
    print_excluded_clips(evaluation.left_out, ", listed by --json")
    for name, item in scored_sets.items():
        _print_scores(name, item.scores, item.outcomes, model.temperature)
    print_line(evaluation.protocol)
    for warning in evaluation.warnings:
        print_line(f"Warning: {warning}")
