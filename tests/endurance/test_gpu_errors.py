"""A sweep worker whose CUDA context is broken, simulated on the CPU."""

from tests.helpers import SMALL_DATA, launch_spec

PLUGIN_CODE = """
from pathlib import Path

import torch

is_broken = False


def raise_cuda_error():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def compute_loss(source, target, labels, probabilities, counter_directory):
    global is_broken
    error_count = len(list(Path(counter_directory).iterdir()))
    if not is_broken and error_count < 3:
        Path(counter_directory, str(error_count)).touch()
        is_broken = True
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = raise_cuda_error
    if is_broken:
        raise_cuda_error()
    return (source.mean(dim=0) - target.mean(dim=0)).square().sum()
"""
SPEC_TEXT = """
method: custom
data: {source: [synthetic-studio], target: synthetic-phone}
features: {set: logmel}
network: {steps: 4}
plugins: {loss: "faulty_loss:compute_loss"}
sweep: {trials: 2, space: {network.learning_rate: {low: 0.001, high: 0.01}}}
resources: {train: {cpus: 1, parallel: 1}}
"""


def test_a_sticky_cuda_error_replaces_the_worker_and_fails_only_a_trial_that_repeats_it(tmp_path):
    """The first three workers fail: two in the first trial, and one in the second."""
    (tmp_path / "faulty_loss.py").write_text(PLUGIN_CODE)
    (tmp_path / "sweep.yaml").write_text(SPEC_TEXT)
    (tmp_path / "errors").mkdir()
    option = f"plugins.options.counter_directory={tmp_path / 'errors'}"
    first_trial, second_trial = launch_spec("sweep.yaml", "runs", *SMALL_DATA, option, cwd=tmp_path, status=1).results[
        "runs"
    ]
    assert (first_trial["status"], second_trial["status"]) == ("failed", "done")
    assert "illegal memory access" in first_trial["error"]
