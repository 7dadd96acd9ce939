import pytest

from sser_hpc.corpora.index import index_single_corpus
from sser_hpc.errors import UserError
from sser_hpc.files import hash_file
from tests.helpers import write_manifest, write_tone


def index_channels(directory, cells):
    audio_path = write_tone(directory / "call.wav")
    rows = [(audio_path, f"p{index}", "anger", cell) for index, cell in enumerate(cells)]
    manifest = write_manifest(directory / "m.csv", rows, ("path", "speaker", "label", "channel"))
    return sorted(index_single_corpus(str(manifest), None, directory).clips, key=lambda clip: clip.speaker)


def test_the_channel_is_parsed_and_stays_in_the_metadata(tmp_path):
    clips = index_channels(tmp_path, ["0", "1.0", ""])
    assert [(clip.channel, clip.metadata["channel"]) for clip in clips] == [(0, "0"), (1, "1.0"), (None, "")]


def test_channels_have_distinct_digests_and_a_mix_keeps_the_file_digest(tmp_path):
    digests = [clip.digest for clip in index_channels(tmp_path, ["0", "1", ""])]
    assert len(set(digests)) == 3
    assert digests[2] == hash_file(tmp_path / "call.wav")


@pytest.mark.parametrize("cell", ["left", "-1", "0.5", "1,000"])
def test_an_invalid_channel_is_refused_with_its_line(tmp_path, cell):
    with pytest.raises(UserError, match=f"line 3: `channel` is `{cell}`"):
        index_channels(tmp_path, ["0", cell])
