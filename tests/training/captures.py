"""A replacement for the capture of a CUDA graph, so that the code around it runs on a CPU."""

import gc
from contextlib import contextmanager

from sser_hpc.training import step_executor


def simulate_captures(monkeypatch, before_capture=lambda: None):
    def capture_step(step, device):
        before_capture()
        step()
        return step

    monkeypatch.setattr(step_executor, "supports_cuda_graphs", lambda _: True)
    monkeypatch.setattr(step_executor, "capture_cuda_graph", capture_step)


@contextmanager
def disable_garbage_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
