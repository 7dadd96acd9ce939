"""Predicting segments. The reference is `predict` on a manifest of the same spans, which decodes each separately."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from sklearn.linear_model import RidgeClassifier

import sser_hpc
from benchmarks.timelines import Utterance, measure_accuracy, score_timeline
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.synthetic import CLASSES
from sser_hpc.errors import UserError
from sser_hpc.features import audio
from sser_hpc.inference.ensemble_format import write_ensemble_model
from sser_hpc.inference.model import Prediction
from sser_hpc.inference.prediction_table import list_outputs
from sser_hpc.inference.timelines import extraction, segment_predictors
from sser_hpc.reasons import ExclusionCode
from sser_hpc.training.ridge import LinearHead
from tests.features.media import encode, generate_noise
from tests.helpers import write_manifest
from tests.inference.timeline_fixtures import (
    PROBE,
    STORED_MODELS,
    copy_probe,
    generate_recording,
    generate_utterance,
    list_slots,
    write_recording,
)

LABELS = ["anger", None, "sadness", "happiness"]
SLOTS = [0, 2, 3]


@pytest.fixture(scope="module")
def model():
    return sser_hpc.load(PROBE)


def stack_outputs(predictions):
    return np.array([list_outputs(prediction) for prediction in predictions])


def predict_spans(model, segments, directory, speakers=None, **options):
    rows = [
        (segment.path, segment.start, segment.end, segment.channel, speaker)
        for segment, speaker in zip(segments, speakers or ["a"] * len(segments), strict=True)
    ]
    manifest = write_manifest(directory / "spans.csv", rows, ("path", "start", "end", "channel", "speaker"))
    return stack_outputs(model.predict(manifest, **options))


def create_model_directory(kind, directory):
    if kind == "by speaker":
        return copy_probe(directory, scaling="speaker")
    if kind == "regression":
        return copy_probe(directory, label_type="regression", format=3)
    if kind == "ensemble":
        write_ensemble_model(directory, [PROBE, copy_probe(directory.with_name("member"), deviation_weight=0.3)], None)
        return directory
    return STORED_MODELS / kind


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("probe", {}),
        ("dsan", {}),
        ("dsan", {"corpus": "synthetic-studio"}),
        ("dsan", {"fit_scaling": True}),
        ("by speaker", {}),
        ("regression", {}),
        ("ensemble", {}),
        pytest.param("federated", {}, marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_model_predicts_segments_as_it_does_their_spans(kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "_CPU_BATCH_SECONDS", 3)
    model = sser_hpc.load(create_model_directory(kind, tmp_path / "model"))
    timeline = model.predict_segments(write_recording(tmp_path / "a.wav", CLASSES[:5]), **options)
    assert (list_slots(timeline.segments), timeline.duration) == ([0, 1, 2, 3, 4], 15)
    expected = predict_spans(model, timeline.segments, tmp_path, **options)
    assert stack_outputs(timeline.segments) == pytest.approx(expected, abs=1e-4)


def test_an_array_gets_the_timeline_of_its_file_at_any_length(model, tmp_path, monkeypatch):
    path = write_recording(tmp_path / "a.wav", LABELS)
    expected = [replace(segment, path=None) for segment in model.predict_segments(path).segments]
    assert model.predict_segments(soundfile.read(path, dtype="int16")[0], 16_000).segments == expected
    long_array = np.zeros((audio.MAX_SECONDS + 1) * 8000, np.float32)
    with pytest.raises(UserError, match="predict_segments"):
        model.predict(long_array, 8000)
    monkeypatch.setattr(extraction, "segment_blocks", lambda blocks: [block for block in blocks if block.samples.any()])
    assert model.predict_segments(long_array, 8000).duration == audio.MAX_SECONDS + 1


def test_split_channels_are_segmented_and_predicted_separately(model, tmp_path):
    path = write_recording(tmp_path / "call.wav", ["anger", None, "fear"], [None, "sadness", "neutral"])
    segments = model.predict_segments(path, split_channels=True).segments
    slots_and_channels = zip(list_slots(segments), (segment.channel for segment in segments), strict=True)
    assert sorted(slots_and_channels) == [(0, 0), (1, 1), (2, 0), (2, 1)]
    assert list_slots(segments) == [0, 1, 2, 2]
    assert stack_outputs(segments) == pytest.approx(predict_spans(model, segments, tmp_path), abs=1e-4)
    assert list_slots(model.predict_segments(path).segments) == [0, 1, 2]


def test_each_channel_is_scaled_as_a_speaker(tmp_path):
    model = sser_hpc.load(create_model_directory("by speaker", tmp_path / "model"))
    path = write_recording(tmp_path / "call.wav", CLASSES[:3], CLASSES[3:])
    segments = model.predict_segments(path, split_channels=True).segments
    expected = predict_spans(model, segments, tmp_path, [f"party {segment.channel}" for segment in segments])
    assert stack_outputs(segments) == pytest.approx(expected, abs=1e-4)


def test_only_recordings_of_one_named_speaker_share_a_scaling(tmp_path):
    model = sser_hpc.load(create_model_directory("by speaker", tmp_path / "model"))
    paths = [write_recording(tmp_path / f"{index}.wav", CLASSES[index : index + 3]) for index in range(3)]
    manifest = write_manifest(tmp_path / "m.csv", zip(paths, ["Ann", "Bo", "Ann"], strict=True), ("path", "speaker"))
    first, second, third = model.predict_segments(manifest)
    segments = first.segments + third.segments
    assert stack_outputs(segments) == pytest.approx(predict_spans(model, segments, tmp_path), abs=1e-4)
    assert (second.segments, second.reason_code) == ([], ExclusionCode.TOO_SHORT)
    assert "5 or more speech segments, and it has 3" in second.reason


def test_a_scaling_of_many_segments_is_fitted_to_subsets_that_span_the_recording(tmp_path, monkeypatch):
    model = sser_hpc.load(create_model_directory("by speaker", tmp_path / "model"))
    subsets = []

    def record_subset(clips, store):
        subsets.append([clip.start for clip in clips])
        return np.array([store.read(clip.digest, "row")[0] for clip in clips])

    monkeypatch.setattr(model, "predict_probabilities", record_subset)
    minor_starts = range(0, 1200, 100)
    speakers = ["minor" if start in minor_starts else "major" for start in range(1200)]
    clips = [Clip("", "", speaker, "", start=start, digest=str(start)) for start, speaker in enumerate(speakers)]
    predictor = segment_predictors.FittingPredictor(model, tmp_path)
    for batch in clips[:700], clips[700:]:
        predictor.add_batch(batch, {clip.digest: {"row": np.array([[clip.start]])} for clip in batch})
    outputs = predictor.compute_outputs(clips)
    assert [outputs[clip.digest].item() for clip in clips] == list(range(1200))
    assert [len(subset) for subset in subsets] == [400] * 3
    assert [np.mean(subset) for subset in subsets] == pytest.approx([600] * 3, abs=60)
    assert any(set(minor_starts) <= set(subset) for subset in subsets)


@pytest.mark.parametrize(
    ("file_format", "codec", "has_silent_track"), [("mp3", "libmp3lame", False), ("mp4", "aac", True)]
)
def test_compressed_files_give_the_segments_of_the_track_with_speech(
    model, tmp_path, file_format, codec, has_silent_track
):
    samples = generate_recording(LABELS)
    tracks = [0 * samples, samples] if has_silent_track else [samples]
    (tmp_path / "a").write_bytes(encode(tracks, file_format, codec))
    assert list_slots(model.predict_segments(tmp_path / "a").segments) == SLOTS


def test_unusable_recordings_in_a_list_get_a_reason_and_the_others_a_timeline(model, tmp_path):
    speech = write_recording(tmp_path / "speech.wav", LABELS)
    (tmp_path / "cut.wav").write_bytes(speech.read_bytes()[:-50_000])
    soundfile.write(tmp_path / "noise.wav", generate_noise(32_000, 0.1), 16_000)
    soundfile.write(tmp_path / "silent.wav", np.zeros(32_000), 16_000)
    names = ["missing", "cut", "speech", "noise", "silent"]
    timelines = model.predict_segments([tmp_path / f"{name}.wav" for name in names])
    assert [timeline.reason_code for timeline in timelines] == ["unreadable", "truncated", None, "no_speech", "silent"]
    assert [list_slots(timeline.segments) for timeline in timelines] == [[], [], SLOTS, [], []]
    assert model.predict_segments(tmp_path / "noise.wav").segments == []
    with pytest.raises(UserError, match=r"cut\.wav: cut off"):
        model.predict_segments(tmp_path / "cut.wav")


def test_a_segment_that_the_extractor_rejects_is_listed_and_the_others_are_predicted(model, monkeypatch):
    extract_waveforms = model.extract_waveforms
    first_waveforms = []

    def reject_first_waveform(waveforms):
        first_waveforms.append(waveforms[0])
        if waveforms[0] is first_waveforms[0]:
            raise audio.UnusableAudioError("unvoiced", ExclusionCode.OTHER)
        return extract_waveforms(waveforms)

    monkeypatch.setattr(model, "extract_waveforms", reject_first_waveform)
    timeline = model.predict_segments(generate_recording(LABELS), 16_000)
    assert (list_slots(timeline.excluded_segments), list_slots(timeline.segments)) == (SLOTS[:1], SLOTS[1:])
    assert timeline.excluded_segments[0].reason == "unvoiced"


def test_progress_advances_towards_the_duration(model, tmp_path):
    reports = []
    model.predict_segments(write_recording(tmp_path / "a.wav", LABELS), on_progress=reports.append)
    assert [report.total_seconds for report in reports] == [12, 12]
    assert 0 < reports[0].seconds < 10 < reports[1].seconds <= 12


def test_a_timeline_finds_joined_utterances_and_scores_as_their_clips_do(tmp_path):
    clips = []
    for index, label in enumerate(CLASSES * 14):
        soundfile.write(tmp_path / f"{index}.wav", generate_utterance(label, index), 16_000)
        clips.append(Clip("new", str(tmp_path / f"{index}.wav"), "new", label))
    model = sser_hpc.load(PROBE)
    embeddings = model.embed([clip.path for clip in clips[:42]])
    embeddings[:, embeddings.shape[1] // 2 :] = 0  # band means only: deviations would overfit so few clips
    head = RidgeClassifier(alpha=0.1).fit(embeddings, [clip.label for clip in clips[:42]])
    # The stored head is too weak for its UAR to show an error.
    model.predictor = replace(model.predictor, head=LinearHead(np.vstack([head.coef_.T, head.intercept_])))
    scores = measure_accuracy(model, clips[42:], tmp_path, minutes=2)
    assert scores.found_fraction >= 0.95
    assert scores.timeline_uar >= scores.clip_uar - 0.03 > 0.5


def test_the_benchmark_counts_missed_and_merged_utterances_as_errors():
    utterances = [Utterance("", "", "anger", start, start + 2, start, start + 2) for start in (0, 3, 6, 9)]
    segments = [Prediction("", "anger", {}, start, end) for start, end in [(0, 4.5), (6, 6.5), (9, 11), (12, 13)]]
    scores = score_timeline(utterances, segments, ["anger"] * 4)
    assert (scores.found_fraction, scores.timeline_uar, scores.clip_uar) == (0.5, 0.5, 1)
    assert (scores.merged_count, scores.spurious_count) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["probe", "by speaker"])
def test_ten_times_the_length_allocates_little_more_memory(kind, tmp_path):
    model = sser_hpc.load(create_model_directory(kind, tmp_path / "model"))
    peaks = []
    for repeat_count in 1, 10, 100:  # the first loads the libraries
        soundfile.write(tmp_path / "a.wav", np.tile(generate_recording(CLASSES), repeat_count), 16_000)
        tracemalloc.start()
        timeline = model.predict_segments(tmp_path / "a.wav")
        timeline.write(tmp_path / "a.html")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(timeline.segments) == 6 * repeat_count
    assert peaks[2] - peaks[1] < 0.1 * (tmp_path / "a.wav").stat().st_size
