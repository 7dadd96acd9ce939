"""Log-mel spectrograms."""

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
    from sser_hpc.features.spectra import compute_log_mel, compute_power_spectrogram

    return [
        {"frames": compute_log_mel(compute_power_spectrogram(waveform), features.mel_bands)} for waveform in waveforms
    ]


EXTRACTOR = FeatureExtractor(
    extract=_extract_features,
    options=("mel_bands",),
    is_spectral=True,
    build_graph=LazyFunction("sser_hpc.features.graphs.spectra", "build_logmel_arrays"),
)
