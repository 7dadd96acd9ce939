"""The command `predict --segments`, and its CSV, label and HTML files."""

import base64
import csv
import io
import os
import re

import av
import numpy as np
import pytest

import sser_hpc
from sser_hpc.errors import UserError
from sser_hpc.features.audio.timeline import Block
from sser_hpc.inference.timelines import page as page_module
from sser_hpc.inference.timelines.sources import ArraySource
from tests.browser import open_page
from tests.helpers import read_csv, write_manifest
from tests.inference.timeline_fixtures import PROBE, copy_probe, generate_recording, invoke_predict, write_recording

HOSTILE_FILE_NAME = "=<img src=x onerror=alert(1)>\"'{{ 7 }}<!--<script>&amp;.wav"
HOSTILE_CLASSES = [f"={index}</script><b id=injected>\t\n\u2028x" for index in range(6)]
LABELS = ["anger", None, "sadness"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def read_labels(path):
    return [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]


def test_standard_output_the_csv_file_the_labels_and_the_dataframe_agree(tmp_path):
    write_recording(tmp_path / "a.wav", LABELS)
    result = invoke_predict(PROBE, "a.wav", "--segments", "--csv", "--to", "out/a.csv", "--to", "out/a.txt")
    rows = read_csv(tmp_path / "out/a.csv")
    assert list(csv.DictReader(io.StringIO(result.stdout))) == rows
    assert list(rows[0])[:5] == ["path", "predicted", "start", "end", "p_anger"]
    assert [int(float(row["start"])) for row in rows] == [0, 6]
    for row, (start, end, text) in zip(rows, read_labels(tmp_path / "out/a.txt"), strict=True):
        assert (float(start), float(end)) == (float(row["start"]), float(row["end"]))
        assert text == f"{row['predicted']} {float(row['p_' + row['predicted']]):.2f}"
    dataframe = sser_hpc.load(PROBE).predict_segments("a.wav").to_dataframe()
    assert dataframe.astype(str).to_dict("records") == rows


def test_hostile_names_stay_text_in_the_csv_file_and_the_labels(tmp_path):
    write_recording(tmp_path / HOSTILE_FILE_NAME, LABELS)
    model = copy_probe(tmp_path / "model", classes=HOSTILE_CLASSES)
    invoke_predict(model, HOSTILE_FILE_NAME, "--segments", "--to", "a.csv", "--to", "a.txt")
    first_row = read_csv(tmp_path / "a.csv")[0]
    class_index = np.argmax([float(first_row[f"p_{name}"]) for name in HOSTILE_CLASSES])
    assert (first_row["path"], first_row["predicted"]) == (f"'{HOSTILE_FILE_NAME}", f"'{HOSTILE_CLASSES[class_index]}")
    labels = read_labels(tmp_path / "a.txt")
    assert [len(fields) for fields in labels] == [3, 3]
    assert labels[0][2].startswith(f"'={class_index}</script><b id=injected>   x ")


def test_each_readable_recording_gets_its_own_files_and_an_unusable_one_is_named(tmp_path):
    write_recording(tmp_path / "in/a/call.wav", ["anger"], [None])
    write_recording(tmp_path / "in/b/call.wav", [None])
    (tmp_path / "in/empty.wav").touch()
    options = "--segments", "--split-channels", "--to", "out/{name}.txt", "--to", "out/all.csv"
    result = invoke_predict(PROBE, "in", *options, exit_code=1)
    assert re.findall(r"Left out: in/(\S+): (\w+)", result.stderr) == [
        ("b/call.wav", "no_speech"),
        ("empty.wav", "unreadable"),
    ]
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["a-call.wav.txt", "all.csv", "b-call.wav.txt"]
    assert read_labels(tmp_path / "out/a-call.wav.txt")[0][2].startswith("channel 0: ")
    assert read_labels(tmp_path / "out/b-call.wav.txt") == []
    assert [(row["path"], row["channel"]) for row in read_csv(tmp_path / "out/all.csv")] == [("in/a/call.wav", "0")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.wav --to a.csv", "--to needs --segments"),
        ("a.wav --split-channels", "--split-channels needs --segments"),
        ("a.wav --segments --to a.wav", "would overwrite the input"),
        ("list.csv --segments --to ./list.csv", "would overwrite the input list.csv"),
        ("list.csv --segments --to link.html", "would overwrite the input"),
        ("a.wav --segments --to spans.csv", "is not a timeline's output"),
        ("a.wav link.html --segments --to a.csv --to {name}.csv", "both name a.csv"),
        ("a.wav --segments --to a.json", "ends in .csv, .txt (Audacity labels) or .html"),
        ("a.wav --segments --to .", "is a directory"),
        ("a.wav --segments --to a.wav/a.csv", "is not a writable directory"),
        ("a.wav link.html --segments --to a.txt", "--to {name}.txt"),
        ("a.wav --segments --to a.html", "and the limit is"),
        ("a.wav --segments --fit-scaling", "This one scales by source"),
        ("spans.csv --segments", "is already a segment"),
    ],
)
def test_invalid_arguments_are_refused_and_change_no_file(tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(page_module, "MAX_PAGE_HOURS", 1 / 3600)
    (tmp_path / "link.html").symlink_to(write_recording(tmp_path / "a.wav", ["anger"]))
    write_manifest(tmp_path / "list.csv", [["a.wav"]], ["path"])
    write_manifest(tmp_path / "spans.csv", [["a.wav", 0, 1]], ["path", "start", "end"])
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in invoke_predict(PROBE, *arguments.split(), exit_code=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_writing_from_python_replaces_neither_the_recording_nor_a_page_after_a_failure(tmp_path):
    recording = write_recording(tmp_path / "recording.html", ["anger"])
    timeline = sser_hpc.load(PROBE).predict_segments(recording)
    with pytest.raises(UserError, match="would overwrite the input"):
        timeline.write(recording)
    timeline.write("page.html")
    previous_page = (tmp_path / "page.html").read_text()
    recording.unlink()
    with pytest.raises(UserError, match="Cannot open"):
        timeline.write("page.html")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"page.html": previous_page}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "path,start,end,speaker,label\na.wav,0,1,Ann,anger\n"),
        ("a.csv", "path,predicted,start,end,p_anger,label\na.wav,anger,0,1,1,fear\n"),
        ("a.txt", "A transcript.\n"),
        ("a.txt", "0.000000\t1.000000\tanger 0.90\n2.000000\t3.000000\tfear\n"),
        ("a.html", "<!doctype html>\n<title>Report</title>\n"),
    ],
)
def test_a_users_file_is_not_replaced(tmp_path, name, content):
    timeline = sser_hpc.load(PROBE).predict_segments(generate_recording(["anger"]), 16_000)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match="is not a timeline's output"):
        timeline.write(name)
    assert (tmp_path / name).read_text() == content


@pytest.mark.parametrize("fields", [{"classes": HOSTILE_CLASSES}, {"label_type": "regression", "format": 3}])
def test_another_models_outputs_are_replaced_under_the_longest_file_name(tmp_path, fields):
    samples = generate_recording(["anger"])
    first_timeline = sser_hpc.load(copy_probe(tmp_path / "model", **fields)).predict_segments(samples, 16_000)
    second_timeline = sser_hpc.load(PROBE).predict_segments(samples, 16_000, split_channels=True)
    for suffix in ".csv", ".txt", ".html":
        path = tmp_path / f"{'ż' * 125}{suffix}"
        contents = []
        for timeline in first_timeline, second_timeline, first_timeline:
            timeline.write(path)
            contents.append(path.read_bytes())
        assert contents[0] != contents[1] != contents[2]


def test_a_page_of_equal_file_names_omits_their_common_directory(tmp_path):
    for name in "a", "b":
        write_recording(tmp_path / "confidential" / name / "call.wav", ["anger"])
    invoke_predict(PROBE, tmp_path / "confidential", "--segments", "--to", "a.html")
    assert re.findall(r'"name": "(.*?)"', (tmp_path / "a.html").read_text()) == ["a/call.wav", "b/call.wav"]


@pytest.mark.parametrize(("slot_count", "has_hint"), [(1, False), (11, True)])
def test_one_prediction_for_a_long_recording_suggests_segments(tmp_path, slot_count, has_hint):
    write_recording(tmp_path / "a.wav", ["anger"] + [None] * (slot_count - 1))
    assert ("add --segments" in invoke_predict(PROBE, "a.wav").stderr) == has_hint


def decode_page_audio(path):
    chunks = re.findall(r'data-recording="0">([^<]*)<', path.read_text())
    with av.open(io.BytesIO(b"".join(map(base64.b64decode, chunks)))) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])[::3]  # from 48 kHz


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.01, 0), (32_768, 0), (1, 20_000)])
def test_the_pages_audio_is_the_recording_at_its_times_and_at_an_audible_level(tmp_path, monkeypatch, gain, offset):
    samples = generate_recording(LABELS)
    blocks = [Block(offset, gain * samples[:, None], 16_000)]  # as for a video whose sound starts late
    monkeypatch.setattr(ArraySource, "iterate_blocks", lambda *_: iter(blocks))
    sser_hpc.load(PROBE).predict_segments(samples, 16_000).write("a.html")
    decoded = decode_page_audio(tmp_path / "a.html")
    assert len(decoded) == pytest.approx(offset + len(samples), abs=160)
    energies = [np.square(wave[:128_000]).reshape(-1, 320).sum(axis=1) for wave in (samples, decoded[offset:])]
    assert np.corrcoef(energies)[0, 1] > 0.95
    assert 0.4 < np.abs(decoded).max() < 1.3


def wait_for_audio(page, condition):
    page.wait_for_function(f"() => {{ const audio = document.querySelector('audio'); return {condition}; }}")


def test_the_page_plays_and_seeks_in_a_browser_and_shows_hostile_names_as_text(tmp_path):
    write_recording(tmp_path / HOSTILE_FILE_NAME, LABELS, [None, "fear", None])
    (tmp_path / "<i>.wav").touch()
    model = copy_probe(tmp_path / "model", classes=HOSTILE_CLASSES)
    options = "--segments", "--split-channels", "--to", "a.html", "--to", "a.csv"
    invoke_predict(model, "<i>.wav", HOSTILE_FILE_NAME, *options, exit_code=1)
    last_row = read_csv(tmp_path / "a.csv")[-1]
    with open_page(tmp_path / "a.html") as page:
        assert page.text_content("h1") == HOSTILE_FILE_NAME
        assert page.locator("#legend bdi").all_text_contents() == HOSTILE_CLASSES
        assert page.locator("img, i, #injected").count() == 0
        assert page.locator("tbody td:nth-child(4)").all_text_contents() == ["0", "1", "0"]
        wait_for_audio(page, "Math.abs(audio.duration - 9) < 0.1")

        page.keyboard.press("Space")
        wait_for_audio(page, "audio.currentTime > 0.2")
        page.keyboard.press("Space")
        label_width = 104
        plot_width = page.locator("#detail").bounding_box()["width"] - label_width
        page.click("#detail", position={"x": label_width + plot_width * 4 / 9, "y": 300})
        wait_for_audio(page, "audio.paused && !audio.seeking && Math.abs(audio.currentTime - 4) < 0.05")
        assert ", channel 1: " in page.text_content("#current")

        page.keyboard.press("n")
        wait_for_audio(page, f"audio.paused && audio.currentTime >= {last_row['end']} && !audio.ended")
        assert page.locator("tbody tr").last.get_attribute("aria-current") == "true"

        page.select_option("#recording", index=0)
        assert page.text_content("h1") == "<i>.wav"
        assert "the file is empty" in page.text_content("#error")
