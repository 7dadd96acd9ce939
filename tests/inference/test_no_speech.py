import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import sser_hpc
from sser_hpc.cli.main import app
from sser_hpc.errors import UserError
from tests.helpers import ROOT, generate_tone, write_manifest, write_tone, write_utterance

MODEL_DIRECTORY = ROOT / "tests/stored/1/hda"


@pytest.fixture(scope="module")
def model():
    return sser_hpc.load(MODEL_DIRECTORY)


@pytest.fixture
def files(tmp_path):
    return [write_tone(tmp_path / "hum.wav", 100, 2), write_utterance(tmp_path / "speech.wav")]


def test_a_tone_in_a_list_is_marked_and_does_not_affect_the_others(model, files):
    tone, speech = model.predict(files)
    assert (tone.reason_code, tone.predicted, tone.probabilities) == ("no_speech", None, {})
    assert speech.probabilities == pytest.approx(model.predict(files[1], require_speech=False).probabilities, abs=1e-5)


def test_a_single_file_or_array_without_speech_raises_with_the_opt_out(model, files):
    for arguments in (files[0],), (generate_tone(100, 2, 44_100), 44_100):
        with pytest.raises(UserError, match=r"no_speech.*require_speech=False") as error:
            model.predict(*arguments)
        assert error.value.reason.code == "no_speech"
        assert model.predict(*arguments, require_speech=False).predicted in model.classes


def test_embedding_and_feature_extraction_need_no_speech(model, files):
    assert len(model.embed(files)) == 2
    from_array = model.extract_features(*soundfile.read(files[0]))
    np.testing.assert_array_equal(model.extract_features(files[0])["frames"], from_array["frames"])


def test_the_command_names_a_recording_without_speech_unless_it_is_allowed(files):
    arguments = ["predict", str(MODEL_DIRECTORY), *map(str, files), "--csv"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 2)
    assert "hum.wav: no_speech" in result.stderr
    result = CliRunner().invoke(app, [*arguments, "--allow-non-speech"])
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 3)


def test_corpus_check_lists_a_clip_without_speech_and_still_counts_it(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["corpus", "check", str(write_manifest(tmp_path / "m.csv", [(file, "a", "anger") for file in files]))]
    output = CliRunner().invoke(app, arguments).stdout
    for fragment in "2 usable clips", "Left out: 0 clips", "Without speech: 1 of", "hum.wav: no_speech":
        assert fragment in output
    output = CliRunner().invoke(app, [*arguments, "--allow-non-speech"]).stdout
    assert "2 usable clips" in output
    assert "no_speech" not in output


def test_explain_refuses_a_file_without_speech_unless_it_is_allowed(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["explain", str(MODEL_DIRECTORY), str(files[0])]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code and not (tmp_path / "explanation.html").exists()
    assert "no_speech" in result.stderr and "--allow-non-speech" in result.stderr
    assert CliRunner().invoke(app, [*arguments, "--allow-non-speech"]).exit_code == 0
