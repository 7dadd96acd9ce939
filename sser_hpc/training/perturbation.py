"""Random changes to spectrogram windows that mimic other voices and channels."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_COSINE_COUNT = 4


def draw_perturbations(
    shape: tuple[int, ...], band_count: int, strength: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Draw, for each of `shape` windows, a shift in bands and the coefficients of an equaliser curve."""
    shifts = np.rint(rng.uniform(-2, 2, (*shape, 1)) * strength * band_count / 64).astype(np.int64)
    return [shifts, rng.normal(0, 0.15 * strength, (*shape, _COSINE_COUNT)).astype(np.float32)]


@cache
def _get_basis(band_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    cosines = np.cos(np.pi * np.arange(_COSINE_COUNT)[:, None] * np.linspace(0, 1, band_count))
    return torch.arange(band_count, device=device), torch.from_numpy(cosines).float().to(device)


def perturb_windows(windows: Tensor, shifts: Tensor, coefficients: Tensor) -> Tensor:
    """Shift each standardised (..., frames, bands) window along frequency, and add a smooth equaliser curve."""
    bands, cosines = _get_basis(windows.shape[-1], windows.device)
    columns = (bands + shifts).clamp_(0, len(bands) - 1)
    return windows.gather(-1, columns.unsqueeze(-2).expand_as(windows)).add_((coefficients @ cosines).unsqueeze(-2))
