"""Reason codes, and never a message's text, decide what a private report shows."""

import pytest

from tests.report.test_validity import ExperimentBuilder

TEXTS = ["out of memory", "diverged: on speaker Anna", "collapsed: on speaker Anna", "δ of speaker Anna"]


def write_page(directory, *, is_private=True, **run_fields):
    experiment = ExperimentBuilder(directory)
    experiment.add_run(None, **({"privacy": {"epsilon": 1}} if is_private else {}))
    experiment.results["runs"][0] |= run_fields
    return experiment.write_report()


@pytest.mark.parametrize("code", ["unfinished", "invalid_settings", "other", "from_a_later_version"])
def test_a_private_report_is_the_same_whatever_the_text_of_a_failure(tmp_path, code):
    [page] = {
        write_page(tmp_path / str(index), status="failed", error=text, error_code=code)
        for index, text in enumerate(TEXTS)
    }
    assert "failed: see results.json" in page


def test_a_private_report_is_the_same_whatever_the_text_of_a_warning(tmp_path):
    pages = {
        write_page(tmp_path / str(index), warnings=[text], warning_codes=["shared_speaker_ids"])
        for index, text in enumerate(TEXTS)
    }
    assert pages == {write_page(tmp_path / "no-warning")}


@pytest.mark.parametrize(
    "run_fields",
    [
        {"status": "failed", "error": "reworded", "error_code": "diverged"},
        {"warnings": ["reworded"], "warning_codes": ["collapsed"]},
    ],
)
def test_a_private_report_shows_a_divergence_or_collapse_in_any_wording(tmp_path, run_fields):
    assert "reworded (1 run)" in write_page(tmp_path, **run_fields)


def test_a_private_report_shows_a_divergence_that_was_stored_without_a_code(tmp_path):
    assert "diverged: in round 2 (1 run)" in write_page(tmp_path, status="failed", error="diverged: in round 2")


def test_a_report_without_privacy_shows_the_text_of_any_failure(tmp_path):
    page = write_page(tmp_path, is_private=False, status="failed", error="out of memory", error_code="unfinished")
    assert "failed: out of memory" in page
