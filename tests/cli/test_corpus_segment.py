import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from sser_hpc.cli.main import app
from sser_hpc.corpora.readers.manifest import read_manifest
from tests.helpers import generate_utterance, read_csv, write_tone, write_utterance

RUN_WITHOUT_TORCH = """
import sys
from sser_hpc.cli.main import app
sys.modules["torch"] = None  # importing it now fails, in worker processes too
for arguments in ["corpus", "segment", "a.wav"], ["corpus", "check", "segments.csv"]:
    assert not app(arguments, standalone_mode=False)
"""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_segment(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["corpus", "segment", *arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_each_channel_gets_its_own_rows(tmp_path):
    samples = np.zeros((8 * 16_000, 2))
    for channel, start in (1, 16_000), (0, 80_000):
        utterance = generate_utterance(channel)
        samples[start : start + len(utterance), channel] = utterance
    soundfile.write("call.wav", samples, 16_000)
    run_segment("call.wav", "--split-channels")
    clips = read_manifest("calls", tmp_path / "segments.csv").clips
    assert [clip.channel for clip in clips] == [1, 0]
    assert [clip.start for clip in clips] == pytest.approx([0.72, 4.72], abs=0.2)  # with their padding


@pytest.mark.parametrize("manifest", ["audio/m.csv", "other/m.csv", "link/m.csv"])
def test_awkward_names_are_read_back_from_another_directory(tmp_path, monkeypatch, manifest):
    names = ["=1+1.wav", "-a.wav", "~root/a.wav", " space.wav", 'a,"b";c.wav', "Müller.wav", "c:/a.wav", "'=a.wav"]
    files = [write_utterance(tmp_path / "audio" / name) for name in names]
    Path("other/nested").mkdir(parents=True)
    Path("link").symlink_to("other/nested")
    run_segment("audio", "audio/=1+1.wav", "--to", manifest)
    monkeypatch.chdir("/")
    assert sorted(clip.path for clip in read_manifest("m", tmp_path / manifest).clips) == sorted(map(str, files))
    assert not [row for row in read_csv(tmp_path / manifest) if row["path"][0] in "=+-@'"]


def test_unusable_recordings_are_named_and_the_others_are_listed(tmp_path):
    for name in "good.wav", "back\\slash.wav", "line\nbreak.wav", "latin.wav":
        write_utterance(tmp_path / name)
    Path("latin.wav").rename(os.fsdecode(b"\xe9.wav"))
    write_tone(tmp_path / "tone.wav")
    Path("empty.wav").touch()
    errors = run_segment(".", exit_code=1).stderr
    assert [row["path"] for row in read_csv(tmp_path / "segments.csv")] == ["good.wav"]
    assert errors.count("rename it") == 3
    assert "tone.wav: no_speech" in errors
    assert "empty.wav: unreadable" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.wav", "--to", "labelled.csv"], "already exists"),
        (["a.wav", "--to", "a.wav"], "ends in .csv"),
        (["a.wav", "--to", "absent/m.csv"], "not a writable directory"),
        (["a.wav", "--max-seconds", "nan"], "from 1 to 600 s"),
        (["absent.wav"], "no file or directory"),
        (["a.wav"], "was not written"),
    ],
)
def test_a_refusal_changes_no_file(tmp_path, arguments, message):
    write_tone(tmp_path / "a.wav")
    Path("labelled.csv").write_text("path,label\n")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run_segment(*arguments, exit_code=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_corpus_check_accepts_the_manifest_and_neither_command_imports_torch(tmp_path):
    write_utterance(tmp_path / "a.wav")
    output = subprocess.check_output([sys.executable, "-c", RUN_WITHOUT_TORCH], text=True)
    assert "1 usable clip " in output
    assert "no_speech" not in output
