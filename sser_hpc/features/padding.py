"""Padded batches of waveforms on a device, and statistics that ignore the padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload_lengths(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return `lengths` as (clip_count, 1) on `device`. A copy from pinned memory does not wait for queued kernels."""
    return torch.tensor(lengths, pin_memory=device.type == "cuda").to(device, non_blocking=True)[:, None]


def build_padding_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return a (clip_count, max(lengths)) mask on `device` that is True beyond each of `lengths`."""
    return torch.arange(max(lengths), device=device) >= upload_lengths(lengths, device)


def upload_waves(waves: Sequence[np.ndarray], device: torch.device, margin: int = 0) -> Tensor:
    """Return `waves` as (clip_count, max_length + 2 × `margin`), each reflection-padded at its ends on `device`."""
    lengths = [len(wave) for wave in waves]
    staging = torch.empty(sum(lengths), dtype=torch.float32, pin_memory=device.type == "cuda")
    np.concatenate(waves, out=staging.numpy())
    sample_counts = upload_lengths(lengths, device)
    indices = torch.arange(-margin, max(lengths) + margin, device=device).abs()
    indices = torch.minimum(indices, 2 * (sample_counts - 1) - indices).clamp_(min=0)
    return staging.to(device, non_blocking=True)[indices.add_(sample_counts.cumsum(0) - sample_counts)]


def center_valid(x: Tensor, padding: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` minus its mean (zero where `padding`), that mean and the variance, along `dim` and in float32."""
    counts = (~padding).sum(dim, keepdim=True)
    mean = x.masked_fill(padding, 0).sum(dim, keepdim=True, dtype=torch.float32) / counts
    centered = (x - mean).masked_fill_(padding, 0)
    return centered, mean, torch.linalg.vector_norm(centered, dim=dim, keepdim=True).square() / counts
