"""Training HDA and the other networks on windows: their data, evaluations and result."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from torch import nn

from sser_hpc.corpora.clips import Clip
from sser_hpc.label_types import OutputScaling, get_label_type
from sser_hpc.methods.interface import (
    TrainingContext,
    TrainingGenerator,
    TrainingResult,
)
from sser_hpc.methods.training_loop import iterate_training
from sser_hpc.methods.window_labels import convert_to_step_labels
from sser_hpc.methods.window_predictor import WindowPredictor
from sser_hpc.training.network_run import NetworkRun, RunConfig, StepRequest, TrainingData
from sser_hpc.training.scaling import GroupScaling

_SPLITS = ("train", "validation", "test", "target")


@dataclass(frozen=True)
class _TaskData:
    """A task's clips, standardised and numbered in the order of `_SPLITS`."""

    training: TrainingData
    scaling: GroupScaling
    output_scaling: OutputScaling
    split_indices: dict[str, np.ndarray]


# Runs on the same clips share their data: those of a stack, and those that follow each other in one process.
_loaded_data: WeakValueDictionary[Hashable, _TaskData] = WeakValueDictionary()
_latest_data: deque[_TaskData] = deque(maxlen=1)


def _load_task_data(context: TrainingContext, predictor: WindowPredictor) -> _TaskData:
    task = context.task
    splits = [getattr(task, split) for split in _SPLITS]
    clips = tuple(tuple((clip.corpus, clip.speaker, clip.digest) for clip in split) for split in splits)
    label_type = predictor.label_type
    targets = label_type.encode_targets(task.train, task.classes)
    key = (
        context.store,
        context.device,
        context.memory_bytes,
        predictor.read,
        predictor.scales_by,
        predictor.scaling.is_class_aware,
        label_type,
        targets.tobytes(),
        clips,
    )
    data = _loaded_data.get(key)
    if data is None:
        _latest_data.clear()
        scaling = predictor.scaling.fit_task(task, partial(predictor.read, context.store))
        windows = replace(predictor, scaling=scaling, memory_bytes=context.memory_bytes).load_windows(
            splits, context.store
        )
        ends = np.cumsum([len(split) for split in splits])
        split_indices = dict(zip(_SPLITS, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        output_scaling = label_type.fit_output_scaling(targets)
        labels = convert_to_step_labels(output_scaling.standardize_targets(targets), label_type)
        training = TrainingData(windows, labels, label_type.compute_clip_weights(targets), split_indices["target"])
        data = _TaskData(training, scaling, output_scaling, split_indices)
        _loaded_data[key] = data
    _latest_data.append(data)
    return data


def train_network(
    context: TrainingContext,
    predictor: WindowPredictor,
    network: nn.Module,
    config: RunConfig,
    description: dict[str, Any],
) -> TrainingGenerator:
    """Train `network` on `context` with `config`, reporting after each block of steps and each evaluation.

    `network` is `predictor.network`, or holds its layers and others that only training needs.
    `predictor.read` must be equal for runs that read their clips identically. `description` goes into model.json.
    """
    predictor = replace(predictor, label_type=get_label_type(context.task.label_type))
    data = _load_task_data(context, predictor)
    predictor = replace(predictor, output_scaling=data.output_scaling)
    windows = data.training.windows
    run = NetworkRun(network, data.training, config)

    def request_steps(step: int) -> Iterator[StepRequest]:
        run.stop_step = step
        while run.step < step:
            yield StepRequest([run])

    def evaluate_network(is_final: bool) -> dict[str, np.ndarray]:
        run.write_network_weights()
        predict = partial(predictor.predict_window_probabilities, windows, fast_evaluation=not is_final)
        return {split: predict(data.split_indices[split]) for split in ("validation", "target")}

    probabilities = yield from iterate_training(
        context,
        run,
        config.schedule,
        advance_to=request_steps,
        get_metrics=lambda: dict(zip(config.objective.term_names, run.terms, strict=True)),
        evaluate=evaluate_network,
    )

    def embed_clips(clips: Sequence[Clip]) -> np.ndarray:
        all_clips = (clip for split in _SPLITS for clip in getattr(context.task, split))
        indices = {(clip.corpus, clip.digest): index for index, clip in enumerate(all_clips)}
        rows = np.array([indices[clip.corpus, clip.digest] for clip in clips])
        return predictor.average_output("utterance", windows, rows, fast_evaluation=True).numpy()

    probabilities["test"] = predictor.predict_window_probabilities(windows, data.split_indices["test"])
    return TrainingResult(
        probabilities,
        {**predictor.network.state_dict(), **data.scaling.to_tensors()},
        {**description, "scaling": predictor.scales_by, **data.output_scaling.to_description()},
        {"execution": asdict(run.execution)},
        run.execution.format_warnings(),
        embed_clips,
    )
