"""The statistics of an encoder's layers as a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LAYER_NORM_EPSILON = 1e-5  # torch's default


def normalize_frames(frames: Any) -> Any:
    """Standardize each row of `frames`."""
    centered = frames - frames.mean(axis=1, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)


def pool_layers(layers: Sequence[Any]) -> Any:
    """Return (2, layer_count × width): the means over time of the normalized `layers`, and their deviations."""
    statistics = [np.append(frames.mean(axis=0), frames.std(axis=0)).reshape(2, -1) for frames in layers]
    return np.concatenate(statistics, axis=1)
