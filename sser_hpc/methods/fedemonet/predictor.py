"""A trained federated model: predicting with it, and its part of the model directory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureSource
from sser_hpc.federated.inputs import SCALED_ARRAYS, ModelInputs, Preprocessing, adapt_feature_source
from sser_hpc.label_types import LabelType, OutputScaling, get_label_type, get_model_label_type
from sser_hpc.methods.fedemonet.network import build_network
from sser_hpc.methods.interface import PREDICTION_MEMORY_BYTES, select_network_weights
from sser_hpc.models.fedemonet import FederatedNetwork
from sser_hpc.spec.features import FeaturesConfig

if TYPE_CHECKING:
    from sser_hpc.methods.graph_context import GraphContext


@dataclass(frozen=True)
class FederatedPredictor:
    """A `Predictor` that averages the network's outputs over windows of `window_length` frames."""

    network: FederatedNetwork
    preprocessing: Preprocessing
    features: FeaturesConfig
    window_length: int
    device: torch.device
    label_type: LabelType = field(default_factory=lambda: get_label_type("classification"))
    output_scaling: OutputScaling = field(default_factory=OutputScaling)
    scales_by: str = "source"
    scaled_corpora: list[str] = field(default_factory=list)

    def _create_inputs(self, clips: Sequence[Clip], store: FeatureSource) -> ModelInputs:
        entry_ids = [clip.digest for clip in clips]
        return ModelInputs(
            adapt_feature_source(store, self.features),
            entry_ids,
            self.preprocessing,
            self.window_length,
            self.device,
            PREDICTION_MEMORY_BYTES,
        )

    def build_inputs(self, clips: Sequence[Clip], store: FeatureSource) -> tuple[tuple[Tensor, ...], np.ndarray]:
        """Return the network's arguments for windows that cover `clips` in `store`, and each window's clip index.

        A clip's logits are the mean over its windows.
        """
        return self._create_inputs(clips, store).cover_clips()

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, class_count) probabilities, or regression values, of `clips` in `store`."""
        return self.predict_inputs(self._create_inputs(clips, store))

    def build_graph(self, context: "GraphContext") -> np.ndarray:
        """Add `predict_probabilities` for the clip of `context` to its graph."""
        store = adapt_feature_source(context.store, self.features)
        examples, _ = self.build_inputs([context.clip], context.example_store)
        inputs = [
            self.preprocessing.apply(name, store.read(context.clip.digest, name))
            if example.numel()
            else context.graph.add_constant(example[0].numpy())  # the feature set lacks this array
            for name, example in zip(("spectral", "phase", "handcrafted"), examples, strict=True)
        ]
        logits = context.average_windows(self.network, self.network, inputs, examples)
        activated: Any = self.label_type.apply_activation(logits)
        return self.output_scaling.unstandardize_outputs(activated)

    def predict_inputs(self, inputs: ModelInputs) -> np.ndarray:
        """Return what `predict_probabilities` does for the clips of `inputs`."""
        return self.output_scaling.unstandardize_outputs(
            self.label_type.apply_activation(inputs.compute_outputs(self.network)).numpy()
        )

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) embeddings of `clips` in `store`."""
        return self._create_inputs(clips, store).compute_embeddings(self.network)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the content of weights.safetensors."""
        scaling = {f"scaling/{name}": torch.from_numpy(values) for name, values in self.preprocessing.scaling.items()}
        return {**self.network.state_dict(), "mask": torch.from_numpy(self.preprocessing.mask), **scaling}

    def to_description(self) -> dict[str, Any]:
        """Return the fields of model.json that `load` reads, apart from the architecture and those of every model."""
        return {
            "frames": self.window_length,
            "clip_centring": self.preprocessing.clip_centring,
            **self.output_scaling.to_description(),
        }


def load(description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> FederatedPredictor:
    """Rebuild a FedEmoNet model from `description`, the content of model.json, and `tensors`, for `device`."""
    network = build_network(description["architecture"], len(description["classes"]))
    network.load_state_dict(select_network_weights(tensors, network))
    scaling = {name: tensors[f"scaling/{name}"].cpu().numpy() for name in SCALED_ARRAYS}
    preprocessing = Preprocessing(scaling, tensors["mask"].cpu().numpy(), description.get("clip_centring", 0.0))
    features = FeaturesConfig.model_validate(description["features"])
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]  # pools far faster on a CPU
    return FederatedPredictor(
        network.eval(),
        preprocessing,
        features,
        description["frames"],
        device,
        get_model_label_type(description),
        OutputScaling.from_description(description),
    )
