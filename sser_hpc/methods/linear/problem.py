"""The inputs of a linear method, and the run that fits a head to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sser_hpc.corpora.task import Task
from sser_hpc.features.items import get_degraded_entry_id
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.interface import (
    Progress,
    TrainingContext,
    TrainingGenerator,
    TrainingResult,
    predict_held_out_clips,
)
from sser_hpc.methods.linear.predictor import DEGRADED_SUFFIX, LinearPredictor, VectorReader
from sser_hpc.reasons import RunWarning
from sser_hpc.training import ridge
from sser_hpc.training.class_reference import can_hold_out_speakers, index_held_out_groups
from sser_hpc.training.scaling import GroupScaling


def _add_degraded_copies(task: Task, copy_count: int) -> Task:
    """Add `copy_count` copies of each training clip. Their distribution differs, so they are scaled as a new corpus."""
    degraded_clips = [
        replace(clip, corpus=clip.corpus + DEGRADED_SUFFIX, digest=get_degraded_entry_id(clip, copy_index))
        for copy_index in range(1, copy_count + 1)
        for clip in task.train
    ]
    return replace(task, train=task.train + degraded_clips)


@dataclass(frozen=True)
class LinearProblem:
    """The scaled source vectors of a run, with any degraded copies, and what is needed to fit them."""

    context: TrainingContext
    reader: VectorReader
    source: np.ndarray
    targets: np.ndarray  # (row_count, output_count): class distributions, or values under regression

    @property
    def labels(self) -> np.ndarray:
        """The index of each row's most probable class."""
        return self.targets.argmax(axis=1)

    def read_target(self) -> np.ndarray:
        return self.reader.read_scaled_vectors(self.context.task.target, self.context.store)

    def fit_head(self, rows: np.ndarray) -> ridge.LinearHead:
        """Fit a ridge model to `rows`, one for each row of `source`. A clip and its copies weigh as one."""
        config = self.context.spec.probe
        task = self.context.task
        penalty = config.penalty * (1 + config.copies)
        group_indices = np.tile(index_held_out_groups(task.train), 1 + config.copies)
        if task.label_type == "regression":
            return ridge.fit_regression_head(rows, self.targets, group_indices, penalty)
        if self.targets.max(axis=1).min() < 1:
            return ridge.fit_vote_head(rows, self.targets, penalty, config.vote_exponent)
        if config.discriminant:
            return ridge.fit_discriminant_head(rows, self.labels, len(task.classes), group_indices, penalty)
        return ridge.fit_head(rows, self.labels, len(task.classes), penalty, group_indices)

    def create_predictor(self, head: ridge.LinearHead) -> LinearPredictor:
        """Return the model that applies `head` to vectors scaled like `source`."""
        return LinearPredictor(self.reader, head, get_label_type(self.context.task.label_type))


Solution = tuple[ridge.LinearHead, list[RunWarning]]  # with any warnings


def build_problem(context: TrainingContext) -> LinearProblem:
    """Read and scale the training clips of `context`, as its `probe` section specifies."""
    spec = context.spec
    scaling = GroupScaling.from_features(spec.scaling, spec.features, is_class_aware=spec.probe.class_aware_scaling)
    reader = VectorReader(spec.features, spec.probe.deviation_weight, scaling)
    task = _add_degraded_copies(context.task, spec.probe.copies)
    reader = replace(reader, scaling=scaling.fit_task(task, partial(reader.read, context.store)))
    targets = get_label_type(task.label_type).encode_targets(task.train, task.classes)
    return LinearProblem(context, reader, reader.read_scaled_vectors(task.train, context.store), targets)


def fit_probe(context: TrainingContext) -> LinearPredictor:
    """Return the probe of `context`."""
    problem = build_problem(context)
    return problem.create_predictor(problem.fit_head(problem.source))


def _get_cross_validated_probabilities(task: Task, head: ridge.LinearHead) -> np.ndarray | None:
    """Return those of the training clips of `task`, without their degraded copies, if `head` held out speakers."""
    if head.held_out_logits is None or not can_hold_out_speakers(task.train):
        return None
    return get_label_type(task.label_type).apply_array_activation(head.held_out_logits[: len(task.train)])


def train_linear_model(context: TrainingContext, solve: Callable[[LinearProblem], Solution]) -> TrainingGenerator:
    """Run `context` with the head that `solve` returns for its problem."""
    problem = build_problem(context)
    head, warnings = solve(problem)
    predictor = problem.create_predictor(head)
    probabilities = predict_held_out_clips(predictor, context)
    yield Progress(1, 1, {}, probabilities)
    return TrainingResult(
        probabilities,
        predictor.to_tensors(),
        predictor.describe(),
        warnings=warnings,
        cross_validated_probabilities=_get_cross_validated_probabilities(context.task, head),
    )
