"""Checking that the installed torch can compute on a GPU. `torch.cuda.is_available` checks only the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from sser_hpc.errors import UserError, is_out_of_memory
from sser_hpc.training.cuda_wheels import GpuDescription, describe_remedy, has_kernels, query_driver

_CUDA_ERROR_NO_KERNEL_IMAGE = 209  # cudaErrorNoKernelImageForDevice


def _describe_gpu(gpu: GpuDescription) -> str:
    return f"{gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"


def _describe_torch() -> str:
    cuda_build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return f"torch {torch.__version__} ({cuda_build})"


def _lacks_kernels(error: RuntimeError, capability: tuple[int, int]) -> bool:
    """Return whether `error` or this build's architecture list, such as sm_90a, shows no kernel for `capability`."""
    if getattr(error, "error_code", None) == _CUDA_ERROR_NO_KERNEL_IMAGE:
        return True
    architectures = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    return bool(architectures) and not has_kernels(architectures, capability)


@contextmanager
def _translate_kernel_errors(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        gpu = GpuDescription(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
        if _lacks_kernels(error, gpu.capability):
            remedy = describe_remedy(gpu, torch.__version__, torch.version.cuda)
            raise UserError(f"{_describe_torch()} has no kernels for {_describe_gpu(gpu)}. {remedy}") from None
        first_line = str(error).strip().partition("\n")[0]
        raise UserError(f"{_describe_torch()} cannot run a kernel on {_describe_gpu(gpu)}: {first_line}") from None


def _check_sum(values: torch.Tensor, expected_sum: int) -> None:
    actual_sum = values.sum().item()
    if actual_sum != expected_sum:
        raise RuntimeError(f"a test kernel returned {actual_sum}, not {expected_sum}.")


@cache
def check_kernels(device: torch.device) -> None:
    """Run torch's own kernels on `device`, once in each process. Raises UserError with the wheel to install.

    It synchronises with `device`, which a later call must not do during the capture of a CUDA graph.
    """
    with _translate_kernel_errors(device):
        _check_sum(torch.ones(4, device=device), 4)


def check_libraries(device: torch.device) -> None:
    """Run a cuBLAS, a cuDNN and a cuFFT kernel on `device`. Raises UserError if one fails."""
    with _translate_kernel_errors(device):
        ones = torch.ones(4, 4, device=device)
        _check_sum(ones @ ones, 64)
        _check_sum(torch.nn.functional.conv1d(ones[None], ones[None]), 16)
        _check_sum(torch.fft.rfft(ones).real.round(), 16)


def describe_unavailable_gpu() -> str:
    """Return why torch finds no GPU although one is allocated or installed, and what to do."""
    gpu = query_driver()
    if gpu is None:
        return (
            f"{_describe_torch()} cannot use the GPU, and nvidia-smi lists none. Check the driver, and a container's "
            "GPU option (--nv)."
        )
    remedy = describe_remedy(gpu, torch.__version__, torch.version.cuda)
    return f"{_describe_torch()} cannot use {_describe_gpu(gpu)} with driver {gpu.driver_version}. {remedy}"
