import json
import shutil
from dataclasses import replace

import pytest

from sser_hpc.errors import UserError
from sser_hpc.planning.plan import FrozenLaunch, load_inputs, load_plan, save_plan, save_resumed_plan
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT


@pytest.fixture
def launch_directory(tmp_path):
    """A launch whose plan.json has no format number."""
    shutil.copytree(ROOT / "tests/stored/1/hda", tmp_path / "hda")
    return tmp_path / "hda/launches/20270104-123029-b356"


def test_a_plan_without_a_format_is_saved_as_format_1(launch_directory):
    plan = load_plan(launch_directory)
    inputs = load_inputs(launch_directory)
    shutil.rmtree(launch_directory)
    save_plan(plan, inputs)
    assert json.loads((launch_directory / "plan.json").read_text())["format"] == 1


def test_a_resumed_plan_keeps_cpu_keys_where_frozen_code_ignores_them(launch_directory):
    site = SiteConfig(account="gpu-project", cpu_account="cpu-project")
    plan = replace(load_plan(launch_directory), site=site, launch=launch_directory.with_name("resumed"))
    save_resumed_plan(plan, FrozenLaunch(plan.code, plan.spec.model_dump(mode="json"), "{}"))
    assert json.loads((plan.launch / "plan.json").read_text())["site"] == {"account": "gpu-project"}
    assert load_plan(plan.launch).site == site


def test_a_newer_plan_raises_an_error_that_names_the_file(launch_directory):
    (launch_directory / "plan.json").write_text('{"format": 99, "steps": "changed"}')
    with pytest.raises(UserError, match=r"plan\.json has format 99"):
        load_plan(launch_directory)


def test_an_excluded_clip_of_stored_inputs_gets_its_code(launch_directory):
    inputs = json.loads((launch_directory / "inputs.json").read_text())
    inputs["corpora"]["synthetic-phone"]["left_out"] = [{"corpus": "a", "path": "a.wav", "reason": "another copy of b"}]
    (launch_directory / "inputs.json").write_text(json.dumps(inputs))
    assert load_inputs(launch_directory).corpora["synthetic-phone"].left_out[0].code == "duplicate_file"
