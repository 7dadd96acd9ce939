"""Choosing the device, moving arrays to it, and mixed precision on it."""

import numpy as np
import torch
from torch import Tensor

from sser_hpc.features.precision import has_bfloat16
from sser_hpc.training.gpu_check import check_kernels


def choose_device(gpus: int, slot: int = 0) -> torch.device:
    """Return the GPU for `slot` if `gpus` is nonzero and torch finds one, or else the CPU.

    SLURM shows a task only its own GPUs, numbered from 0, so runs in one task take them in turn. Raises UserError if
    torch cannot run a kernel on that GPU.
    """
    if gpus and torch.cuda.is_available():
        device = torch.device("cuda", slot % torch.cuda.device_count())
        torch.cuda.set_device(device)
        check_kernels(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a kernel for each new batch size
        return device
    return torch.device("cpu")


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`. The copy goes through pinned memory, so the host does not wait for queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def choose_dtype(device: torch.device, *, on_cpu: bool = False) -> torch.dtype:
    """bfloat16 needs no loss scaling. A CPU uses it only if `on_cpu`: it pays in training, not in prediction."""
    return torch.bfloat16 if (on_cpu or device.type != "cpu") and has_bfloat16(device) else torch.float32


def use_mixed_precision(device: torch.device, *, on_cpu: bool = False) -> torch.autocast:
    """Return autocast to the result of `choose_dtype`. It keeps no cache of weights, which a CUDA graph cannot hold."""
    is_enabled = choose_dtype(device, on_cpu=on_cpu) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=is_enabled, cache_enabled=False)
