import pytest

from sser_hpc.corpora.known_corpora import read_layout
from sser_hpc.errors import UserError


def create_and_read_layout(tmp_path, name, directory, *paths):
    for path in paths:
        (tmp_path / directory / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / directory / path).touch()
    return read_layout(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "directory", "path", "speaker", "label"),
    [
        *[
            ("emodb", "EmoDB", f"wav/03a01{letter}a.wav", "03", label)
            for letter, label in zip(
                "WLEAFTN", ["anger", "boredom", "disgust", "fear", "happiness", "sadness", "neutral"], strict=True
            )
        ],
        ("ravdess", "RAVDESS", "extra/Actor_12/03-01-06-01-02-01-12.WAV", "12", "fear"),
        ("ravdess", "Audio_Speech_Actors_01-24", "Actor_01/03-01-02-01-01-01-01.flac", "01", "calm"),
        ("crema-d", "CREMA-D", "AudioWAV/1040_ITH_SAD_X.wav", "1040", "sadness"),
        ("enterface", "enterface", "enterface database/subject 11/anger/sentence 1/s12_ha_1.avi", "11", "anger"),
        ("casia", "CASIA", "liuchanhg/angry/201.wav", "liuchanhg", "anger"),
        ("casia", "casia", "201-happy-wangzhe.wav", "wangzhe", "happiness"),
    ],
)
def test_a_path_gives_its_speaker_and_label(tmp_path, name, directory, path, speaker, label):
    [clip] = create_and_read_layout(tmp_path, name, directory, path).clips
    assert (clip.speaker, clip.label) == (speaker, label)


def test_duplicates_songs_and_unrecognized_paths_are_excluded_and_system_files_ignored(tmp_path):
    stem = "Actor_01/03-01-05-01-01-01-01"
    excluded_paths = f"again/{stem}.wav", f"{stem}.mp3", "Actor_01/03-02-05-01-01-01-01.wav", "notes.wav"
    corpus = create_and_read_layout(
        tmp_path, "ravdess", "ravdess", f"{stem}.wav", *excluded_paths, "Actor_01/._x.wav", "readme.txt"
    )
    assert [clip.path for clip in corpus.clips] == [f"{tmp_path}/ravdess/{stem}.wav"]
    reasons = {item.path.removeprefix(f"{tmp_path}/ravdess/"): item.reason for item in corpus.left_out}
    assert [reasons.pop(path)[:12] for path in excluded_paths] == [
        "another copy",
        "another copy",
        "a song or vi",
        "its path is ",
    ]
    assert not reasons


def test_uncut_enterface_recordings_are_excluded(tmp_path):
    corpus = create_and_read_layout(
        tmp_path, "enterface", "enterface", "subject 6/fear/s6_fe.avi", "subject 7/fear/sentence 2/a.avi"
    )
    assert [clip.speaker for clip in corpus.clips] == ["7"]
    assert "uncut" in corpus.left_out[0].reason


def test_a_missing_corpus_is_named(tmp_path):
    with pytest.raises(UserError, match="`emodb` is missing"):
        read_layout("emodb", tmp_path)


def test_a_corpus_without_matching_paths_is_refused_with_an_example(tmp_path):
    with pytest.raises(UserError, match="no audio laid out like wav/03a01Fa"):
        create_and_read_layout(tmp_path, "emodb", "emodb", "song.wav")
