import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile

from sser_hpc.corpora.downloads import download_corpus
from sser_hpc.errors import UserError
from tests.helpers import NO_FIGURES, run_cli, write_manifest, write_tone, write_tone_corpus


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The URL of an archive laid out like EmoDB's, and its checksum."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_tone(tmp_path / "archive/emodb/wav/03a01Fa.wav")
    shutil.make_archive(tmp_path / "emodb", "zip", tmp_path / "archive")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        checksum = hashlib.md5((tmp_path / "emodb.zip").read_bytes()).hexdigest()
        yield f"http://127.0.0.1:{server.server_port}/emodb.zip", f"md5:{checksum}"
        server.shutdown()


def test_a_downloaded_corpus_is_readable_and_is_not_downloaded_again(mirror, tmp_path):
    download_corpus(*mirror, tmp_path / "corpora/emodb")
    output = run_cli("corpus", "download", "EmoDB", "--root", tmp_path / "corpora", "--url", f"{mirror[0]}.absent").text
    assert "CC0" in output
    assert "has 1 clip." in output


def test_a_checksum_mismatch_leaves_no_files(mirror, tmp_path):
    root = tmp_path / "corpora"
    assert "does not match" in run_cli("corpus", "download", "emodb", "--root", root, "--url", mirror[0], status=1).text
    assert list(root.iterdir()) == []


def test_a_missing_url_leaves_no_files(mirror, tmp_path):
    root = tmp_path / "corpora"
    with pytest.raises(UserError, match="404"):
        download_corpus(f"{mirror[0]}.absent", mirror[1], root / "emodb")
    assert list(root.iterdir()) == []


def test_a_corpus_without_a_download_url_prints_instructions(tmp_path):
    assert "Git LFS" in run_cli("corpus", "download", "crema_d", "--root", tmp_path, status=1).text


def test_check_counts_usable_clips_and_lists_excluded_clips(tmp_path):
    rows = write_tone_corpus(tmp_path, ["03", "ann"])
    shutil.copy(rows[0][0], tmp_path / "copy.wav")
    soundfile.write(tmp_path / "quiet.wav", np.zeros(9000), 16_000)
    manifest = write_manifest(tmp_path / "m.csv", [*rows, ("copy.wav", "03", "sad"), ("quiet.wav", "03", "Angry")])
    output = " ".join(run_cli("corpus", "check", manifest).text.split())
    for fragment in "03 3 3 6", "all 6 6 12", "from 0.5 to 0.5 s", "copy.wav: the same audio as", "quiet.wav: silent":
        assert fragment in output


def test_git_lfs_pointers_produce_an_error_that_suggests_git_lfs_pull(tmp_path):
    directory = tmp_path / "CREMA-D/AudioWAV"
    directory.mkdir(parents=True)
    for speaker in range(1001, 1006):
        for label in "ANG", "SAD":
            pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{speaker}{label}\n"
            (directory / f"{speaker}_DFA_{label}_XX.wav").write_text(pointer)
    launch_arguments = (
        "launch",
        "jobs/hda.yaml",
        f"data={{root: {tmp_path}, source: crema-d, target: null}}",
        NO_FIGURES,
    )
    for command in (
        ("corpus", "check", "crema-d", "--root", tmp_path),
        (*launch_arguments, "--backend=local", "--out", tmp_path),
    ):
        assert "_XX.wav: a Git LFS pointer, not audio: run `git lfs pull`" in run_cli(*command, status=1).text


def test_the_delay_of_a_noisy_tone_is_about_a_quarter_of_its_period(tmp_path):
    waveform = 0.5 * np.sin(2 * np.pi * np.arange(16_000) / 40.3) + np.random.default_rng(0).normal(0, 0.1, 16_000)
    soundfile.write(tmp_path / "a.wav", waveform, 16_000)
    manifest = write_manifest(tmp_path / "m.csv", [("a.wav", "1", "")])
    assert "features.delay=10\n" in run_cli("corpus", "embedding", manifest).text
