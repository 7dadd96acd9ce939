import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sser_hpc.errors import UserError
from sser_hpc.methods.hda.config import HdaConfig
from sser_hpc.spec.expansion import expand_grid, resolve_search_space
from sser_hpc.spec.loader import load_site, load_spec, write_spec
from sser_hpc.spec.schema import Spec
from sser_hpc.spec.section import Section, iterate_options
from tests.helpers import ROOT

BASE_YAML = "method: hda\ndata: {source: ravdess, target: emodb}\n"
SWEEP_FILE = ROOT / "sweeps/hda_lambdas.yaml"


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(tmp_path / "spec.yaml", overrides)

    return write_and_load


def test_precedence_is_overrides_then_the_file_then_its_parent(load_text, tmp_path):
    (tmp_path / "base.yaml").write_text(BASE_YAML + "name: base\nhda: {steps: 1, depth: 2, batch_size: 3}")
    spec = load_text("extends: base.yaml\nhda: {steps: 10, depth: 4}", "hda.steps=100")
    assert (spec.name, spec.hda.steps, spec.hda.depth, spec.hda.batch_size) == ("spec", 100, 4, 3)


def test_case_line_endings_and_scalar_spellings_are_normalized(load_text):
    text = "\ufeffMethod: HDA\r\nname: no\r\nhda.learning_rate: 1e-4\r\n"
    spec = load_text(text + "data: {source: ravdess, labels: [Angry, SAD], folds: [[03, 010], 11], closed_set: Yes}")
    assert (spec.method, spec.name, spec.hda.learning_rate) == ("hda", "no", 0.0001)
    assert (spec.data.source, spec.data.labels) == (["ravdess"], ["anger", "sadness"])
    assert (spec.data.folds, spec.data.closed_set) == ([["03", "010"], ["11"]], True)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (BASE_YAML + "hda: {lamda_f: 1}", [], "unknown key `hda.lamda_f`. Did you mean `hda.lambda_f`"),
        (BASE_YAML, ["lambda_u=1"], "Did you mean `hda.lambda_u`"),
        (BASE_YAML, ["data.traget=x"], "Did you mean `data.target`"),
        (BASE_YAML, ["hda.steps=many"], "`hda.steps`.*integer"),
        (BASE_YAML, ["hda.lambda_f=nan"], "`hda.lambda_f`.*finite"),
        (BASE_YAML, ["hda.heads=5"], "must divide"),
        (BASE_YAML, ["hda=3"], "`hda` is a section"),
        (BASE_YAML, ["steps"], "KEY=VALUE"),
        (BASE_YAML + "seed: 1\nseed: 2", [], "line 4: `seed` is given twice"),
        (BASE_YAML + "hda:\n\tsteps: 3", [], "line 4"),
        (BASE_YAML + "seed: !!python/object/apply:os.getpid []", [], "could not determine a constructor"),
        *(
            (BASE_YAML + f"seed: !!{tag} abc", [], "does not match its `!!` tag")
            for tag in ("int", "bool", "timestamp")
        ),
        (BASE_YAML, ["data.source=[a.csv,", "b.csv]"], "needs quotes"),
        (BASE_YAML, ["data.merge={joy:happy}"], "needs a space after its colon"),
        ("extends: spec.yaml", [], "extends itself"),
        ("extends: absent.yaml", [], "absent.yaml: No such file"),
        ("- a list", [], "key: value"),
        (b"name: caf\xe9", [], "UTF-8"),
        pytest.param("#" * 300_000, [], "larger than 256 KiB", id="large"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, [], "nests deeper", id="deep"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), [], "more than"),
    ],
)
def test_an_invalid_spec_raises_an_error_that_names_the_cause(load_text, text, overrides, message):
    with pytest.raises(UserError, match=message):
        load_text(text, *overrides)


@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=30))
def test_any_name_stays_text_through_an_override_and_a_saved_spec(tmp_path_factory, text):
    spec = load_spec(SWEEP_FILE, [f"name=x{text}x"])
    saved_file = tmp_path_factory.getbasetemp() / "saved.yaml"
    write_spec(saved_file, spec)
    assert spec.name == load_spec(saved_file).name == f"x{text}x"
    assert resolve_search_space(load_spec(saved_file)) == resolve_search_space(spec)


@given(
    st.integers(1, 10**6),
    st.floats(1e-9, 9),
    st.sampled_from(["{!r}", "{:.17e}", "{:.17E}", "'{!r}'"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["\n", "\r\n", "  # a comment\n\n"]),
)
def test_nested_dotted_and_overridden_keys_give_one_spec(
    tmp_path_factory, steps, rate, float_format, convert_case, line_ending
):
    file = tmp_path_factory.getbasetemp() / "typed.yaml"
    pairs = {"steps": steps, "learning_rate": float_format.format(rate)}
    nested = [convert_case("hda:"), *(f"  {convert_case(key)}: {value}" for key, value in pairs.items())]
    dotted = [f"{convert_case(f'hda.{key}')}: {value}" for key, value in pairs.items()]
    for lines, overrides in (nested, []), (dotted, []), ([], [line.replace(": ", "=") for line in dotted]):
        file.write_bytes(line_ending.join([*BASE_YAML.splitlines(), *lines]).encode())
        assert load_spec(file, overrides).hda == HdaConfig(steps=steps, learning_rate=rate)


ANY_VALUE = st.recursive(
    st.none() | st.integers(-2, 3) | st.sampled_from(["", "x", "all", "1e-4", "hda", "a.b", "hda.steps"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["x", "low", "set", "seed"]), inner),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.sampled_from([key for key, _ in iterate_options(Spec) if key.count(".") < 2]), ANY_VALUE)
def test_any_value_of_any_key_gives_a_spec_or_a_user_error(key, value):
    try:
        spec = load_spec(ROOT / "jobs/hda.yaml", [f"{key}={json.dumps(value)}"])
        assert expand_grid(spec)
        assert not spec.sweep or resolve_search_space(spec)
    except UserError as error:
        assert key.partition(".")[0] in str(error) or "`" in str(error)


def test_overriding_a_swept_key_removes_it_from_the_search_space():
    space = resolve_search_space(load_spec(SWEEP_FILE, ["hda.lambda_f=0"]))
    assert list(space) == ["hda.lambda_s", "hda.lambda_u"]


def test_an_override_changes_one_bound_of_a_search_range():
    space = resolve_search_space(load_spec(SWEEP_FILE, ["sweep.space.hda.lambda_u.high=9"]))
    assert (space["hda.lambda_s"].high, space["hda.lambda_u"].high) == (3, 9)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.space.hda.lambda=[1, 2]", "Did you mean `hda.lambda_"),
        ("sweep.space.hda.dropout={low: 0, high: 2}", "`hda.dropout`.*less than 1"),
        ("data.target=null", "all trials would be the same"),
        ("sweep.space.data.split_seed=[1, 2]", "Use a grid"),
    ],
)
def test_a_sweeps_space_is_checked_before_it_starts(override, message):
    with pytest.raises(UserError, match=message):
        resolve_search_space(load_spec(SWEEP_FILE, [override]))


def test_a_grid_is_the_product_of_its_axes(load_text):
    grid = "grid: {variants: {v1.0: , Flat: {hda.lambda_f: 0}}, seeds: [1, 2], folds: all}"
    cells = expand_grid(load_text(BASE_YAML + grid, "data.folds=3"))
    combinations = [(cell.variant, cell.spec.data.fold, cell.spec.seed) for cell in cells]
    assert combinations == [
        (variant, fold, seed) for variant in ("v1.0", "Flat") for fold in (0, 1, 2) for seed in (1, 2)
    ]
    assert cells[-1].params == {"data.fold": 2, "seed": 2, "hda.lambda_f": 0.0}


def test_data_root_falls_back_to_the_environment_then_the_download_directory(load_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_text(BASE_YAML).data.root is None
    (tmp_path / "corpora").mkdir()
    assert load_text(BASE_YAML).data.root == str(tmp_path / "corpora")
    monkeypatch.setenv("SSER_HPC_DATA", "/elsewhere")
    assert (load_text(BASE_YAML).data.root, load_text(BASE_YAML, "data.root=/given").data.root) == (
        "/elsewhere",
        "/given",
    )


def test_a_grid_above_the_run_limit_is_rejected(load_text):
    with pytest.raises(UserError, match="100,000 runs"):
        expand_grid(load_text(BASE_YAML + f"grid: {{seeds: {list(range(1000))}, folds: all}}", "data.folds=100"))


def test_an_ensemble_cannot_have_more_trials_than_its_sweep():
    assert expand_grid(load_spec(SWEEP_FILE, ["sweep.trials=4", "ensemble.trials=4"]))
    with pytest.raises(UserError, match=r"ensemble\.trials is 5, which exceeds sweep\.trials=4"):
        expand_grid(load_spec(SWEEP_FILE, ["sweep.trials=4", "ensemble.trials=5"]))


def test_a_site_value_cannot_add_a_line_to_the_script(tmp_path):
    (tmp_path / "site.yaml").write_text('account: "lab\\nrm x"')
    with pytest.raises(UserError, match="account"):
        load_site(tmp_path / "site.yaml")


def test_overrides_of_one_section_are_merged_and_removed_from_the_search_space():
    spec = load_spec(ROOT / "sweeps/hda_lambdas.yaml", ["hda={steps: 7, depth: 3}", "hda={steps: 9, lambda_f: 0}"])
    assert (spec.hda.steps, spec.hda.depth, spec.hda.lambda_f) == (9, 3, 0)
    assert list(spec.sweep.space) == ["hda.lambda_s", "hda.lambda_u"]


def test_overriding_the_target_of_grid_pairs_keeps_their_sources():
    cells = expand_grid(load_spec(ROOT / "jobs/hda_pairs.yaml", ["data.target=emodb"]))
    pairs = {(*cell.spec.data.source, cell.spec.data.target) for cell in cells}
    assert pairs == {("ravdess", "emodb"), ("crema-d", "emodb")}


def test_each_default_section_equals_the_validated_empty_section():
    defaults = [field.default for _, field in iterate_options(Spec) if isinstance(field.default, Section)]
    assert len(defaults) > 10
    for default in defaults:
        assert default == type(default).model_validate({})
