"""Excluded clips that are segments of one recording."""

import pytest

from tests.helpers import NO_FIGURES, launch_spec, write_manifest, write_tone, write_tone_corpus


@pytest.mark.slow
def test_each_unlabelled_segment_is_counted_and_listed(tmp_path):
    rows = [(*row, "", "") for row in write_tone_corpus(tmp_path, "abc")]
    recording = write_tone(tmp_path / "long.wav", 400)
    spans = [(0.0, 0.2), (0.2, 0.35), (0.35, 0.47)]
    rows += [(recording, "a", "", *span) for span in spans]
    manifest = write_manifest(tmp_path / "m.csv", rows, ("path", "speaker", "label", "start", "end"))
    overrides = f"data.source={manifest}", "features.set=logmel", NO_FIGURES
    outcome = launch_spec("jobs/own_recordings.yaml", tmp_path, *overrides)
    assert sorted((clip["start"], clip["end"]) for clip in outcome.results["left_out"]) == spans
    assert "Left out: 3 clips" in outcome.text
    assert "3 clips, each with its reason" in (outcome.directory / "report.html").read_text()
