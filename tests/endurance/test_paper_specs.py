"""Each of the papers' specs, at full size, for a few steps."""

import pytest

from sser_hpc.spec.loader import load_spec
from tests.helpers import ROOT, launch_spec

SPECS = sorted(path.relative_to(ROOT) for path in ROOT.glob("*/paper/*.yaml"))
FEW_CLIPS = "data.synthetic={speakers: 3, takes: 1}"
SHORT_RUN_OVERRIDES = {
    "hda": ["data.source=synthetic-studio", "data.target=synthetic-phone", "hda={steps: 2, checks: 1}"],
    "federated": [
        "data.source=[synthetic-studio, synthetic-phone]",
        "federated={rounds: 1, local_epochs: 1, partition: dirichlet, clients: 2, alpha: 100, pso.iterations: 1}",
    ],
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """One workspace, so that features, and runs that several specs have in common, are computed once."""
    return tmp_path_factory.mktemp("papers")


@pytest.mark.parametrize("path", SPECS, ids=str)
def test_every_variant_trains_and_is_scored(path, output_directory):
    spec = load_spec(ROOT / path)
    overrides = [FEW_CLIPS, *SHORT_RUN_OVERRIDES[spec.method], "seed=0", "resources.train.parallel=1"]
    if spec.method == "federated":
        if spec.data.target:
            overrides.append("data.target=synthetic-room")
        if spec.data.public:
            overrides.append("data.public=synthetic-hall")
        if spec.data.folds:
            overrides += ["data.folds=3", "data.fold=0"]
    if spec.sweep:
        overrides.append("sweep.trials=1")
    launch = launch_spec(path, output_directory, *overrides)
    assert len(launch.results["runs"]) == max(1, len(spec.grid.variants) if spec.grid else 1)
    assert all(run["scores"] for run in launch.results["runs"])
