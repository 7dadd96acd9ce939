import pytest

from tests.corpora.tables import LABELS, get_roles, make_layout, make_manifest, make_rows, make_task

UNKNOWN_SPEAKERS = [
    "",
    "Unknown",
    "UNK",
    "????",
    "--",
    "\u2013",
    "None",
    "N.A.",
    "<NA>",
    "unknown_speaker",
    "#REF!",
    "-1",
]


@pytest.mark.parametrize("speaker", UNKNOWN_SPEAKERS)
def test_a_clip_of_an_unknown_speaker_is_excluded(tmp_path, speaker):
    task = make_task(make_manifest(tmp_path, [*make_rows(), ("extra", speaker, "anger", "")]))
    assert "extra" not in get_roles(task)
    assert ["could be anyone" in item.reason for item in task.left_out] == [True]


@pytest.mark.parametrize("speaker", ["Nan", "Nana", "0", "1", "Anna", "unknown_7", "李"])
def test_a_name_is_not_classified_as_an_unknown_speaker(tmp_path, speaker):
    assert "extra" in get_roles(make_task(make_manifest(tmp_path, [*make_rows(), ("extra", speaker, "anger", "")])))


def test_a_missing_value_is_not_merged_with_a_name(tmp_path):
    corpus = make_manifest(tmp_path, [("a", "Nan", "anger", ""), ("b", "NaN", "anger", "")])
    assert [clip.speaker for clip in corpus.clips] == ["Nan", "NaN"]


@pytest.mark.parametrize(("distinct_speakers", "expected_label"), [(False, ""), (True, "anger")])
def test_an_unknown_target_speaker_may_be_a_training_speaker(tmp_path, distinct_speakers, expected_label):
    source = make_manifest(tmp_path, [*make_rows(), ("a", "Unknown", "anger", "")])
    target = make_manifest(tmp_path, [("b", "Unknown", "anger", ""), *make_rows(prefix="t")], "other")
    assert make_task(source, target, distinct_speakers=distinct_speakers).target[0].label == expected_label


def test_unknown_target_speakers_are_not_scaled_as_one_person(tmp_path):
    target = make_manifest(tmp_path, [("b", "?", "anger", ""), *make_rows(2)])
    task = make_task(make_layout("emodb"), target, sections={"probe": {"scaling": "speaker"}})
    assert {clip.speaker for clip in task.target} == {"p0", "p1"}


def test_labels_that_differ_by_an_accent_are_separate_classes(tmp_path):
    task = make_task(make_manifest(tmp_path, make_rows(labels=["má", "mà", "ma"])))
    assert task.classes == ["ma", "mà", "má"]
    assert "differ only in accents" in task.warnings[0].text


def test_each_merge_of_spellings_is_reported(tmp_path):
    rows = [*make_rows(), ("a", "Lê", "anger.", ""), ("b", "Le", "anger", "")]
    task = make_task(make_manifest(tmp_path, rows))
    assert task.classes == list(LABELS)
    assert [warning.text for warning in task.warnings] == [
        "`mine`: these spellings were merged into one speaker: `Lê` and `Le`.",
        "`mine`: these spellings were merged into one label: `anger` and `anger.`.",
    ]
