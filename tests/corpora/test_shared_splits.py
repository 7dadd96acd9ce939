import pytest

from sser_hpc.errors import UserError
from sser_hpc.methods.registry import METHODS
from sser_hpc.spec.expansion import expand_grid
from sser_hpc.spec.loader import load_spec
from tests.corpora.tables import LABELS, get_roles, make_layout, make_manifest, make_private_task, make_rows, make_task
from tests.helpers import ROOT


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"extract", "custom", "hda"}))
def test_every_method_gets_the_classes_and_splits_of_hda_from_the_same_data_section(tmp_path, method):
    source = make_manifest(tmp_path, make_rows() + make_rows(3, ["boredom"], prefix="b"))
    data = {"class_set": "common", "test_with_target": False}
    expected, actual = (make_task(source, make_layout("ravdess"), method=name, **data) for name in ("hda", method))
    assert actual.classes == expected.classes
    assert get_roles(actual) == get_roles(expected)


def test_privacy_does_not_change_the_splits(tmp_path):
    source = make_manifest(tmp_path, make_rows())
    assert get_roles(make_private_task(source)) == get_roles(make_task(source))


def test_the_first_spelling_of_a_speaker_does_not_change_the_splits(tmp_path):
    rows = make_rows(prefix="Zoë_")
    respelled = [(path, speaker.replace("Zoë_", "zoe "), *rest) for path, speaker, *rest in rows]
    assert get_roles(make_task(make_manifest(tmp_path, respelled))) == get_roles(
        make_task(make_manifest(tmp_path, rows))
    )


def test_folds_exclude_a_manifests_test_split_and_test_every_other_speaker_once(tmp_path):
    test_rows = [(*row[:3], "test") for row in make_rows(2, prefix="t")]
    source = make_manifest(tmp_path, make_rows(6) + test_rows)
    tasks = [make_task(source, folds=3, fold=fold) for fold in range(3)]
    for task in tasks:
        assert get_roles(task).keys() == {row[0] for row in make_rows(6)}
        assert ["test split" in item.reason for item in task.left_out] == [True] * 4 * len(LABELS)
    assert sorted(clip.digest for task in tasks for clip in task.test) == sorted(row[0] for row in make_rows(6))


def test_a_listed_fold_cannot_name_a_speaker_of_the_test_split(tmp_path):
    source = make_manifest(tmp_path, make_rows(6) + [(*row[:3], "test") for row in make_rows(1, prefix="t")])
    with pytest.raises(UserError, match="`test` split"):
        make_task(source, folds=[["t0"], ["p1"]])


@pytest.mark.parametrize(
    ("method", "class_count", "test_speaker_count"), [("federated", 5, 2), ("private_head", 5, 2), ("probe", 4, 0)]
)
def test_a_method_with_clients_keeps_all_source_classes_and_test_speakers(method, class_count, test_speaker_count):
    task = make_task(make_layout("emodb", (*LABELS, "boredom")), make_layout("ravdess"), method=method, test=None)
    assert (len(task.classes), len({clip.speaker for clip in task.test})) == (class_count, test_speaker_count)


def test_a_manifest_of_training_speakers_gives_no_default_test_split_beside_a_target(tmp_path):
    source = make_manifest(tmp_path, [(*row[:3], "train") for row in make_rows()])
    assert make_task(source, make_layout("ravdess"), method="federated").test == []


@pytest.mark.parametrize(("overrides", "expected"), [([], ("union", True)), (["method=probe"], ("common", False))])
def test_variants_inherit_the_data_defaults_of_the_top_level_method(overrides, expected):
    variants = "grid.variants={a: {method: private_head}, b: {method: probe}}"
    cells = expand_grid(load_spec(ROOT / "jobs/federated.yaml", [*overrides, "features.set=encoder", variants]))
    assert [(cell.spec.data.class_set, cell.spec.data.test_with_target) for cell in cells] == [expected] * 2
