"""Detecting a step's effects on Python state, which the replay of a CUDA graph would not repeat."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def _read_generator_states() -> dict[str, object]:
    return {
        "torch's CPU generator": torch.get_rng_state().numpy().tobytes(),
        "numpy's generator": pickle.dumps(np.random.get_state()),
        "Python's generator": random.getstate(),
    }


@contextmanager
def record_host_changes(network: nn.Module) -> Iterator[list[str]]:
    """Yield a list that, on exit, names each global CPU generator used and each attribute of `network` assigned.

    The attributes are restored. Comparing results cannot find these changes: a rarely taken branch agrees on most
    steps, and an attribute may affect only later steps.
    """
    changes: list[str] = []
    generator_states = _read_generator_states()
    snapshots = [
        (type(module).__name__, attributes, attributes.copy())
        for module in network.modules()
        for attributes in (vars(module), module._buffers)
    ]
    try:
        yield changes
    finally:
        changes += [name for name, state in _read_generator_states().items() if state != generator_states[name]]
        for class_name, attributes, snapshot in snapshots:
            changes += [f"{class_name}.{name}" for name, value in attributes.items() if value is not snapshot.get(name)]
            attributes.clear()
            attributes.update(snapshot)
