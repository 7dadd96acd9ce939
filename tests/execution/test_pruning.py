from sser_hpc.execution.tuning.driver import _Pruner
from sser_hpc.spec.loader import load_spec
from tests.helpers import ROOT


def test_a_trial_that_leads_after_the_ramp_and_then_trails_is_pruned_at_the_next_check():
    pruner = _Pruner(load_spec(ROOT / "sweeps/hda_lambdas.yaml"), [])
    objectives = {"steady": (0.39, 0.46), "stalling": (0.41, 0.44), "improving": (0.42, 0.47)}
    decisions = {
        name: [
            pruner.should_prune(name, {"objective": objective, "step": step, "steps": 300})
            for step, objective in zip((100, 200), values, strict=True)
        ]
        for name, values in objectives.items()
    }
    assert decisions == {"steady": [False, False], "stalling": [False, True], "improving": [False, False]}
