"""A fine-tuned model: the probe of the frozen encoder, that of the fine-tuned one, or their average.

Its tensors are `probe/...`, `finetuned/...` and `encoder/...`, which are only the trained weights. The others come from
the encoder that model.json pins.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureSource
from sser_hpc.methods.finetune.batches import read_clip_states
from sser_hpc.methods.finetune.network import UpperLayers
from sser_hpc.methods.finetune.vectors import FinetunedVectors
from sser_hpc.methods.linear import predictor as linear
from sser_hpc.spec.encoder import EncoderConfig

if TYPE_CHECKING:
    from sser_hpc.methods.graph_context import GraphContext

# The classifiers that each kind of final model averages.
PROBE_MEMBER = "probe"  # the classifier of the frozen encoder
MEMBER_NAMES = {"probe": ("probe",), "average": ("probe", "finetuned"), "finetuned": ("finetuned",)}


@dataclass(frozen=True)
class FinetunedPredictor:
    """A `Predictor` that averages `members`. The one named `finetuned` reads the vectors of `network`."""

    members: Mapping[str, linear.LinearPredictor]
    network: UpperLayers | None  # None without that member

    @property
    def scales_by(self) -> str:
        return next(iter(self.members.values())).scales_by

    @property
    def scaled_corpora(self) -> list[str]:
        return next(iter(self.members.values())).scaled_corpora

    def _open_source(self, member_name: str, clips: Sequence[Clip], store: FeatureSource) -> FeatureSource:
        if member_name == PROBE_MEMBER:
            return store
        assert self.network is not None
        vectors = FinetunedVectors(self.network, store)
        vectors.add_entries(clip.digest for clip in clips)
        return vectors

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, class_count) probabilities of `clips` in `store`."""
        predictions = [
            member.predict_probabilities(clips, self._open_source(name, clips, store))
            for name, member in self.members.items()
        ]
        return np.mean(predictions, axis=0)

    def build_graph(self, context: "GraphContext") -> np.ndarray:
        """Add `predict_probabilities` for the clip of `context` to its graph."""
        predictions = []
        for name, member in self.members.items():
            store = context.store
            if name != PROBE_MEMBER:
                assert self.network is not None
                vector = self.network.build_graph(read_clip_states(store, context.clip.digest))
                store = FinetunedVectors(self.network, store, vectors={context.clip.digest: vector})
            predictions.append(member.build_graph(replace(context, store=store)))
        return sum(predictions[1:], predictions[0]) / len(predictions)

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) scaled vectors of `clips` in `store`, fine-tuned unless the probe was kept."""
        name = "probe" if self.network is None else "finetuned"
        return self.members[name].compute_embeddings(clips, self._open_source(name, clips, store))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that `load` needs."""
        groups = {name: member.to_tensors() for name, member in self.members.items()}
        if self.network is not None:
            groups["encoder"] = self.network.get_trainable_weights()
        return {f"{prefix}/{name}": tensor for prefix, tensors in groups.items() for name, tensor in tensors.items()}


def load(description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> FinetunedPredictor:
    """Rebuild a fine-tuned model from `description`, the content of model.json, and `tensors`, for `device`."""

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}

    members = {
        name: linear.load(description, select_tensors(name), device) for name in MEMBER_NAMES[description["kept"]]
    }
    if "finetuned" not in members:
        return FinetunedPredictor(members, None)
    settings = EncoderConfig.model_validate(description["features"]["encoder"])
    network = UpperLayers(settings, description["lora_rank"], device)
    network.load_trainable_weights(select_tensors("encoder"))
    return FinetunedPredictor(members, network)
