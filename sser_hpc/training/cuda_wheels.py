"""Selecting the torch wheel that has kernels for a GPU and runs on its driver."""

import platform
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

ComputeCapability = tuple[int, int]

# The last release that `WHEELS` describes. torch plans no later one with kernels for capabilities below 7.5.
_LAST_KNOWN_RELEASE = (2, 14)


@dataclass(frozen=True)
class CudaWheel:
    """A CUDA build of torch on download.pytorch.org."""

    tag: str
    min_driver_version: int
    architectures: Mapping[str, tuple[int, ...]]  # by host architecture; 75 is sm_75


def has_kernels(architectures: Iterable[int], capability: ComputeCapability) -> bool:
    """Return whether one of `architectures` runs on `capability`: it has the same major version and no higher minor."""
    major, minor = capability
    return any(architecture // 10 == major and architecture % 10 <= minor for architecture in architectures)


# In order of preference. From the CUDA support matrix in RELEASE.md of torch 2.13 and 2.14.
WHEELS = (
    CudaWheel("cu130", 580, {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)}),
    CudaWheel("cu126", 525, {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)}),
)


@dataclass(frozen=True)
class GpuDescription:
    """The properties of a GPU that determine its wheel."""

    name: str
    capability: ComputeCapability
    driver_version: int | None = None  # the major version, if known


def query_driver() -> GpuDescription | None:
    """Return the first GPU that nvidia-smi lists, or None. This works where torch cannot initialise CUDA."""
    command = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.match(r"(.+), (\d+)\.(\d+), (\d+)\.", output)
    return GpuDescription(match[1], (int(match[2]), int(match[3])), int(match[4])) if match else None


def _format_install_command(wheel: CudaWheel, torch_version: str) -> str:
    """pip keeps an installed build of the same version, and torchaudio must have torch's CUDA major version."""
    installed_release = tuple(int(part) for part in torch_version.split(".")[:2])
    major, minor = min(installed_release, _LAST_KNOWN_RELEASE)
    return (
        f"pip uninstall -y torch torchaudio && pip install 'torch=={major}.{minor}.*' torchaudio "
        f"--index-url https://download.pytorch.org/whl/{wheel.tag}"
    )


def describe_remedy(gpu: GpuDescription, torch_version: str, cuda_version: str | None) -> str:
    """Return what to install for `gpu`, in place of torch `torch_version` built for `cuda_version` (None: no CUDA)."""
    wheels = [wheel for wheel in WHEELS if has_kernels(wheel.architectures.get(platform.machine(), ()), gpu.capability)]
    if not wheels:
        tags = " or ".join(wheel.tag for wheel in WHEELS)
        return f"No {tags} wheel has kernels for it. Request another GPU with the site's gpu_type or partition."
    for wheel in wheels:
        if gpu.driver_version is None or gpu.driver_version >= wheel.min_driver_version:
            if cuda_version and wheel.tag == f"cu{cuda_version.replace('.', '')}":
                return f"A {wheel.tag} wheel supports it, so check the driver, and a container's GPU option (--nv)."
            return f"Install the {wheel.tag} wheel: {_format_install_command(wheel, torch_version)}"
    min_driver_version = min(wheel.min_driver_version for wheel in wheels)
    return f"It needs NVIDIA driver {min_driver_version} or later, and has {gpu.driver_version}."
