"""A nearest-mean classifier on frozen features, from a few noised sums that each client sends once.

Public corpora give the projection and a prior for each class's mean. The sums give each corpus's centre, and each
class's mean direction from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.privacy_checks import protects_speakers
from sser_hpc.features.store import FeatureSource
from sser_hpc.federated.partitioning import get_source_names, partition_task
from sser_hpc.federated.transport import open_transport
from sser_hpc.label_types import get_label_type
from sser_hpc.methods.interface import (
    Progress,
    TrainingContext,
    TrainingGenerator,
    TrainingResult,
    get_class_mask,
    predict_held_out_clips,
)
from sser_hpc.methods.private_head.estimation import estimate_from_clips, estimate_from_speakers
from sser_hpc.methods.private_head.prior import fit_public_prior, read_vectors
from sser_hpc.methods.private_head.projection import Projection
from sser_hpc.methods.private_head.releases import NoisedSums
from sser_hpc.methods.private_head.statistics import ClientRows, normalize_rows
from sser_hpc.privacy.guarantee import build_privacy_statement, read_ledgers
from sser_hpc.privacy.randomness import Randomness
from sser_hpc.privacy.schedule import create_ledger
from sser_hpc.privacy.speakers import index_speakers
from sser_hpc.training.scaling import GroupScaling
from sser_hpc.training.vectors import read_clip_vector

if TYPE_CHECKING:
    from sser_hpc.methods.graph_context import GraphContext

_LOGIT_SCALE = 10.0  # from cosines to logits


@dataclass(frozen=True)
class HeadPredictor:
    """A `Predictor` that scores the cosine between a projected, centred vector and each class's mean."""

    feature_set: str
    projection: Projection
    centers: GroupScaling
    means: np.ndarray  # (classes, width)

    @property
    def scales_by(self) -> str:
        return self.centers.by

    @property
    def scaled_corpora(self) -> list[str]:
        return self.centers.corpora

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) projected, centred unit vectors of `clips` in `store`."""

        def read_projected_vector(clip: Clip) -> np.ndarray:
            return self.projection(read_clip_vector(store, clip.digest, self.feature_set))

        centers = self.centers.fit_missing_groups(clips, read_projected_vector)
        return normalize_rows(
            np.concatenate(
                [read_projected_vector(clip) - centers.groups[centers.get_group_name(clip)][0] for clip in clips]
            )
        )

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, class_count) probabilities of `clips` in `store`."""
        return softmax(_LOGIT_SCALE * self.compute_embeddings(clips, store) @ self.means.T, axis=1)

    def build_graph(self, context: "GraphContext") -> np.ndarray:
        """Add `predict_probabilities` for the clip of `context` to its graph."""
        clip = context.clip
        centers = context.get_stored_scaling(self.centers)
        projected = self.projection(read_clip_vector(context.store, clip.digest, self.feature_set))
        direction = context.graph.add_node(
            "LpNormalization", projected - centers.groups[centers.get_group_name(clip)][0]
        )
        return (_LOGIT_SCALE * direction @ self.means.T).softmax(dim=1)


def load(description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> HeadPredictor:
    """Rebuild a private head model from `description`, the content of model.json, and `tensors`, for `device`."""
    mean, basis, means = (tensors[name].cpu().numpy() for name in ("mean", "basis", "means"))
    centers = GroupScaling.from_tensors(description, tensors)
    return HeadPredictor(description["features"]["set"], Projection(mean, basis), centers, means)


def _load_client_rows(context: TrainingContext, clips: Sequence[Clip], projection: Projection) -> ClientRows:
    corpus_names = get_source_names(context.spec, context.task)
    rows = np.empty((0, projection.basis.shape[1]))
    if clips:
        rows = projection(read_vectors(clips, context.store, context.spec.features.set))
    return ClientRows(
        rows,
        get_label_type("classification").encode_targets(clips, context.task.classes),
        np.array([corpus_names.index(clip.corpus) for clip in clips], int),
        index_speakers(clips),
    )


def _create_center_scaling(context: TrainingContext, corpus_names: list[str], centers: np.ndarray) -> GroupScaling:
    """A zero-shot target may not be centred on itself, so it gets the mean of the sources' centres."""
    by = context.spec.scaling
    group_centers = dict(zip(corpus_names, centers, strict=True)) if by == "corpus" else {"": centers[0]}
    if by == "corpus" and context.task.target:
        group_centers[context.task.target[0].corpus] = centers.mean(axis=0)
    return GroupScaling(
        by, groups={name: np.stack([center, np.ones_like(center)]) for name, center in group_centers.items()}
    )


def train(
    context: TrainingContext, create_randomness: Callable[[int], Randomness] = lambda client: Randomness()
) -> TrainingGenerator:
    """Fit the private head to `context`. `create_randomness` returns a client's noise generator; only tests pass it."""
    spec = context.spec
    task = context.task
    privacy = spec.privacy
    client_clips = partition_task(spec, task)
    transport = open_transport(
        len(client_clips),
        spec.resources.train.clients_per_task,
        context.group,
        secure=spec.federated.secure_aggregation,
    )
    prior = fit_public_prior(context, transport)
    projection = prior.projection
    corpus_names = get_source_names(spec, task)
    ledger = create_ledger(spec).charge(1) if privacy else None
    sums = NoisedSums(transport, ledger, context.directory, create_randomness)
    clients = {index: _load_client_rows(context, client_clips[index], projection) for index in transport.local_clients}
    class_masks = np.array([get_class_mask(task, corpus) for corpus in corpus_names])
    estimate = estimate_from_speakers if protects_speakers(spec) else estimate_from_clips
    centers, means = estimate(sums, clients, prior, class_masks, spec.private_head.centring_share)
    if not transport.is_server:
        return TrainingResult({}, {}, {})

    predictor = HeadPredictor(
        spec.features.set, projection, _create_center_scaling(context, corpus_names, centers), means
    )
    probabilities = predict_held_out_clips(predictor, context)
    yield Progress(1, 1, {}, probabilities)

    privacy_statement = None
    if privacy:
        privacy_statement = build_privacy_statement([read_ledgers(context.directory)], privacy.unit, privacy.delta)
        privacy_statement["releases"] = sums.releases
    arrays = {"mean": projection.mean, "basis": projection.basis, "means": means}
    return TrainingResult(
        probabilities,
        {**{name: torch.from_numpy(values) for name, values in arrays.items()}, **predictor.centers.to_tensors()},
        {"scaling": spec.scaling, "privacy": privacy_statement},
        {"privacy": privacy_statement, "clients": [{"clips": len(clips)} for clips in client_clips]},
    )
