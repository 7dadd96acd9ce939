import pytest

import sser_hpc
from sser_hpc.cli.evaluation_output import print_evaluation
from sser_hpc.inference.evaluation import evaluate_model
from tests.helpers import ROOT, write_manifest, write_tone, write_tone_corpus


@pytest.fixture
def model():
    return sser_hpc.load(ROOT / "tests/stored/1/models/probe")


def test_a_partial_copy_of_a_known_corpus_is_predicted_over_the_classes_it_has(model, tmp_path):
    for index, name in enumerate(["03a01Wa", "03a01Ta", "08a01Wa", "08a01Ta"]):
        write_tone(tmp_path / f"emodb/wav/{name}.wav", 200 + 50 * index)
    probabilities = evaluate_model(model, "emodb", tmp_path).probabilities
    columns = [model.classes.index(label) for label in ("anger", "sadness")]
    assert probabilities[:, columns].sum(axis=1) == pytest.approx(1)


def test_the_output_names_unscored_classes_and_the_line_of_a_mistyped_label(model, tmp_path, capsys):
    rows = [(write_tone(tmp_path / "typo.wav", 90), "ann", "angre"), *write_tone_corpus(tmp_path, ["ann", "bo"])]
    evaluation = evaluate_model(model, str(write_manifest(tmp_path / "m.csv", rows)))
    print_evaluation(model, evaluation, as_json=False)
    output = " ".join(capsys.readouterr().out.split())
    assert "cover 2 of the 6 classes: no scored clip is labelled disgust, fear, happiness, neutral." in output
    assert "line 2: the label `angre`" in output


def test_an_unknown_speaker_is_not_scored_by_a_model_that_trained_on_a_manifest(model, tmp_path):
    model.description["sources"] = {"mine": {"seen": ["cy"], "unseen": []}}
    rows = [(write_tone(tmp_path / "extra.wav", 90), "Unknown", "anger"), *write_tone_corpus(tmp_path, ["ann"])]
    evaluation = evaluate_model(model, str(write_manifest(tmp_path / "m.csv", rows)))
    assert {clip.speaker for clip in evaluation.clips} == {"ann"}
    assert ["could be anyone" in item.reason for item in evaluation.left_out] == [True]
