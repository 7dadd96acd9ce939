"""A method, an extractor and a reader from another package: the examples in docs/extending.md, as printed there."""

import json
import re
import subprocess
import sys
import tomllib

import pytest

from sser_hpc import registries
from sser_hpc.errors import UserError
from sser_hpc.methods.registry import METHODS, get_method
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec.expansion import resolve_search_space
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, launch_spec, run_cli, write_tone, write_tone_corpus

PAGE = (ROOT / "docs/extending.md").read_text().partition("## A method, extractor or reader")[2]
MODULES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
[SPEC] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
[PYPROJECT] = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)


def install_entry_points(site_directory, distribution_name, groups):
    metadata_directory = site_directory / f"{distribution_name}-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: {distribution_name}\nVersion: 1.0\n")
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {reference}" for name, reference in entries.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))


def create_project(directory):
    """Install the package in `directory`/site, and write a spec and its corpus beside it."""
    (directory / "site/lab_parts").mkdir(parents=True)
    for path, source in {"lab_parts/__init__.py": "", **MODULES}.items():
        (directory / "site" / path).write_text(source)
    install_entry_points(directory / "site", "lab_parts", tomllib.loads(PYPROJECT)["project"]["entry-points"])
    (directory / "mine.yaml").write_text(SPEC)
    write_tone_corpus(directory / "interviews", "abcde")


@pytest.fixture
def project(tmp_path, monkeypatch):
    create_project(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(registries, "_loaded_entries", {})
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("lab_parts")]:
        del sys.modules[name]


def plan_test_experiment(project, *overrides):
    spec = load_spec(project / "mine.yaml", [f"data.root={project}", *overrides])
    return plan_experiment(spec, SiteConfig(), project / "runs", save=False)


@pytest.fixture(scope="module")
def launched_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    create_project(directory)
    environment = {"PYTHONPATH": f"{directory / 'site'}:{ROOT / 'tests/guard'}"}
    outcome = launch_spec("mine.yaml", directory / "runs", f"data.root={directory}", cwd=directory, env=environment)
    return directory, environment, outcome


def test_a_launch_uses_the_external_method_extractor_and_reader_with_their_options(launched_project):
    _, _, outcome = launched_project
    [run] = outcome.results["runs"]
    assert (run["method"], run["scores"]["interviews"]["uar"]) == ("nearest_mean", 1)
    description = json.loads((outcome.directory / run["model"] / "model.json").read_text())
    assert (description["temperature"], description["features"]["options"]) == (2, {"band_count": 12})


def test_predict_loads_the_method_and_the_extractor(launched_project):
    directory, environment, outcome = launched_project
    text = run_cli(
        "predict", outcome.directory, write_tone(directory / "new.wav", 790), "--allow-non-speech", env=environment
    ).text
    assert re.search(r"new\.wav\W+anger", text), text


def test_a_model_whose_package_is_missing_names_the_entry_point_group(launched_project):
    from sser_hpc.inference.model import Model

    _, _, outcome = launched_project
    with pytest.raises(UserError, match=r"unknown feature set `bands`.*`sser_hpc\.extractors`"):
        Model(outcome.directory)


def test_the_frozen_code_resolves_its_entry_points_without_the_installed_package(launched_project):
    directory, _, _ = launched_project
    [code_directory] = directory.glob("runs/code/*")
    script = (
        "from sser_hpc.methods.registry import get_method; print(get_method('nearest_mean').train.__code__.co_filename)"
    )
    output = subprocess.check_output([sys.executable, "-Bc", script], cwd=code_directory, text=True)
    assert output.strip() == str(code_directory / "lab_parts/method.py")


@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        ("method", ["features={set: logmel, options: null}", "data={source: synthetic-hall, reader_options: null}"]),
        ("extractor", ["method=probe", "method_options=null", "data={source: synthetic-hall, reader_options: null}"]),
        ("reader", ["method=probe", "method_options=null", "features={set: logmel, options: null}"]),
    ],
)
def test_an_edit_changes_the_run_key(project, module, overrides):
    original = plan_test_experiment(project, *overrides).steps[0].output.name
    (project / f"site/lab_parts/{module}.py").write_text(MODULES[f"lab_parts/{module}.py"] + "EDITED = True\n")
    assert plan_test_experiment(project, *overrides).steps[0].output.name != original


def test_an_edit_to_the_extractor_changes_the_feature_key(project):
    original = plan_test_experiment(project).shard_steps.keys()
    (project / "site/lab_parts/extractor.py").write_text(MODULES["lab_parts/extractor.py"] + "EDITED = True\n")
    assert not plan_test_experiment(project).shard_steps.keys() & original


@pytest.mark.parametrize(
    ("override", "keeps_features"),
    [("method_options.temperature=3", True), ("features.options.band_count=8", False)],
)
def test_an_option_is_in_the_keys_that_it_affects(project, override, keeps_features):
    original = plan_test_experiment(project)
    varied = plan_test_experiment(project, override)
    assert original.steps[0].output.name != varied.steps[0].output.name
    assert (original.shard_steps.keys() == varied.shard_steps.keys()) == keeps_features


def test_a_sweep_can_search_method_options(project):
    spec = load_spec(project / "mine.yaml", ["sweep.space={method_options.temperature: [1, 2]}"])
    assert resolve_search_space(spec)["method_options.temperature"].choices == [1.0, 2.0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method_options.temperature=0", "`temperature`: Input should be greater than 0"),
        ("method_options.temprature=1", "Did you mean `temperature`"),
        ("features.options.band_count=many", "`band_count`: Input should be a valid integer"),
        ("data.reader_options.interviews.sufix=.wav", "Did you mean `suffix`"),
        ("data.reader_options.interview.suffix=.wav", "no run uses a corpus of that name"),
        ("data.reader_options.interviews.suffix=.mp3", "has no clips"),
        ("method=probe", "takes no `method_options`"),
        ("features.set=logmel", "takes no `features.options`"),
        ("method=nearest", "unknown method `nearest`"),
        ("features.set=logmell", "unknown feature set `logmell`. Did you mean `logmel`"),
    ],
)
def test_an_invalid_option_or_name_is_refused(project, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan_test_experiment(project, override)


def test_an_entry_point_cannot_replace_a_built_in_name(project):
    install_entry_points(project / "site", "other", {"sser_hpc.methods": {"probe": "lab_parts.method:METHOD"}})
    assert get_method("probe") is METHODS["probe"]


@pytest.mark.parametrize(
    ("reference", "message"),
    [("lab_parts.method:train", "must be a MethodDefinition"), ("lab_parts.absent:METHOD", "cannot be loaded")],
)
def test_an_invalid_entry_point_is_refused(project, reference, message):
    install_entry_points(project / "site", "other", {"sser_hpc.methods": {"invalid": reference}})
    with pytest.raises(UserError, match=message):
        get_method("invalid")
