"""Slow tests on a real cluster. `make endurance` runs them, and `make test` does not."""

from dataclasses import dataclass

import pytest

from tests.helpers import TINY_FEDERATION, TINY_HDA


@dataclass(frozen=True)
class Workload:
    """A spec with overrides that runs long enough to be interrupted."""

    spec: str
    overrides: list[str]
    progress_pattern: str  # a glob in the output directory that first matches midway through the run


FEDERATION_OVERRIDES = [*TINY_FEDERATION, "federated={clients: 3, rounds: 30}"]
SERVER_CHECKPOINT_PATTERN = "*/*.partial/checkpoint-server.safetensors"
WORKLOADS = {
    "extraction": Workload(
        "jobs/extract.yaml",
        ["features.set=fedemonet", "data.synthetic={speakers: 12, takes: 8}", "resources.extract.shard_mb=2"],
        "cache/features/*/????????????????",
    ),
    "hda": Workload("jobs/hda.yaml", [*TINY_HDA, "hda={steps: 900, checks: 30}"], "*/*.partial/checkpoint.safetensors"),
    "federated": Workload("jobs/federated.yaml", FEDERATION_OVERRIDES, SERVER_CHECKPOINT_PATTERN),
    "private": Workload(
        "jobs/federated.yaml",
        [*FEDERATION_OVERRIDES, "privacy.noise_multiplier=4", "resources.train.clients_per_task=2"],
        SERVER_CHECKPOINT_PATTERN,
    ),
    "sweep": Workload(
        "sweeps/hda_lambdas.yaml",
        [*TINY_HDA, "hda.steps=400", "sweep.trials=6", "resources.train.parallel=1"],
        "*/trial-001",  # its checkpoint may exist for only milliseconds, if it is pruned
    ),
}


@pytest.fixture
def workload(request):
    return WORKLOADS[request.param]


@pytest.fixture(scope="session")
def reference_directory(tmp_path_factory):
    """The workspace of all uninterrupted reference runs, so that each is computed once."""
    return tmp_path_factory.mktemp("references")
