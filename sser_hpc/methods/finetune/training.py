"""Fine-tuning: fit the probe, train the encoder's upper layers under it, and choose the final model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.features.items import get_degraded_entry_id
from sser_hpc.features.store import FeatureSource, FeatureStore
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.finetune.predictor import MEMBER_NAMES, PROBE_MEMBER, FinetunedPredictor
from sser_hpc.methods.finetune.replicas import Replicas, open_replicas
from sser_hpc.methods.finetune.run import FinetuningRun
from sser_hpc.methods.finetune.selection import choose_final_model
from sser_hpc.methods.finetune.vectors import FinetunedVectors
from sser_hpc.methods.interface import (
    TrainingContext,
    TrainingGenerator,
    TrainingResult,
    predict_held_out_splits,
    restrict_to_corpus_classes,
)
from sser_hpc.methods.linear.predictor import LinearPredictor
from sser_hpc.methods.linear.problem import fit_probe
from sser_hpc.methods.training_loop import iterate_training
from sser_hpc.reasons import RunWarning, WarningCode
from sser_hpc.training.network_run import StepRequest


def _fit_classifier(context: TrainingContext, task: Task, source: FeatureSource) -> LinearPredictor:
    return fit_probe(replace(context, task=task, store=cast(FeatureStore, source)))


def _predict_average(
    task: Task, members: Mapping[str, LinearPredictor], sources: Mapping[str, FeatureSource]
) -> dict[str, np.ndarray]:
    def predict(clips: Sequence[Clip]) -> np.ndarray:
        return np.mean([member.predict_probabilities(clips, sources[name]) for name, member in members.items()], axis=0)

    return predict_held_out_splits(task, predict)


def _choose_on_validation(
    context: TrainingContext, members: Mapping[str, LinearPredictor], sources: Mapping[str, FeatureSource]
) -> str:
    task = context.task
    if context.spec.finetune.keep != "auto":
        return context.spec.finetune.keep
    if not task.validation:
        return "average"
    label_type = get_label_type(task.label_type)
    targets = label_type.encode_targets(task.validation, task.classes)
    output_scaling = label_type.fit_output_scaling(targets)
    probe, finetuned = (
        restrict_to_corpus_classes(
            task, task.validation, members[name].predict_probabilities(task.validation, sources[name])
        )
        for name in ("probe", "finetuned")
    )
    weights = label_type.compute_clip_weights(targets)
    probe, finetuned, targets = map(output_scaling.standardize_targets, (probe, finetuned, targets))
    return choose_final_model(probe, finetuned, targets, weights)


class _Evaluator:
    """The evaluations of `run`, and the final model that the last one gives."""

    result: TrainingResult

    def __init__(
        self, context: TrainingContext, run: FinetuningRun, probe: LinearPredictor, replicas: Replicas
    ) -> None:
        self._context = context
        self._run = run
        self._probe = probe
        self._replicas = replicas

    def _encode_clips(self, clips: Sequence[Clip], degraded_clips: Sequence[Clip] = ()) -> FinetunedVectors:
        vectors = FinetunedVectors(self._run.network, self._context.store, self._replicas)
        vectors.add_entries(clip.digest for clip in clips)
        for copy_number in range(1, self._context.spec.probe.copies + 1):
            vectors.add_entries(get_degraded_entry_id(clip, copy_number) for clip in degraded_clips)
        return vectors

    def evaluate(self, is_final: bool) -> dict[str, np.ndarray]:
        """Return the held-out predictions of the final model if `is_final`, or else of the fixed head."""
        if is_final:
            return self._build_final_model()
        task = self._context.task
        task = replace(task, test=[], target=task.target if self._context.spec.adapts else [])
        vectors = self._encode_clips(task.validation + task.target)
        return predict_held_out_splits(task, lambda clips: self._probe.predict_probabilities(clips, vectors))

    def _build_final_model(self) -> dict[str, np.ndarray]:
        context = self._context
        config = context.spec.finetune
        task = context.task
        final_task = replace(task, train=task.train + task.validation) if config.refit else task
        vectors = self._encode_clips(task.train + task.validation + task.test + task.target, final_task.train)
        sources: dict[str, FeatureSource] = {"probe": context.store, "finetuned": vectors}
        members = {"probe": self._probe, "finetuned": _fit_classifier(context, task, vectors)}
        kept = _choose_on_validation(context, members, sources)
        members = {name: members[name] for name in MEMBER_NAMES[kept]}
        probabilities = _predict_average(task, members, sources)
        if config.refit and task.validation:
            members = {name: _fit_classifier(context, final_task, sources[name]) for name in members}
            # The validation predictions stay those of classifiers that have not seen these clips.
            probabilities = {**_predict_average(task, members, sources), "validation": probabilities["validation"]}

        predictor = FinetunedPredictor(members, None if kept == PROBE_MEMBER else self._run.network)
        last_name = MEMBER_NAMES[kept][-1]
        message = "fine-tuning did not improve the validation speakers' predictions, so the probe was kept"
        self.result = TrainingResult(
            probabilities,
            predictor.to_tensors(),
            {**members[last_name].describe(), "kept": kept, "lora_rank": config.lora_rank},
            warnings=[RunWarning(WarningCode.PROBE_KEPT, message)] if kept == PROBE_MEMBER else [],
            embed=lambda clips: members[last_name].compute_embeddings(clips, sources[last_name]),
        )
        return probabilities


def train(context: TrainingContext) -> TrainingGenerator:
    """Fine-tune the encoder of `context`, on all tasks of its group."""
    with open_replicas(context.group, context.device) as replicas:
        probe = fit_probe(context)
        run = FinetuningRun(context, probe, replicas)
        evaluator = _Evaluator(context, run, probe, replicas)

        def advance_to(step: int) -> Iterable[StepRequest]:
            run.train_until(step)
            return ()  # batches differ in shape, so they are neither stacked nor captured

        yield from iterate_training(
            context,
            run,
            context.spec.finetune,
            advance_to=advance_to,
            get_metrics=run.get_metrics,
            evaluate=evaluator.evaluate,
        )
    return evaluator.result
