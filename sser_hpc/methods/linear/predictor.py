"""A fitted linear model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureSource
from sser_hpc.label_types import LabelType, get_label_type, get_model_label_type
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.training import ridge
from sser_hpc.training.scaling import GroupScaling
from sser_hpc.training.vectors import read_clip_vector, read_column_weights

if TYPE_CHECKING:
    from sser_hpc.methods.graph_context import GraphContext

DEGRADED_SUFFIX = "\ndegraded"  # of the corpus name of degraded copies


@dataclass(frozen=True)
class VectorReader:
    """A reader of one scaled vector for each clip."""

    features: FeaturesConfig
    deviation_weight: float
    scaling: GroupScaling

    @property
    def feature_set(self) -> str:
        return self.features.set

    def read(self, store: FeatureSource, clip: Clip) -> np.ndarray:
        return read_clip_vector(store, clip.digest, self.feature_set)

    def compute_affine_map(self, clips: Sequence[Clip], store: FeatureSource) -> tuple[np.ndarray, np.ndarray]:
        """Return (clip_count, width) offsets and factors. `clips` in `store` are scaled as (row - offset) × factor."""
        scaling = self.scaling.fit_missing_groups(clips, partial(self.read, store))
        means, deviations = np.stack([scaling.groups[scaling.get_group_name(clip)] for clip in clips], axis=1)
        return means, read_column_weights(store, clips[0].digest, self.features, self.deviation_weight) / deviations

    def read_scaled_vectors(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        scaling = self.scaling.fit_missing_groups(clips, partial(self.read, store))
        rows = np.concatenate([scaling.apply(clip, self.read(store, clip)) for clip in clips])
        return rows * read_column_weights(store, clips[0].digest, self.features, self.deviation_weight)


@dataclass(frozen=True)
class LinearPredictor:
    """A `Predictor` that applies `head` to the scaled vectors of `reader`."""

    reader: VectorReader
    head: ridge.LinearHead
    label_type: LabelType = field(default_factory=partial(get_label_type, "classification"))

    @property
    def scales_by(self) -> str:
        return self.reader.scaling.by

    @property
    def scaled_corpora(self) -> list[str]:
        return self.reader.scaling.corpora

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, output_count) probabilities or values of `clips` in `store`."""
        return self.label_type.apply_array_activation(self.head.compute_logits(self.compute_embeddings(clips, store)))

    def build_graph(self, context: "GraphContext") -> np.ndarray:
        """Add `predict_probabilities` for the clip of `context` to its graph."""
        reader = replace(self.reader, scaling=context.get_stored_scaling(self.reader.scaling))
        offsets, factors = reader.compute_affine_map([context.clip], context.example_store)
        logits: Any = self.head.compute_logits((reader.read(context.store, context.clip) - offsets) * factors)
        activated: Any = self.label_type.apply_activation(logits)
        return activated

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) scaled vectors of `clips` in `store`."""
        return self.reader.read_scaled_vectors(clips, store)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `load` needs."""
        scaling_tensors = self.reader.scaling.to_tensors()
        tensors = {name: values for name, values in scaling_tensors.items() if not name.endswith(DEGRADED_SUFFIX)}
        return {**tensors, "head": torch.from_numpy(self.head.weights)}

    def describe(self) -> dict[str, Any]:
        """Return the fields of model.json that `load` needs."""
        return {"scaling": self.scales_by, "deviation_weight": self.reader.deviation_weight}


def load(description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> LinearPredictor:
    """Rebuild a linear model from `description`, the content of model.json, and `tensors`, for `device`."""
    scaling = GroupScaling.from_tensors(description, tensors)
    reader = VectorReader(
        FeaturesConfig.model_validate(description["features"]), description["deviation_weight"], scaling
    )
    return LinearPredictor(reader, ridge.LinearHead(tensors["head"].cpu().numpy()), get_model_label_type(description))
