"""The map between a network's outputs and the labels' units."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_DESCRIPTION_KEY = "output_scaling"


@dataclass(frozen=True)
class OutputScaling:
    """The `mean` and `scale` of each output. With neither, it is the identity."""

    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    @classmethod
    def from_moments(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        """Create it from each output's `mean` and `variance`. A constant output gets a scale of 1."""
        scale = np.sqrt(np.where(variance > 0, variance, 1))
        return cls(tuple(mean.tolist()), tuple(scale.tolist()))

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        """Read it from `description`, the content of model.json."""
        stored = description.get(_DESCRIPTION_KEY)
        return cls(tuple(stored["mean"]), tuple(stored["scale"])) if stored else cls()

    def to_description(self) -> dict[str, Any]:
        """Return its fields of model.json. The identity has none."""
        return {_DESCRIPTION_KEY: {"mean": list(self.mean), "scale": list(self.scale)}} if self.mean else {}

    def standardize_targets(self, targets: np.ndarray) -> np.ndarray:
        """Convert (..., output_count) `targets` from the labels' units to the network's."""
        return ((targets - self.mean) / self.scale).astype(targets.dtype) if self.mean else targets

    def unstandardize_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Convert activated (..., output_count) `outputs` from the network's units to the labels'."""
        return (outputs * self.scale + self.mean).astype(outputs.dtype) if self.mean else outputs
