import pytest

from sser_hpc.errors import UserError
from tests.corpora.tables import LABELS, make_layout, make_manifest, make_rows, make_task


@pytest.mark.parametrize("class_set", ["common", "union"])
def test_four_class_copies_of_known_corpora_have_four_classes(class_set):
    task = make_task(make_layout("ravdess"), make_layout("emodb"), class_set=class_set)
    assert task.classes == list(LABELS)
    assert task.corpus_classes == {"ravdess": list(LABELS), "emodb": list(LABELS)}


def test_a_class_that_a_copy_of_the_target_lacks_is_not_common():
    assert make_task(make_layout("ravdess", (*LABELS, "fear")), make_layout("emodb")).classes == list(LABELS)


def test_the_union_has_the_classes_that_the_target_lacks():
    task = make_task(make_layout("ravdess", (*LABELS, "calm")), make_layout("emodb"), class_set="union")
    assert task.classes == sorted((*LABELS, "calm"))
    assert task.corpus_classes["emodb"] == list(LABELS)


@pytest.mark.parametrize("damaged_index", [0, 1])
def test_a_class_whose_clips_are_all_unusable_is_excluded(damaged_index):
    corpora = make_layout("ravdess"), make_layout("emodb")
    rejected = [clip.digest for clip in corpora[damaged_index].clips if clip.label == "neutral"]
    assert make_task(*corpora, rejected=rejected).classes == ["anger", "happiness", "sadness"]


def test_a_class_outside_the_training_split_is_excluded_and_its_clips_are_listed(tmp_path):
    test_rows = [(*row[:3], "test") for row in make_rows(2, (*LABELS, "fear"), prefix="t")]
    task = make_task(make_manifest(tmp_path, make_rows() + test_rows))
    assert task.classes == list(LABELS)
    assert [item.reason for item in task.left_out] == ["fear is not a class of this task"] * 4
    assert "no training clip is labelled `fear`" in task.warnings[0].text


def test_a_listed_class_without_clips_is_refused():
    with pytest.raises(UserError, match="no source has a usable clip labelled `fear`"):
        make_task(make_layout("emodb"), labels=[*LABELS, "fear"])


@pytest.mark.parametrize(
    ("speaker_count", "speakers"),
    [(10, ["p1"]), (10, ["p1", "p2"]), (10, ["p1"] * 5), (200, ["p1", "p2", "p3"])],
    ids=["one clip", "two clips", "one speaker", "under 1%"],
)
def test_a_small_class_is_refused_with_its_line(tmp_path, speaker_count, speakers):
    rows = make_rows(speaker_count)
    rows[5:5] = [(f"typo{index}", speaker, "angre", "") for index, speaker in enumerate(speakers)]
    with pytest.raises(UserError, match=r"`mine`, line 7: the label `angre`.*Did you mean `anger`"):
        make_task(make_manifest(tmp_path, rows))


def test_a_class_with_one_usable_clip_is_refused():
    source = make_layout("emodb")
    rejected = [clip.digest for clip in source.clips if clip.label == "neutral"][1:]
    with pytest.raises(UserError, match="`neutral` has only 1 clip"):
        make_task(source, rejected=rejected)


def test_a_small_class_that_the_spec_lists_is_kept(tmp_path):
    source = make_manifest(tmp_path, [*make_rows(), ("rare", "p1", "fear", "")])
    assert "fear" in make_task(source, labels=[*LABELS, "fear"]).classes


def test_one_target_clip_does_not_add_a_class(tmp_path):
    target = make_manifest(tmp_path, [("stray", "p1", "fear", ""), *make_rows()])
    with pytest.raises(UserError, match="`mine`, line 2: the label `fear` has only 1 clip"):
        make_task(make_layout("emodb", (*LABELS, "fear")), target)


def test_a_mistyped_target_label_is_not_scored_and_its_line_is_named(tmp_path):
    task = make_task(make_layout("emodb"), make_manifest(tmp_path, [("typo", "p1", "angre", ""), *make_rows()]))
    assert task.classes == list(LABELS)
    assert task.target[0].label == ""
    assert "line 2: `angre` is no class" in task.warnings[0].text
