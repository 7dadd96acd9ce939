import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sser_hpc.corpora.clips import Clip, Corpus
from sser_hpc.corpora.screening import ExtractionIndex
from sser_hpc.corpora.task import build_task
from sser_hpc.errors import UserError
from sser_hpc.spec.schema import Spec


def make_corpus(name, speakers, labels=("anger", "fear", "sadness"), origin="layout"):
    """Return a corpus with one clip per speaker and label. `speakers` is a count or a sequence of names."""
    if isinstance(speakers, int):
        speakers = map(str, range(1, speakers + 1))
    clips = [
        Clip(name, f"/{name}/wav/{speaker}{label}", speaker, label, digest=f"{name}{speaker}{label}")
        for speaker in speakers
        for label in labels
    ]
    return Corpus(name, clips, sorted(labels), origin=origin)


def make_hda_task(source, target=None, extraction_index=None, **data):
    spec = Spec(name="t", method="hda", data={"source": "a", "target": "b" if target else None, **data})
    return build_task(spec, {"a": source, "b": target}, extraction_index or ExtractionIndex())


def get_speakers(clips):
    return {clip.speaker for clip in clips}


@given(st.integers(6, 40), st.floats(0, 0.3), st.floats(0, 0.3), st.integers(0, 99))
def test_splits_are_speaker_disjoint_and_cover_all_clips(speaker_count, validation, test, seed):
    task = make_hda_task(make_corpus("a", speaker_count), validation=validation, test=test, split_seed=seed)
    splits = task.train, task.validation, task.test
    assert sum(len(get_speakers(split)) for split in splits) == speaker_count
    assert sum(map(len, splits)) == 3 * speaker_count
    assert (bool(task.validation), bool(task.test)) == (validation > 0, test > 0)


@given(st.integers(6, 30), st.integers(2, 6))
def test_folds_test_each_speaker_once_in_order(speaker_count, fold_count):
    fold_speakers = [
        sorted(
            map(
                int,
                get_speakers(make_hda_task(make_corpus("a", speaker_count), folds=fold_count, fold=fold_index).test),
            )
        )
        for fold_index in range(fold_count)
    ]
    assert [speaker for fold in fold_speakers for speaker in fold] == list(range(1, speaker_count + 1))


def make_split_corpus():
    unsplit = make_corpus("a", 6)
    clips = [replace(clip, split="test" if clip.speaker == "4" else "train") for clip in unsplit.clips]
    return replace(unsplit, clips=clips)


def test_listed_folds_determine_the_test_speakers():
    assert get_speakers(make_hda_task(make_corpus("a", 6), folds=[["01"], ["02", "5"]], fold=1).test) == {"2", "5"}


def test_the_split_column_determines_the_test_speakers():
    assert get_speakers(make_hda_task(make_split_corpus()).test) == {"4"}


def test_a_speaker_in_two_splits_is_refused():
    source = make_split_corpus()
    with pytest.raises(UserError, match="speaker 1 is in both"):
        make_hda_task(replace(source, clips=[replace(source.clips[0], split="test"), *source.clips[1:]]))


def test_only_the_leaky_diagnostic_shares_speakers():
    task = make_hda_task(make_corpus("a", 10), leaky=True)
    assert get_speakers(task.train) & get_speakers(task.test)


def test_one_speaker_is_too_few():
    with pytest.raises(UserError, match="`a` has only one speaker"):
        make_hda_task(make_corpus("a", 1))


def test_classes_are_those_in_common_after_merging_and_adaptation_keeps_the_other_target_clips():
    source, target = (
        make_corpus("a", 4, ["anger", "calm", "fear"]),
        make_corpus("b", 2, ["anger", "neutral", "boredom"]),
    )
    task = make_hda_task(source, target, merge={"Calm": "neutral"})
    assert task.classes == ["anger", "neutral"]
    assert [clip.label for clip in task.target] == ["anger", "neutral", ""] * 2
    assert len(make_hda_task(source, target, merge={"calm": "neutral"}, closed_set=True).target) == 4


@given(st.integers(0, 999))
def test_the_task_with_hidden_labels_does_not_depend_on_target_labels(seed):
    source, target = make_corpus("a", 4), make_corpus("b", 3, ["anger", "fear", "boredom"])
    extraction_index = ExtractionIndex(sounds={"b1anger": "same", "b2anger": "same"})
    labels = [clip.label for clip in target.clips]
    random.Random(seed).shuffle(labels)
    shuffled = replace(
        target, clips=[replace(clip, label=label) for clip, label in zip(target.clips, labels, strict=True)]
    )
    assert (
        make_hda_task(source, shuffled, extraction_index).hide_labels()
        == make_hda_task(source, target, extraction_index).hide_labels()
    )


def test_duplicate_conflicting_and_rejected_clips_are_excluded_with_a_reason():
    audio_hashes = {"a1anger": "x", "a2anger": "x", "a1fear": "y", "a1sadness": "y", "a3fear": "z", "b1fear": "z"}
    task = make_hda_task(make_corpus("a", 5), make_corpus("b", 1), ExtractionIndex(audio_hashes, {"a4fear": "silent"}))
    conflict = "the same audio is listed under conflicting labels (fear, sadness)"
    assert {item.path[7:]: item.reason for item in task.left_out} == {
        "2anger": "the same audio as /a/wav/1anger",
        "1fear": conflict,
        "1sadness": conflict,
        "3fear": "the same audio is in the target",
        "4fear": "silent",
    }
    assert len(task.train + task.validation) == 10


def test_a_named_speaker_in_two_manifests_is_refused_unless_declared_distinct():
    names = ["ann", "bo", "cy"]
    source, target = make_corpus("a", names, origin="manifest"), make_corpus("b", ["Bo"], origin="manifest")
    with pytest.raises(UserError, match="Speaker `bo` is in both"):
        make_hda_task(source, target)
    assert make_hda_task(source, target, distinct_speakers=True).target


def test_equal_speaker_numbers_in_two_manifests_get_a_warning():
    [warning] = make_hda_task(make_corpus("a", 3, origin="manifest"), make_corpus("b", 2, origin="manifest")).warnings
    assert "speaker numbers 1, 2." in warning.text


@pytest.mark.parametrize(("names", "speaker_counts"), [(("a", "b"), (4, 4)), (("my_train", "my_test"), (4, 2))])
def test_equal_numbers_are_refused_where_the_manifests_look_like_parts_of_one_corpus(names, speaker_counts):
    with pytest.raises(UserError, match="Speaker `1` is in both"):
        make_hda_task(
            *(
                make_corpus(name, speaker_count, origin="manifest")
                for name, speaker_count in zip(names, speaker_counts, strict=True)
            )
        )


def test_a_partly_labelled_target_does_not_silently_change_the_classes():
    labeled = make_corpus("b", 2, ("anger", "fear"))
    partly_labeled = replace(labeled, clips=[replace(labeled.clips[0], label=""), *labeled.clips[1:]], classes=[])
    with pytest.raises(UserError, match="may or may not have `sadness`"):
        make_hda_task(make_corpus("a", 4), partly_labeled)
    assert (
        make_hda_task(make_corpus("a", 4), partly_labeled, labels=["anger", "fear"]).classes
        == make_hda_task(make_corpus("a", 4), labeled).classes
    )


@pytest.mark.parametrize("last_split", ["", "validation", "test"])
def test_a_split_that_a_manifest_lacks_is_drawn_from_its_speakers(last_split):
    source = make_corpus("a", 7)
    clips = [replace(clip, split=last_split if clip.speaker == "7" else "train") for clip in source.clips]
    task = make_hda_task(replace(source, clips=clips))
    assert [len(get_speakers(split)) for split in (task.train, task.validation, task.test)] == [5, 1, 1]
    assert "7" in get_speakers(getattr(task, last_split or "test"))


def test_clips_of_an_unknown_speaker_are_not_used_since_they_could_be_a_test_speakers():
    task = make_hda_task(make_corpus("a", ["Nan", "bo", "cy", "NA", "?"], origin="manifest"))
    assert get_speakers(task.train + task.validation + task.test) == {"Nan", "bo", "cy"}
    assert ["could be anyone" in item.reason for item in task.left_out] == [True] * 6


def test_an_excluded_label_or_a_synthetic_target_gets_a_warning():
    source = make_corpus("a", 6, ("anger", "fear", "joy"), origin="manifest")
    assert not make_hda_task(source).warnings
    for task, expected in [
        (
            make_hda_task(source, make_corpus("b", "xy", ("anger", "fear", "happiness"))),
            "`joy` is no class of this task",
        ),
        (make_hda_task(source, make_corpus("b", "xy", source.classes, origin="synthetic")), "set data.target=null"),
    ]:
        assert [expected in warning.text for warning in task.warnings] == [True]


def test_smaller_training_fractions_nest():
    half, quarter = (
        make_hda_task(make_corpus("a", 8), validation=0, test=0, train_fraction=fraction).train
        for fraction in (0.5, 0.25)
    )
    assert (len(half), len(quarter)) == (12, 6)
    assert all(clip in half for clip in quarter)
