"""The hidden states of a frozen pretrained model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sser_hpc.features.extractors.base import FeatureExtractor
from sser_hpc.registries import LazyFunction

if TYPE_CHECKING:
    import numpy as np

    from sser_hpc.spec.features import FeaturesConfig


def _extract_features(
    waveforms: Sequence["np.ndarray"], features: "FeaturesConfig", device: str
) -> list[dict[str, "np.ndarray"]]:
    from sser_hpc.features import encoder

    return encoder.extract_encoder_features(waveforms, features.encoder, device)


def _pin_model(features: "FeaturesConfig", download: bool) -> "FeaturesConfig":
    from sser_hpc.features.pretrained import pin_encoder

    return features.model_copy(update={"encoder": pin_encoder(features.encoder, download=download)})


EXTRACTOR = FeatureExtractor(
    extract=_extract_features,
    options=("encoder",),
    vector_array="pooled",
    stores_deviations=True,
    uses_device=True,
    has_layer_states=True,
    frame_options={"encoder": {"output": "frames"}},
    pin_model=_pin_model,
    build_graph=LazyFunction("sser_hpc.features.graphs.encoder", "build_encoder_arrays"),
)
