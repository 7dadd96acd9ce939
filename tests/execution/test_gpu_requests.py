import pytest

from sser_hpc.cluster.slurm import ClusterLimits
from sser_hpc.planning.job_packing import build_stages
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, SMALL_DATA


@pytest.mark.parametrize(
    ("overrides", "expected_gpu_count"),
    [
        (["method=probe"], 0),
        (["method=private_head", "federated={clients: 2, partition: speaker}", "resources.train.max_gpus=1"], 0),
        (["method=dan"], 1),
        (["grid.variants={a: {method: probe}, b: {method: TCA}}"], 0),
        (["method=probe", "grid.variants={a: {}, b: {method: dan}}"], 1),
    ],
)
def test_only_networks_request_a_gpu(tmp_path, overrides, expected_gpu_count):
    spec = load_spec(ROOT / "jobs/hda.yaml", [*SMALL_DATA, "features.set=logmel", *overrides])
    experiment = plan_experiment(spec, SiteConfig(), tmp_path, save=False)
    stage = build_stages(experiment, experiment.steps, spec, SiteConfig(), ClusterLimits(), 0)[-1]
    assert stage.request.gpus == expected_gpu_count
