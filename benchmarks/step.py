"""The process in which one side's step is timed: python -m benchmarks.step MODULE FUNCTION [ARGUMENT ...]"""

import importlib
import os
import resource
import sys
from collections.abc import Callable


def serve_steps(step: Callable[[], object]) -> None:
    """For each count on standard input, call `step` that many times, and reply with the peak host and GPU memory."""
    import torch

    for line in sys.stdin:
        for _ in range(int(line)):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        os.write(int(os.environ["BENCHMARK_REPLY_FD"]), b"%d %d\n" % (host_bytes, torch.cuda.max_memory_allocated()))


if __name__ == "__main__":
    if os.environ.get("BENCHMARK_FLOAT32"):
        import torch

        torch.cpu.get_capabilities = dict  # reports no capabilities, so no bfloat16
    module, function, *arguments = sys.argv[1:]
    serve_steps(getattr(importlib.import_module(module), function)(*arguments))
