import numpy as np
import pytest
import soundfile

from sser_hpc.errors import AudioError
from sser_hpc.features import audio
from sser_hpc.reasons import ExclusionCode

TONE = 0.5 * np.sin(np.arange(audio.SAMPLE_RATE) / 10)


def get_exclusion_reason(file, **selection):
    with pytest.raises(AudioError) as raised:
        audio.trim_and_level(audio.convert_to_mono_16k(*audio.decode_audio(file, **selection)), 35)
    return raised.value.reason


@pytest.mark.parametrize(
    ("samples", "selection", "code"),
    [
        (0 * TONE, {}, ExclusionCode.SILENT),
        (TONE[:100], {}, ExclusionCode.TOO_SHORT),
        (np.nan * TONE, {}, ExclusionCode.NOT_FINITE),
        (TONE, {"start": 5, "end": 6}, ExclusionCode.INVALID_SPAN),
        (TONE, {"channel": 1}, ExclusionCode.INVALID_CHANNEL),
    ],
)
def test_unusable_audio_has_a_code(tmp_path, samples, selection, code):
    soundfile.write(tmp_path / "clip.wav", samples, audio.SAMPLE_RATE, "FLOAT")
    assert get_exclusion_reason(tmp_path / "clip.wav", **selection).code is code


def test_the_reason_for_a_missing_file_does_not_name_it(tmp_path):
    reason = get_exclusion_reason(tmp_path / "missing.wav")
    assert reason.code == ExclusionCode.UNREADABLE
    assert "missing.wav" not in reason.text
