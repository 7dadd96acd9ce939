"""Selecting the held-out predictions that a run's temperature is fitted to."""

import numpy as np

from sser_hpc.corpora.task import Task
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.interface import TrainingResult, restrict_to_corpus_classes
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace.predictions import get_row_key
from sser_hpc.workspace.uncalibrated import UncalibratedOutputs


def _allows_calibration(spec: Spec, task: Task) -> bool:
    """A temperature would release private labels without noise, and change the scores against listeners' votes."""
    has_votes = any(clip.votes for clip in (*task.train, *task.validation, *task.test, *task.target))
    return get_label_type(task.label_type).has_classes and not spec.privacy and not has_votes


def collect_uncalibrated_outputs(spec: Spec, task: Task, result: TrainingResult) -> UncalibratedOutputs | None:
    """Return the outputs in `result`, of a run of `spec` on `task`, or None if that run cannot be calibrated."""
    fit_clips = list(task.validation)
    fit_arrays = [result.probabilities["validation"]]
    if result.cross_validated_probabilities is not None:
        fit_clips += task.train
        fit_arrays.append(result.cross_validated_probabilities)
    if not fit_clips or not _allows_calibration(spec, task):
        return None
    scored_clips = task.test + task.target
    predictions = np.concatenate([result.probabilities["test"], result.probabilities["target"]], dtype=float)
    row_order = sorted(range(len(scored_clips)), key=lambda index: get_row_key(scored_clips[index]))
    return UncalibratedOutputs(
        predictions=restrict_to_corpus_classes(task, scored_clips, predictions)[row_order],
        fit_digests=np.array([clip.digest for clip in fit_clips], dtype=bytes),
        fit_probabilities=restrict_to_corpus_classes(task, fit_clips, np.concatenate(fit_arrays, dtype=float)),
        fit_labels=np.array([task.classes.index(clip.label) for clip in fit_clips]),
    )
