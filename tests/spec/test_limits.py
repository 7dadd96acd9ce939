"""Input past a limit is refused. Without the limit, most of these inputs take hours or gigabytes."""

import itertools
import json

import pytest

from sser_hpc.errors import UserError
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec import sampling
from sser_hpc.spec.loader import load_site, load_spec
from sser_hpc.spec.resources import SiteConfig

BASE_YAML = "method: probe\nfeatures: {set: logmel}\ndata: {source: synthetic-studio}\n"
HDA_YAML = "method: hda\ndata: {source: ravdess, target: emodb}\n"
SWEEP_YAML = BASE_YAML + "sweep: {space: {probe.penalty: {low: 1, high: 2}}}\n"
MERGE_KEY_YAML = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 40}]}}\n" for n in range(7))
TAGGED_PAIRS_YAML = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} !!pairs [k: [{f'*a{n},' * 99}]]\n" for n in range(4)
)
OVERSIZED_SPECS = {
    "merge keys": (MERGE_KEY_YAML, [], "more than 100,000 keys and values"),
    "tagged pairs": (TAGGED_PAIRS_YAML, [], "more than 100,000 keys and values"),
    "aliased text": (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 200}]", [], "1,048,576 characters"),
    "recursive alias": ("a: &a [*a]", [], "nests deeper than 16"),
    "recursive merge key": ("a: &a {<<: *a}", [], "nests deeper than 16"),
    "tagged number": (BASE_YAML + f"seed: !!int 0x{'f' * 5000}", [], "longer than 100 characters"),
    "dotted key": (BASE_YAML, ["a." * 5000 + "a=1"], "nests deeper than 16"),
    "override count": (BASE_YAML, ["seed=1"] * 1001, "1,001 overrides"),
    "override bytes": (BASE_YAML, [f"name={'x' * 100_000}"] * 3, "larger than 256 KiB"),
    "override aliases": (BASE_YAML, [f"a=[&a [{'x,' * 200}], {'*a,' * 200}]"] * 3, "more than 100,000"),
    "unknown keys": (BASE_YAML + "".join(f"k{n}: 1\n" for n in range(3000)), [], "unknown key `k9`"),
    "unknown long key": (BASE_YAML, ["steps" * 40_000 + "=1"], "unknown key `(steps){20}`"),
    "folds": (BASE_YAML, ["data.folds=1000000000", "grid.folds=all"], "at most 1,000, not 1000000000"),
    "validation folds": (BASE_YAML, ["data.validation_folds=1001"], "validation_folds.*1000"),
    "sources": (BASE_YAML, [f"data.source={list(range(101))}"], "`data.source` has more than 100 items"),
    "synthetic clips": (BASE_YAML, ["data.synthetic={speakers: 1000, takes: 1000}"], "is 1,000,000, and the limit"),
    "grid runs": (BASE_YAML, ["data.folds=1000", f"grid={{folds: all, seeds: {list(range(21))}}}"], "21,000 runs"),
    "grid settings": (
        BASE_YAML,
        ["data.folds=1000", "grid.folds=all", f"report.by={'x' * 200_000}"],
        "1,000 runs total more than 128 MiB",
    ),
    "variant settings": (
        BASE_YAML,
        ["data.folds=1000", "grid.folds=all", f"grid.variants={{a: {{data.labels: {'x' * 200_000}}}}}"],
        "1,000 runs total more than 128 MiB",
    ),
    "split clips": (
        BASE_YAML,
        ["data={folds: 1000, synthetic: {speakers: 1000, takes: 4}}", "grid.folds=all"],
        "1,000 splits have 24,000,000 clips",
    ),
    "steps": (BASE_YAML, [f"hda.steps={10**12}"], "hda.steps.*less than or equal"),
    "checks": (BASE_YAML, [f"network.checks={10**9}"], "network.checks.*less than or equal"),
    "repeats": (SWEEP_YAML, ["sweep={folds: 1000, seeds: [1, 2]}"], "2,000 repeats"),
    "sweep runs": (SWEEP_YAML, ["sweep={trials: 20000, folds: 2}"], "40,000 runs"),
    "sweep settings": (SWEEP_YAML, ["sweep.trials=20000", f"report.by={'x' * 10_000}"], "more than 128 MiB"),
    "choices": (SWEEP_YAML, [f"sweep.space.probe.penalty={list(range(1, 1002))}"], "1,001 choices"),
    "search keys": (SWEEP_YAML, [f"sweep.space.k{n}=[1]" for n in range(100)], "more than 100 items"),
    "narrow range": (SWEEP_YAML, ["sweep.space.probe.penalty.high=1.0000000000000002"], "too narrow"),
    "integer magnitude": (BASE_YAML, [f"resources.train.minutes={10**400}"], "`minutes` exceeds 1e"),
    "float magnitude": (BASE_YAML, ["federated.alpha=1e308"], "`alpha` exceeds 1e"),
}


def load_text(directory, text, overrides=()):
    (directory / "spec.yaml").write_text(text)
    return load_spec(directory / "spec.yaml", overrides)


@pytest.mark.parametrize(("text", "overrides", "message"), OVERSIZED_SPECS.values(), ids=OVERSIZED_SPECS)
def test_an_oversized_spec_is_refused(tmp_path, text, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_experiment(load_text(tmp_path, text, overrides), SiteConfig(), tmp_path, save=False)


@pytest.mark.parametrize("load", [load_spec, load_site])
def test_repeated_parents_are_refused(tmp_path, load):
    for index in range(14):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {[f'{index + 1}.yaml'] * 3}")
    (tmp_path / "14.yaml").touch()
    with pytest.raises(UserError, match="more than 64 files"):
        load(tmp_path / "0.yaml")


def test_the_size_limit_is_a_total_over_parents(tmp_path):
    (tmp_path / "parent.yaml").write_text("#" * 100_000)
    assert load_text(tmp_path, BASE_YAML + "extends: [parent.yaml, parent.yaml]").method == "probe"
    with pytest.raises(UserError, match="larger than 256 KiB"):
        load_text(tmp_path, BASE_YAML + "extends: [parent.yaml, parent.yaml, parent.yaml]")


def test_aliases_and_merge_keys_within_the_limits_are_expanded(tmp_path):
    spec = load_text(tmp_path, BASE_YAML + "hda: &common {steps: 7, checks: 2}\nnetwork: {<<: *common, checks: 3}")
    assert (spec.network.steps, spec.network.checks) == (7, 3)


def test_values_at_the_limits_are_accepted(tmp_path):
    overrides = ["data={folds: 1000, synthetic: {speakers: 1000, takes: 10}}", "sweep={trials: 20, folds: 1000}"]
    assert len(load_text(tmp_path, SWEEP_YAML, overrides).sweep.repeats) == 1000


def test_a_finite_space_yields_its_improbable_sets_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_CONSECUTIVE_DUPLICATES", 2)
    space = {"hda.steps": {"low": 1, "high": 6, "log": True}, "hda.checks": [1, 2, 2, 3]}
    spec = load_text(tmp_path, HDA_YAML, [f"sweep.space={json.dumps(space)}"])
    actual = [(params["hda.steps"], params["hda.checks"]) for params in sampling.generate_parameter_sets(spec)]
    assert sorted(actual) == list(itertools.product(range(1, 7), [1, 2, 3]))


def test_a_mostly_invalid_space_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_INVALID_PARAMETER_SETS", 5)
    spec = load_text(tmp_path, HDA_YAML, ["sweep.space.hda.heads={low: 1, high: 32}", "sweep.trials=6"])
    with pytest.raises(UserError, match=r"must divide.*\nMore than 5 parameter sets are invalid"):
        sampling.count_trials(spec)
