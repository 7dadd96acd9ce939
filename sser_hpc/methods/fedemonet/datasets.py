"""The inputs and targets of a federated run: its clients' clips, and the public corpus."""

from collections.abc import Sequence

import numpy as np
import torch

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.items import get_degraded_entry_id, get_entry_id
from sser_hpc.federated.inputs import ModelInputs, Preprocessing, adapt_feature_source
from sser_hpc.federated.local_training import ClientDataset
from sser_hpc.federated.preprocessing import TargetStatistics
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.fedemonet.config import FederatedConfig
from sser_hpc.methods.interface import TrainingContext
from sser_hpc.privacy.speakers import index_speakers

TRAINING_MEMORY_FRACTION = 0.8
EVALUATION_MEMORY_FRACTION = 0.2


def create_inputs(
    context: TrainingContext, entry_ids: Sequence[str], preprocessing: Preprocessing, memory_fraction: float
) -> ModelInputs:
    """Return the inputs of `entry_ids` after `preprocessing`, within `memory_fraction` of the memory of `context`."""
    return ModelInputs(
        adapt_feature_source(context.store, context.spec.features),
        entry_ids,
        preprocessing,
        context.spec.federated.model.frames,
        context.device,
        context.memory_bytes * memory_fraction,
    )


def encode_targets(context: TrainingContext, clips: Sequence[Clip]) -> np.ndarray:
    """Return the (clip_count, output_count) targets of `clips` in the task of `context`, in the labels' units."""
    return get_label_type(context.task.label_type).encode_targets(clips, context.task.classes)


def _list_version_ids(clip: Clip, settings: FederatedConfig) -> list[str]:
    return [
        *(get_entry_id(clip, copy_number) for copy_number in range(1 + settings.augment)),
        *(get_degraded_entry_id(clip, copy_number) for copy_number in range(1, 1 + settings.degraded_copies)),
    ]


def load_client_dataset(
    context: TrainingContext,
    clips: Sequence[Clip],
    preprocessing: Preprocessing,
    statistics: TargetStatistics,
    memory_fraction: float,
) -> ClientDataset:
    """Return a client's `clips` with their copies, and with targets standardised and weighted by `statistics`.

    `context`, `preprocessing` and `memory_fraction` are as in `create_inputs`.
    """
    settings = context.spec.federated
    entry_ids = [entry_id for clip in clips for entry_id in _list_version_ids(clip, settings)]
    if not entry_ids:
        # `ModelInputs` takes its shapes from a clip. An empty client has no targets, so it never samples this one.
        entry_ids = [context.task.public[0].digest]
    return ClientDataset(
        create_inputs(context, entry_ids, preprocessing, memory_fraction),
        statistics.output_scaling.standardize_targets(encode_targets(context, clips)),
        1 + settings.augment + settings.degraded_copies,
        torch.from_numpy(statistics.class_weights).to(context.device),
        index_speakers(clips),
    )
