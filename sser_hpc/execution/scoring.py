"""Scoring a run's predictions against its labels, and writing them to predictions.csv."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.interface import restrict_to_corpus_classes
from sser_hpc.workspace.predictions import SCORE_NAME_COLUMN, ClipPrediction, write_predictions
from sser_hpc.workspace.scores import Scores


def _score_clips(task: Task, clips: Sequence[Clip], predictions: np.ndarray) -> Scores:
    label_type = get_label_type(task.label_type)
    corpora = {clip.corpus for clip in clips}
    fields = label_type.compute_scores(clips, predictions, task.classes)
    if label_type.has_classes:
        absent_classes = {name for corpus in corpora for name in task.corpus_classes[corpus]}
        absent_classes -= {clip.label for clip in clips}
        fields["missing_classes"] = [name for name in task.classes if name in absent_classes]
    is_target = bool(task.target) and task.target[0].corpus in corpora
    if task.speaker_overlap != "none" and not is_target:
        fields["speaker_overlap"] = task.speaker_overlap
    return Scores(**fields)


def score_groups(
    task: Task, clips: Sequence[Clip], predictions: np.ndarray, group_names: Sequence[str]
) -> dict[str, Scores]:
    """Score the (clip_count, output_count) `predictions` of the labelled `clips` of `task`, by their `group_names`."""
    label_type = get_label_type(task.label_type)
    restricted = restrict_to_corpus_classes(task, clips, predictions.astype(float))
    indices_by_name: dict[str, list[int]] = {}
    for index, (clip, name) in enumerate(zip(clips, group_names, strict=True)):
        if label_type.is_labelled(clip):
            indices_by_name.setdefault(name, []).append(index)
    return {
        name: _score_clips(task, [clips[index] for index in indices], restricted[indices])
        for name, indices in sorted(indices_by_name.items())
    }


def score_corpora(task: Task, clips: Sequence[Clip], predictions: np.ndarray) -> dict[str, Scores]:
    """Score the `predictions` of the labelled `clips` of `task` by corpus, and within a corpus by test set."""
    corpora = {clip.score_name: clip.corpus for clip in clips}
    return {
        name: scores if name == corpora[name] else scores.replace(corpus=corpora[name])
        for name, scores in score_groups(task, clips, predictions, [clip.score_name for clip in clips]).items()
    }


def write_run_predictions(file: Path, task: Task, clips: Sequence[Clip], predictions: np.ndarray) -> None:
    """Write the (clip_count, output_count) `predictions` of the `clips` of `task` to `file`."""
    label_type = get_label_type(task.label_type)
    has_test_sets = any(clip.test_set for clip in clips)
    rows = []
    for clip, prediction in zip(clips, restrict_to_corpus_classes(task, clips, predictions.astype(float)), strict=True):
        cells = label_type.format_label(clip, task.classes) | label_type.format_prediction(prediction, task.classes)
        if has_test_sets:
            cells[SCORE_NAME_COLUMN] = clip.score_name
        rows.append(ClipPrediction(clip.path, clip.corpus, clip.speaker, clip.start, clip.end, cells, clip.metadata))
    write_predictions(file, label_type, task.classes, rows)
