import json

import pandas as pd
import pytest

from sser_hpc.errors import UserError
from sser_hpc.reasons import ExclusionCode, FailureCode, WarningCode
from sser_hpc.workspace.migration import infer_reason_code
from sser_hpc.workspace.records import load_results, parse_results, read_run_record, write_run_record
from tests.helpers import ROOT

STORED_EXPERIMENT = ROOT / "tests/stored/1/hda"
STORED_RUN = STORED_EXPERIMENT / "9f9cb01183a1"


@pytest.fixture
def content():
    return json.loads((STORED_EXPERIMENT / "results.json").read_text())


def test_stored_results_gain_only_their_codes(content):
    content["runs"][0]["warning_codes"] = ["collapsed"]
    assert load_results(STORED_EXPERIMENT).to_json() == content


def test_a_stored_run_gains_only_its_codes(tmp_path):
    write_run_record(tmp_path, read_run_record(STORED_RUN))
    expected = json.loads((STORED_RUN / "run.json").read_text()) | {"warning_codes": ["collapsed"]}
    assert json.loads((tmp_path / "run.json").read_text()) == expected


def test_unknown_fields_and_codes_are_kept(content):
    [run] = content["runs"]
    run["warning_codes"] = ["from_a_later_version"]
    content["left_out"] = [{"corpus": "a", "path": "a.wav", "reason": "silent", "code": "from_a_later_version"}]
    for record in content, run, run["protocol"], run["scores"]["synthetic-phone"], content["left_out"][0]:
        record["added"] = {"values": [1, None]}
    assert parse_results(content).to_json() == content


def test_a_stored_excluded_clip_gets_its_code(content):
    content["left_out"] = [{"corpus": "a", "path": "a.wav", "reason": "shorter than 0.1 s"}]
    assert parse_results(content).left_out[0].code is ExclusionCode.TOO_SHORT


def test_a_stored_code_takes_precedence_over_the_text(content):
    content["runs"][0] |= {"status": "failed", "error": "diverged", "error_code": "unfinished"}
    assert parse_results(content).runs[0].error_code is FailureCode.UNFINISHED


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("unreadable: the file is empty", ExclusionCode.UNREADABLE),
        ("silent but for less than 0.1 s", ExclusionCode.SILENT),
        ("silent is not a class of this task", ExclusionCode.NOT_A_CLASS),
        ("predicted but not scored: calm is not a class of this task", ExclusionCode.NOT_A_CLASS),
        ("predicted but not scored: outside the manifest's test split", ExclusionCode.OUTSIDE_TEST_SPLIT),
        ("another copy of /data/a.wav", ExclusionCode.DUPLICATE_FILE),
        ("the same audio as /data/a.wav", ExclusionCode.DUPLICATE_AUDIO),
        ("the speaker `?` could be anyone, test speakers included", ExclusionCode.UNKNOWN_SPEAKER),
        ("diverged: the weights were not finite in round 2. Lower federated.learning_rate.", FailureCode.DIVERGED),
        ("Cannot open /data/diverged.wav", FailureCode.OTHER),
        ("δ is not below 1 / clips, so it would allow a whole clip to be revealed.", WarningCode.LARGE_DELTA),
        ("`own` has hardly any clip labelled `collapsed`.", WarningCode.OTHER),
    ],
)
def test_a_message_of_format_1_has_a_code(text, code):
    assert infer_reason_code(type(code), text) is code


def test_a_newer_format_is_refused_before_validation(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match=r"results\.json has format 99"):
        load_results(tmp_path)


@pytest.mark.parametrize("text", ['{"format": 1', '{"format": 1}', "[]"])
def test_invalid_results_raise_an_error_that_names_the_file(tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UserError, match=r"results\.json is not a valid"):
        load_results(tmp_path)


def test_a_directory_without_results_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no results\.json"):
        load_results(str(tmp_path))


@pytest.fixture
def grid_dataframe(content):
    def build_scores(uar):
        return {"uar": uar, "war": 0.5, "macro_f1": 0.25, "clips": 4, "confusion": []}

    scores = {"emodb": build_scores(0.75), "ravdess": build_scores(0.125)}
    content["runs"] = [
        {"id": "a", "status": "done", "variant": "long", "params": {"seed": 1, "hda.steps": 50}, "scores": scores},
        {"id": "b", "status": "failed", "variant": "base", "params": {"seed": 2, "data.source": ["x", "y"]}},
    ]
    return parse_results(content).to_dataframe()


def test_the_dataframe_has_a_row_for_each_run_and_scored_corpus(grid_dataframe):
    assert grid_dataframe.iloc[:2, :10].to_dict("list") == {
        "run_id": ["a", "a"],
        "status": ["done", "done"],
        "corpus": ["emodb", "ravdess"],
        "uar": [0.75, 0.125],
        "war": [0.5, 0.5],
        "macro_f1": [0.25, 0.25],
        "clips": [4, 4],
        "variant": ["long", "long"],
        "seed": [1, 1],
        "hda.steps": [50, 50],
    }


def test_a_run_without_scores_has_a_row_with_missing_values(grid_dataframe):
    [row] = grid_dataframe[grid_dataframe.status == "failed"].to_dict("records")
    assert [name for name, value in row.items() if pd.isna(value)] == ["corpus", "uar", "war", "macro_f1", "clips"]


def test_a_key_that_a_run_does_not_vary_has_the_value_of_the_spec(grid_dataframe):
    assert grid_dataframe["hda.steps"].tolist() == [50, 50, 20]


def test_the_dataframe_can_be_grouped_by_a_list_valued_key(grid_dataframe):
    assert grid_dataframe.groupby("data.source").size().to_dict() == {("synthetic-studio",): 2, ("x", "y"): 1}


def test_results_without_runs_give_an_empty_dataframe(content):
    assert parse_results(content | {"runs": []}).to_dataframe().shape == (0, 8)
