"""The only import of onnxruntime, which uploads telemetry and pins threads unless it is configured not to."""

import os
from pathlib import Path
from typing import Any


def create_session(model: Path | bytes) -> Any:
    """Return a CPU inference session for the ONNX `model`, which runs on the thread that calls it.

    It has no thread pool, so it sets no affinity outside a SLURM cpuset, and it survives a fork.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library initializes
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the calling program has initialized it already
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 3  # errors
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
