"""Training on the public corpus before the first round. It reads no client's clip, so it costs no privacy."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.errors import UserError
from sser_hpc.federated.inputs import Preprocessing
from sser_hpc.federated.local_training import ClientDataset
from sser_hpc.federated.preprocessing import TargetStatistics
from sser_hpc.federated.transport import Transport
from sser_hpc.methods.fedemonet.datasets import TRAINING_MEMORY_FRACTION, create_inputs, encode_targets
from sser_hpc.methods.interface import TrainingContext
from sser_hpc.training import checkpoints
from sser_hpc.training.local_trainer import LocalTrainer
from sser_hpc.training.loop import run_steps
from sser_hpc.training.scaling import compute_moments
from sser_hpc.workspace import paths


def _select_labelled_clips(task: Task) -> list[Clip]:
    """Return the public clips that have a value for every dimension of `task`, or a label or vote among its classes."""
    if task.label_type == "regression":
        clips = [clip for clip in task.public if clip.values.keys() >= set(task.classes)]
    else:
        clips = [
            clip for clip in task.public if any((clip.votes or {clip.label: 1}).get(name) for name in task.classes)
        ]
    if not clips:
        raise UserError(
            f"The public corpus `{task.public[0].corpus}` has no clip labelled with {', '.join(task.classes)}. "
            "Name one that has as data.public, or set federated.pretraining.epochs=0 and federated.trainable=all."
        )
    return clips


def _load_dataset(context: TrainingContext, clips: Sequence[Clip], preprocessing: Preprocessing) -> ClientDataset:
    targets = encode_targets(context, clips)
    statistics = TargetStatistics.from_moments(compute_moments(targets), context.task.label_type)
    inputs = create_inputs(context, [clip.digest for clip in clips], preprocessing, TRAINING_MEMORY_FRACTION)
    class_weights = torch.from_numpy(statistics.class_weights).to(context.device)
    return ClientDataset(inputs, statistics.output_scaling.standardize_targets(targets), 1, class_weights)


def _train_epochs(
    context: TrainingContext, trainer: LocalTrainer, clips: Sequence[Clip], preprocessing: Preprocessing
) -> None:
    settings = context.spec.federated.pretraining
    checkpoint_path = context.directory / paths.PRETRAINING_CHECKPOINT_FILE
    completed_count = 0
    if checkpoint := checkpoints.load_checkpoint(checkpoint_path):
        tensors, state = checkpoint
        completed_count = state["epoch"]
        trainer.weights.copy_(tensors.pop("weights"))
        trainer.set_state({name: tensor.to(context.device) for name, tensor in tensors.items()})
    if completed_count == settings.epochs:
        return
    trainer.label_smoothing = settings.label_smoothing
    dataset = _load_dataset(context, clips, preprocessing)
    step = partial(trainer.step, trainer.weights, dataset.class_weights)
    for epoch_index in range(completed_count, settings.epochs):
        rng = np.random.default_rng([context.spec.seed, 0, epoch_index])  # as round 0, which no client uses
        torch.manual_seed(int(rng.integers(2**63)))
        trainer.learning_rate = settings.learning_rate * min(1, 2 * (1 - epoch_index / settings.epochs))
        batches = np.array_split(rng.permutation(len(clips)), math.ceil(len(clips) / settings.batch_size))
        run_steps(step, partial(dataset.load_block, batches.__getitem__, rng), len(batches))
        tensors = {"weights": trainer.weights, **trainer.state}
        checkpoints.save_checkpoint(checkpoint_path, tensors, {"epoch": epoch_index + 1})


def pretrain_network(
    context: TrainingContext, trainer: LocalTrainer, preprocessing: Preprocessing, transport: Transport
) -> None:
    """Train on the public clips of `context` after `preprocessing`, with `trainer`, whose `mu` must be 0.

    The server trains, or resumes from its checkpoint, and sends the weights over `transport` to every task's `trainer`.
    """
    clips = _select_labelled_clips(context.task)
    if transport.is_server:
        _train_epochs(context, trainer, clips, preprocessing)
    transport.broadcast(trainer.weights)
