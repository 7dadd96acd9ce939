import random

import pytest
from pydantic import ValidationError

from sser_hpc.corpora.readers.registry import LAYOUTS
from sser_hpc.errors import UserError
from sser_hpc.spec.labels import EMOTIONS
from tests.corpora.tables import LABELS, get_roles, make_layout, make_manifest, make_private_task, make_rows


@pytest.mark.parametrize("label", ["p03 relapsed", "fear", ""])
@pytest.mark.parametrize(("labels", "expected"), [(None, EMOTIONS), ([*LABELS, "fear"], sorted([*LABELS, "fear"]))])
def test_a_manifests_classes_do_not_depend_on_its_rows(tmp_path, label, labels, expected):
    task = make_private_task(make_manifest(tmp_path, [*make_rows(), ("extra", "p3", label, "")]), labels=labels)
    assert task.classes == list(expected)
    assert task.corpus_classes == {"mine": list(expected)}


def test_a_layouts_classes_are_the_published_ones():
    assert make_private_task(make_layout("emodb")).corpus_classes == {"emodb": LAYOUTS["emodb"].classes}


def test_one_rows_spelling_does_not_rename_a_listed_class(tmp_path):
    rows = [*make_rows(labels=["1.0", "2.0"]), ("extra", "p3", "1", "")]
    assert len(get_roles(make_private_task(make_manifest(tmp_path, rows), labels=["1.0", "2.0"]))) == len(rows)


def test_a_class_outside_the_public_list_must_be_listed(tmp_path):
    with pytest.raises(UserError, match=r"`stressed`.*data\.labels"):
        make_private_task(make_manifest(tmp_path, make_rows(labels=[*LABELS, "stressed"])))


def test_a_misspelling_in_the_listed_classes_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"`angre`\. Did you mean `anger`"):
        make_private_task(make_manifest(tmp_path, make_rows()), labels=["angre", "neutral", "sadness"])


@pytest.mark.parametrize("data", [{}, {"folds": 3}, {"folds": [["p0"], ["p1"]]}, {"validation": 0}])
def test_one_row_never_changes_another_rows_role_between_accepted_tables(tmp_path, data):
    rng = random.Random(0)
    compared_count = 0
    for _ in range(60):
        rows = make_rows(rng.randint(5, 12), LABELS[:2])
        rows += [(f"x{index}", "x", "anger", rng.choice(["", "", "test"])) for index in range(rng.randint(0, 2))]
        added = ("added", rng.choice(["p1", "P1.", "x", "new"]), "anger", rng.choice(["", "", "test", "validation"]))
        try:
            before = get_roles(make_private_task(make_manifest(tmp_path, rows), **data))
            after = get_roles(make_private_task(make_manifest(tmp_path, [added, *rows]), **data))
        except UserError:
            continue
        after.pop("added", None)
        assert after == before
        compared_count += 1
    assert compared_count >= 5


def test_a_speakers_only_clip_is_refused_where_speakers_are_drawn(tmp_path):
    with pytest.raises(UserError, match="line 2: this is the only clip of speaker `solo`"):
        make_private_task(make_manifest(tmp_path, [("extra", "solo", "anger", ""), *make_rows()]))


def test_a_speakers_only_clip_is_accepted_where_the_manifest_fixes_the_splits(tmp_path):
    rows = [("extra", "solo", "anger", ""), *make_rows(), *((*row[:3], "test") for row in make_rows(2, prefix="t"))]
    assert get_roles(make_private_task(make_manifest(tmp_path, rows), validation=0))["extra"] == "train"


def test_leaky_splits_are_refused():
    with pytest.raises(ValidationError, match=r"data\.leaky"):
        make_private_task(make_layout("emodb"), leaky=True)


@pytest.mark.parametrize(("unit", "unit_count"), [("utterance", 80), ("client", 5)])
def test_delta_is_at_most_a_tenth_of_one_over_the_unit_count(unit, unit_count):
    source = make_layout("emodb")
    limit = 1 / (10 * unit_count)
    assert len(make_private_task(source, {"unit": unit, "delta": 0.99 * limit}, validation=0, test=0).train) == 80
    with pytest.raises(UserError, match=rf"privacy\.delta .* too large for {unit_count} "):
        make_private_task(source, {"unit": unit, "delta": 1.01 * limit}, validation=0, test=0)


@pytest.mark.parametrize(("folds", "advice"), [(2, "list each fold's"), ([["p0"], ["p1"]], "set data.validation=0")])
def test_the_advice_on_one_clip_speakers_works_under_folds(tmp_path, folds, advice):
    source = make_manifest(tmp_path, [("x", "solo", "anger", ""), ("y", "other", "anger", ""), *make_rows()])
    with pytest.raises(UserError, match=rf"one clip \(2 of 12\), or {advice}"):
        make_private_task(source, folds=folds)
    assert get_roles(make_private_task(source, folds=[["p0"], ["p1"]], validation=0))["x"] == "train"
