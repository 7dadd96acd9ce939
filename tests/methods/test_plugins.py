"""The example in docs/extending.md, as it is printed there."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from sser_hpc.errors import UserError
from sser_hpc.execution.runs import start_training
from sser_hpc.federated.aggregation import PluginAggregation
from sser_hpc.federated.transport import Transport
from sser_hpc.methods.neural import training as network
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.plugins import list_plugin_files, load_plugin, record_launched_plugins
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.training.checkpoints import load_checkpoint
from sser_hpc.training.stack_scheduler import train_alone
from tests.helpers import ROOT, SMALL_DATA, TINY_FEDERATION, launch_spec, run_cli, write_utterance
from tests.methods.test_defining_terms import train_to_completion

CODE, SPEC = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[:2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_lab.py").write_text(CODE)
    (tmp_path / "mine.yaml").write_text(SPEC)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("my_lab", None)


@pytest.mark.slow
def test_the_example_runs_on_an_encoder_from_a_frozen_copy(project, small_encoder):
    encoder = [*small_encoder, "features.encoder.output=frames"]
    outcome = launch_spec(
        "mine.yaml", "runs", *SMALL_DATA, *encoder, "network.steps=5", "report.figures=false", cwd=project
    )
    custom, dan = outcome.results["runs"]
    assert (custom["status"], dan["status"], custom["method"], dan["method"]) == ("done", "done", "custom", "dan")
    [frozen_file] = project.glob("runs/code/*/my_lab.py")
    assert frozen_file.read_text() == CODE
    assert '"revision": null' not in (outcome.directory / custom["model"] / "model.json").read_text()


def test_editing_a_plugin_changes_only_the_keys_of_its_runs(project):
    def compute_run_keys():
        variants = "grid.variants.dan={plugins: null}"
        spec = load_spec(project / "mine.yaml", [*SMALL_DATA, variants])
        return [step.output.name for step in plan_experiment(spec, SiteConfig(), project / "runs", save=False).steps]

    before = compute_run_keys()
    (project / "my_lab.py").write_text(CODE + "EDITED = True\n")
    assert [old == new for old, new in zip(before, compute_run_keys(), strict=True)] == [False, True]


def test_a_plugin_model_gets_its_options_and_reloads(project, run_spec):
    finished = run_spec(project / "mine.yaml", "grid=null", "network.steps=5")
    finished.assert_saved_model_matches_predictions()
    assert finished.predictor.network.embedder.gru.hidden_size == 16


def test_an_unknown_plugin_option_is_refused(project, run_spec):
    with pytest.raises(UserError, match=r"plugins\.options\.hiden"):
        run_spec(project / "mine.yaml", "grid=null", "plugins.options.hiden=3")


def test_a_plugin_aggregator_replaces_the_mean(project):
    weights = torch.zeros(2)
    messages = torch.tensor([[1.0, 9], [2, 8], [90, 7]])
    aggregation = PluginAggregation(load_plugin("my_lab:median"))
    aggregation.aggregate(Transport(3), messages.__getitem__, {0: 1, 1: 1, 2: 1}, weights, lambda *_: None)
    assert weights.tolist() == [2, 8]


def test_an_aggregator_that_returns_the_wrong_shape_is_refused(project, run_spec):
    (project / "broken_lab.py").write_text("def first(messages, sizes, previous):\n    return messages[:1]\n")
    with pytest.raises(UserError, match="must return one tensor"):
        run_spec(
            "jobs/federated.yaml", *TINY_FEDERATION, "federated.pso.fit=none", "plugins.aggregator=broken_lab:first"
        )


def test_a_missing_plugin_package_is_refused(project):
    with pytest.raises(UserError, match=r"not in this directory, installed, or on PYTHONPATH"):
        list_plugin_files("no_such_lab.nets:Net")


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("my_lab:Absent", "cannot be loaded"),
        ("my_lab:median", "must be a subclass"),
        ("math:sqrt", "a package of your own"),
    ],
)
def test_an_invalid_plugin_model_is_refused(project, reference, message):
    with pytest.raises(UserError, match=message):
        network._build_embedder({"plugin": reference, "options": {}, "features": 4})


def test_a_syntax_error_is_reported_during_planning(project):
    (project / "my_lab.py").write_text("import torch\ndef broken(:\n")
    with pytest.raises(UserError, match=r"my_lab\.py, line 2"):
        plan_experiment(load_spec(project / "mine.yaml", SMALL_DATA), SiteConfig(), project / "runs", save=False)


def test_a_file_name_as_a_plugin_reference_is_refused(project):
    with pytest.raises(UserError, match="not its file: `my_lab:Recurrent`"):
        load_spec(project / "mine.yaml", ["plugins.model=my_lab.py:Recurrent"])


def test_an_unused_encoder_is_refused_during_planning(project):
    spec = load_spec(project / "mine.yaml", [*SMALL_DATA, "features.encoder.model=openai/whisper-tiny"])
    with pytest.raises(UserError, match=r"Add features\.set=encoder"):
        plan_experiment(spec, SiteConfig(), project / "runs", save=False)


MODULE_LOSSES = """
import torch
from torch import nn


class CenterLoss(nn.Module):
    def __init__(self, width, class_count, scale=1.0):
        super().__init__()
        self.centers = nn.Parameter(torch.zeros(class_count, width))
        self.scale = scale

    def forward(self, source, target, labels, probabilities):
        assert target is None and probabilities is None
        return self.scale * (source - self.centers[labels]).square().mean()


class NeedsDepth(nn.Module):
    def __init__(self, depth):
        super().__init__()


class NotModule:
    pass
"""
MODULE_LOSS_SPEC = """
method: custom
data: {source: [synthetic-studio], target: synthetic-phone}
features: {set: logmel}
network: {steps: 8, checks: 2, width: 8}
plugins: {loss: "my_lab:CenterLoss", loss_needs_target: false}
"""


@pytest.fixture
def module_loss_spec(project):
    (project / "my_lab.py").write_text(MODULE_LOSSES)
    (project / "mine.yaml").write_text(MODULE_LOSS_SPEC)
    return project / "mine.yaml"


def test_a_module_loss_is_trained_and_resumed(module_loss_spec, create_context):
    context = create_context(module_loss_spec, "data={target: null, test: 0.25}")
    training = train_alone(start_training(context))
    assert [progress.step for progress in training] == [4, 8]
    tensors, state = load_checkpoint(context.directory / "checkpoint.safetensors")
    assert int(state["step"]) == 4
    assert tensors["model/adaptation_loss.plugin.centers"].abs().min() > 0
    resumed_progress, resumed = train_to_completion(context)
    _, uninterrupted = train_to_completion(replace(context, directory=module_loss_spec.parent))
    assert [progress.step for progress in resumed_progress] == [8]
    np.testing.assert_array_equal(resumed.probabilities["test"], uninterrupted.probabilities["test"])


def test_a_loss_that_needs_no_target_is_zero_shot_and_its_model_loads_without_it(module_loss_spec, run_spec):
    finished = run_spec(module_loss_spec, "plugins.options.scale=2")
    assert finished.record["protocol"]["target"] == "zero-shot"
    (module_loss_spec.parent / "my_lab.py").unlink()
    del sys.modules["my_lab"]
    finished.assert_saved_model_matches_predictions()


def test_a_loss_that_needs_a_target_is_refused_without_one(project):
    with pytest.raises(UserError, match=r"plugins\.loss_needs_target: false"):
        load_spec(project / "mine.yaml", ["data.target=null"])


@pytest.mark.parametrize(("name", "message"), [("NeedsDepth", "'depth'"), ("NotModule", "a function or a subclass")])
def test_an_invalid_loss_class_is_refused(module_loss_spec, run_spec, name, message):
    with pytest.raises(UserError, match=message):
        run_spec(module_loss_spec, f"plugins.loss=my_lab:{name}")


@pytest.mark.parametrize("path", ["my_lab.py", "my_lab/__init__.py", "my_lab/networks.py"])
def test_a_plugin_is_imported_from_the_current_directory_only_if_it_was_launched_there(tmp_path, monkeypatch, path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    code = b"open('imported', 'w').close()\ndef get_answer():\n    return 42\n"
    for name in "own", "stranger":
        file = tmp_path / name / path
        file.parent.mkdir(parents=True)
        file.write_bytes(code)
    monkeypatch.chdir(tmp_path / "own")
    record_launched_plugins({path: code})
    monkeypatch.chdir(tmp_path / "stranger")
    record_launched_plugins({path: b"# an installed package of the same name"})
    with pytest.raises(UserError, match="never launched it from here"):
        load_plugin(f"{module}:get_answer")
    assert not (tmp_path / "stranger/imported").exists()
    monkeypatch.chdir(tmp_path / "own")
    try:
        assert load_plugin(f"{module}:get_answer")() == 42
    finally:
        sys.modules.pop("my_lab", None)
        sys.modules.pop(module, None)


def test_python_m_imports_nothing_from_the_current_directory(tmp_path):
    (tmp_path / "typer.py").write_text("open('imported', 'w').close()")
    subprocess.run([sys.executable, "-m", "sser_hpc", "--version"], cwd=tmp_path, check=True)
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_the_command_predicts_with_a_plugin_model_where_it_was_launched(project, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    outcome = launch_spec("mine.yaml", "runs", *SMALL_DATA, "grid=null", "network.steps=2", cwd=project)
    arguments = ["predict", project / outcome.directory, write_utterance(project / "speech.wav")]
    assert "speech.wav" in run_cli(*arguments, cwd=project).text
    copy_directory = tmp_path_factory.mktemp("copy")
    shutil.copy(project / "my_lab.py", copy_directory)
    assert "was not imported" in run_cli(*arguments, cwd=copy_directory, status=1).text
