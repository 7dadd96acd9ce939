"""The step that extracts one shard of features."""

import subprocess

from sser_hpc.cluster import machine
from sser_hpc.execution.steps.base import StepDefinition, WorkerContext
from sser_hpc.planning.plan import Step, load_inputs

_HOST_GB_PER_ENCODER = 4
_MIN_SHARED_GPU_MIB = 24_000


def _can_share_gpus() -> bool:
    """Return whether every GPU accepts a second process and has the memory for one. False if that is unknown."""
    command = ["nvidia-smi", "--query-gpu=compute_mode,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout
        rows = [line.split(",") for line in output.splitlines()]
        return bool(rows) and all(mode == "Default" and int(mib) >= _MIN_SHARED_GPU_MIB for mode, mib in rows)
    except (OSError, ValueError, subprocess.SubprocessError):
        return False


def count_gpu_processes(gpu_count: int, core_count: int, memory_gb: float) -> int:
    """Return two processes for each of `gpu_count` GPUs, so that one decodes while the other encodes.

    Return one for each unless the task's `core_count` and `memory_gb`, and the GPUs themselves, suffice for two.
    """
    process_count = 2 * gpu_count
    if core_count >= process_count and memory_gb >= _HOST_GB_PER_ENCODER * process_count and _can_share_gpus():
        return process_count
    return gpu_count


def _count_processes(context: WorkerContext, stacks: list[list[Step]]) -> int:
    if context.gpu_count:
        return count_gpu_processes(context.gpu_count, machine.get_cpu_count(), context.stage.request.memory_gb)
    shards = load_inputs(context.plan.launch).shards
    uses_encoder = any(shards[step.output].features.extractor.is_pretrained for [step] in stacks)
    # One more process keeps the cores busy while another waits for the disk. An encoder is too large for that.
    return min(machine.get_cpu_count() if uses_encoder else machine.get_cpu_count() + 1, len(stacks))


def _extract_shard(context: WorkerContext, step: Step, slot: int) -> None:
    from sser_hpc.execution.feature_shards import extract_shard

    device = "cpu"
    if context.gpu_count:
        from sser_hpc.training.devices import choose_device

        device = str(choose_device(context.gpu_count, slot))
    extract_shard(context.plan, step.output, device=device, thread_count=context.thread_count)


DEFINITION = StepDefinition(_extract_shard, _count_processes, preloaded_modules=("sser_hpc.execution.feature_shards",))
