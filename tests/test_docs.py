import re
import shlex

import pytest
import typer.main

from docs import spec_reference
from sser_hpc.cli.main import app
from sser_hpc.spec.expansion import expand_grid, resolve_search_space
from sser_hpc.spec.loader import load_site, load_spec
from tests.helpers import NO_FIGURES, ROOT, run_cli, write_manifest, write_tone, write_tone_corpus, write_utterance

PAGES = {page: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMAND_PATTERN = re.compile(r"^sser-hpc (.+)$|`sser-hpc ([\w ]+ [^`]*[./=][^`]*)`", re.MULTILINE)
# The tone corpus is separable, so every score is 100%.
LAUNCH_OUTCOME_PATTERNS = {
    "held-out score": r"^  mine: UAR 100\.0, WAR 100\.0, macro-F1 100\.0, weighted F1 100\.0 on ",
    "cross-validation score": r"mine +2/2 +100\.0 ± 0\.0 +100\.0 ± 0\.0",
    "no score": r"^  No speaker was held out for testing, so there is no score\.$",
}
EXPECTED_OUTPUT_BY_COMMAND = {
    "corpus check": "usable clips",
    "status": ": done",
    "report": "Report: ",
    "predict": "recordings/a-anger-0.wav",
    "evaluate": "crema-d: UAR ",
    "explain": "Explanation: ",
}


def list_documented_commands():
    """Return the arguments of each sser-hpc command in the docs. A synopsis, with options in brackets, is skipped."""
    commands = []
    for text in PAGES.values():
        for groups in COMMAND_PATTERN.findall(text.replace("\\\n", "")):
            command = "".join(groups).partition(" > ")[0]
            if " [" not in command.partition("'")[0]:
                commands.append(command)
    return commands


COMMANDS = list_documented_commands()
MANIFEST_LAUNCHES = [line for line in COMMANDS if line.startswith("launch") and "mine.csv" in line]


def validate_expansion(spec):
    expand_grid(spec)
    if spec.sweep:
        resolve_search_space(spec)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_spec_reference_is_current():
    assert PAGES[spec_reference.PAGE_FILE] == spec_reference.render_page()


def test_every_relative_link_resolves():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in list_anchors(target), (page.name, file, anchor)


@pytest.mark.parametrize("line", COMMANDS)
def test_every_documented_command_has_valid_options_and_a_valid_spec(line):
    command = typer.main.get_command(app)
    arguments = shlex.split(line, comments=True)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    parameters = command.make_context("sser-hpc", arguments).params
    if command.name == "launch" and str(parameters["spec"]).startswith(("jobs/", "sweeps/")):
        validate_expansion(load_spec(ROOT / parameters["spec"], parameters["overrides"] or ()))


@pytest.mark.parametrize("page", ["experiments.md", "cluster.md"])
def test_the_yaml_examples_load(page, tmp_path):
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    examples = re.findall(r"```yaml\n(.+?)```", PAGES[ROOT / "docs" / page], re.DOTALL)
    assert examples
    file = tmp_path / "example.yaml"
    for example in examples:
        file.write_text(example)
        if "extends" in example:
            validate_expansion(load_spec(file))
        else:
            load_site(file)


def run_documented_launch(line, directory, *overrides):
    """Run the command `line` in `directory`, with a smaller model and at most two folds."""
    size_overrides = ["hda.steps=40" if "hda.yaml" in line else "features.encoder.model=openai/whisper-tiny"]
    if "data.folds=" in line:
        size_overrides.append("data.folds=2")
    arguments = shlex.split(line, comments=True)
    return run_cli(*arguments, NO_FIGURES, "--backend=local", *size_overrides, *overrides, cwd=directory)


def get_expected_outcome(line):
    arguments = shlex.split(line, comments=True)
    if "data.test=0" in arguments:
        return "no score"
    if "grid.folds=all" in arguments:
        return "cross-validation score"
    return "held-out score"


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory with the example specs, and the recordings and corpora that the docs refer to."""
    directory = tmp_path_factory.mktemp("docs")
    write_manifest(directory / "mine.csv", write_tone_corpus(directory / "tones", "abcd"))
    for seed, name in enumerate(["clip.wav", "recordings/a-anger-0.wav", "recordings/b-anger-0.wav", "call.wav"]):
        write_utterance(directory / name, seed)
    for frequency, emodb, ravdess, crema_d in (200, "T", "04", "SAD"), (800, "W", "05", "ANG"):
        for name in f"emodb/03a01{emodb}a", f"ravdess/03-01-{ravdess}-01-01-01-01", f"crema-d/1001_DFA_{crema_d}_XX":
            write_tone(directory / "corpora" / f"{name}.wav", frequency)
    (directory / "DIR").symlink_to("corpora")
    run_cli("init", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def launch_results(project_directory):
    """The results of `MANIFEST_LAUNCHES`, by line. It also creates the model and experiments that the docs name."""
    results = {line: run_documented_launch(line, project_directory) for line in MANIFEST_LAUNCHES}
    hda_line = next(line for line in MANIFEST_LAUNCHES if "hda.yaml" in line)
    (project_directory / "MODEL").symlink_to(results[hda_line].directory)  # `explain` supports HDA models
    run_documented_launch(hda_line, project_directory, "name=hda_ablation", "grid.variants={HDA: }")
    run_documented_launch(hda_line, project_directory, "name=hda_lambdas")
    return results


@pytest.mark.xdist_group("docs")
@pytest.mark.parametrize("line", MANIFEST_LAUNCHES)
def test_a_documented_launch_has_exactly_its_expected_outcome(line, launch_results):
    output = launch_results[line].text
    outcomes = [name for name, pattern in LAUNCH_OUTCOME_PATTERNS.items() if re.search(pattern, output, re.MULTILINE)]
    assert outcomes == [get_expected_outcome(line)], output


@pytest.mark.xdist_group("docs")
@pytest.mark.usefixtures("launch_results")
@pytest.mark.parametrize("command", EXPECTED_OUTPUT_BY_COMMAND)
def test_a_documented_command_runs_as_written(command, project_directory):
    lines = [line for line in COMMANDS if line.startswith(command)]
    assert lines
    for line in lines:
        output = run_cli(*shlex.split(line, comments=True), cwd=project_directory).text
        writes_timeline = "--segments" in line and "--to" in line
        assert ("Wrote " if writes_timeline else EXPECTED_OUTPUT_BY_COMMAND[command]) in output, line
