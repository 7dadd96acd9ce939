"""Checks of SLURM, the GPU, the workspace and the corpora."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sser_hpc.cluster import machine, slurm
from sser_hpc.corpora.known_corpora import read_layout
from sser_hpc.corpora.readers.registry import find_known_name
from sser_hpc.errors import UserError
from sser_hpc.files import expand_path
from sser_hpc.planning.planner import get_cache_directory
from sser_hpc.report.messages import format_count
from sser_hpc.spec.data import resolve_corpora_root
from sser_hpc.spec.resources import SiteConfig


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    has_passed: bool
    message: str


def _check_slurm(site: SiteConfig) -> str:
    if not slurm.is_configured():
        return "not configured, so experiments run on this machine"
    cluster = slurm.select_cluster(site)
    limits = slurm.get_limits(cluster)
    partitions = slurm.get_partition_resources(cluster)
    for name in filter(None, (site.partition, site.cpu_partition)):
        if unknown_partitions := set(name.split(",")) - partitions.keys():
            raise UserError(f"there is no partition `{unknown_partitions.pop()}`, only {', '.join(partitions)}")
    gpu_partitions = ", ".join(name for name, resources in partitions.items() if "gpu" in resources)
    gpu_summary = f"GPUs in {gpu_partitions}" if gpu_partitions else "no GPUs, so add resources.train.gpus=0"
    return f"the controller answers; arrays of up to {limits.max_array_size} tasks; {gpu_summary}"


def check_gpu(*, is_required: bool = False) -> str:
    """Run kernels on the first visible GPU of each model, and describe them. Raises UserError if one fails.

    A machine with no GPU passes, unless one `is_required`.
    """
    import torch

    from sser_hpc.training import gpu_check

    if torch.cuda.is_available():
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        devices_by_model = {torch.cuda.get_device_name(device): device for device in reversed(devices)}
        for device in devices_by_model.values():
            gpu_check.check_kernels(device)
            gpu_check.check_libraries(device)
        return f"{format_count(len(devices), 'GPU')}; test kernels ran on {', '.join(sorted(devices_by_model))}"
    if machine.get_gpu_count():
        raise UserError(gpu_check.describe_unavailable_gpu())
    if is_required:
        raise UserError("the job requested a GPU, and its task has none. Check the site's `gpu_style` and `srun`.")
    cuda_support = "with" if torch.version.cuda else "without"
    return f"none on this machine; torch {torch.__version__} is built {cuda_support} CUDA"


def _check_directory(directory: Path) -> str:
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    with tempfile.TemporaryFile(dir=existing_ancestor):
        free_gib = shutil.disk_usage(existing_ancestor).free / 2**30
    if free_gib < 0.1:
        raise UserError(f"the disk under {directory} is full")
    caveat = "; compute nodes may not see this directory" if directory.parts[1:2] == ("tmp",) else ""
    return f"{directory} is writable, with {free_gib:,.0f} GiB free{caveat}"


def _check_corpora(root: Path | None) -> str:
    root = resolve_corpora_root(root)
    if root is None:
        return "no --root, $SSER_HPC_DATA or ./corpora, so only manifests and the synthetic corpora can be used"
    names = sorted(set(filter(None, (find_known_name(child.name) for child in root.iterdir() if child.is_dir()))))
    if not names:
        raise UserError(f"{root} holds no corpus that is known by name")
    return ", ".join(f"{name} ({format_count(len(read_layout(name, root).clips), 'clip')})" for name in names)


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    """Call `check`, which returns a description or raises, and return its result under `name`."""
    try:
        return CheckResult(name, True, check())
    except (UserError, OSError, RuntimeError) as error:  # torch raises the last, as when a GPU's memory is full
        return CheckResult(name, False, " ".join(str(error).splitlines()))


def run_checks(output_directory: Path, site: SiteConfig, corpora_directory: Path | None) -> Iterator[CheckResult]:
    """Yield the result of each check of `site`, `output_directory` and `corpora_directory` (None: the default)."""
    output_directory = expand_path(output_directory).resolve()
    checks: dict[str, Callable[[], str]] = {
        "SLURM": partial(_check_slurm, site),
        "GPU": check_gpu,
        "workspace": partial(_check_directory, output_directory),
        "cache": lambda: _check_directory(get_cache_directory(output_directory, site)),
        "corpora": partial(_check_corpora, corpora_directory),
    }
    for name, check in checks.items():
        yield run_check(name, check)
