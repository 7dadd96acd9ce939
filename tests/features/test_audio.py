import av
import librosa
import numpy as np
import pytest
import soundfile

from sser_hpc.features import audio, spectra
from tests.helpers import generate_tone


def load_waveform(path, start=None, end=None):
    return audio.trim_and_level(audio.convert_to_mono_16k(*audio.decode_audio(path, start, end)), 35)


def write_audio(path, samples, rate, encoding):
    if path.suffix in (".m4a", ".avi", ".mp4"):
        with av.open(str(path), "w") as container:
            stream = container.add_stream(encoding, rate=rate, layout="stereo")
            if path.suffix != ".m4a":
                video = container.add_stream("mpeg4", rate=1, width=16, height=16)
                container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode()])
            frame = av.AudioFrame.from_ndarray(samples.T.astype(np.float32).copy(), "fltp", "stereo")
            frame.rate = rate
            container.mux([*stream.encode(frame), *stream.encode()])
    else:
        soundfile.write(path, samples, rate, encoding)
    return path


def measure_peak_frequency(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * 16_000 / len(wave)


@pytest.mark.parametrize(
    ("name", "rate", "channel_count", "encoding"),
    [
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.WAV", 96_000, 6, "PCM_24"),
        ("a.wav", 44_100, 2, "PCM_32"),
        ("a.wav", 16_000, 1, "FLOAT"),
        ("a.flac", 48_000, 2, "PCM_16"),
        ("a.mp3", 44_100, 2, None),
        ("a.ogg", 22_050, 1, None),
        ("a.m4a", 44_100, 2, "aac"),
        ("a.mp4", 48_000, 2, "aac"),
        ("a.avi", 48_000, 2, "pcm_s16le"),
    ],
)
def test_every_format_decodes_to_the_same_waveform_and_spans(tmp_path, name, rate, channel_count, encoding):
    two_tones = np.concatenate([generate_tone(440, 1, rate), generate_tone(880, 1, rate)])
    path = write_audio(tmp_path / name, np.tile(np.pad(two_tones, rate // 2)[:, None], channel_count), rate, encoding)
    assert len(load_waveform(path)) / 16_000 == pytest.approx(2, abs=0.06)
    assert np.abs(load_waveform(path)).max() == 1
    assert (
        measure_peak_frequency(load_waveform(path, end=1.4)),
        measure_peak_frequency(load_waveform(path, 1.6, 2.4)),
    ) == pytest.approx((440, 880), abs=2)
    assert len(load_waveform(path, 1.6, 2.4)) == 12_800


def test_the_format_is_detected_from_content_not_from_the_suffix(tmp_path):
    path = write_audio(tmp_path / "a.m4a", np.tile(generate_tone(440, 1)[:, None], 2), 16_000, "aac")
    path = path.rename(tmp_path / "a.wav")
    assert measure_peak_frequency(load_waveform(path)) == pytest.approx(440, abs=2)


def test_channels_of_opposite_sign_do_not_cancel(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.stack([generate_tone(440), -generate_tone(440)], axis=1), 16_000, "FLOAT")
    assert measure_peak_frequency(load_waveform(path)) == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"no sound here" * 20, "unreadable"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (np.full(8000, 0.25), "silent"),
        (generate_tone(seconds=0.05), "shorter than 0.1 s"),
        (np.append(generate_tone(), np.nan), "not all finite"),
        (np.zeros(601 * 16_000), "longer than 600 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_clip_is_rejected_with_its_reason(tmp_path, content, reason):
    path = tmp_path / "a.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        write_audio(path, content, 16_000, "FLOAT")
    with pytest.raises(audio.UnusableAudioError, match=reason):
        load_waveform(path)


@pytest.mark.parametrize(("sample_count", "band_count"), [(1600, 64), (23_457, 64), (16_000, 40)])
@pytest.mark.xdist_group("librosa")
def test_log_mel_matches_librosa(sample_count, band_count):
    wave = (generate_tone(300, 2)[:sample_count] + np.random.default_rng(0).normal(0, 0.05, sample_count)).astype(
        np.float32
    )
    power = librosa.feature.melspectrogram(
        y=wave, sr=16_000, n_fft=512, win_length=400, hop_length=160, n_mels=band_count
    )
    expected = librosa.power_to_db(power, amin=1e-6, top_db=None).T
    np.testing.assert_allclose(
        spectra.compute_log_mel(spectra.compute_power_spectrogram(wave), band_count), expected, atol=0.01
    )


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("a.wav", "PCM_16"), ("a.aiff", "PCM_16"), ("a.flac", "PCM_16"), ("a.m4a", "aac"), ("a.avi", "pcm_s16le")],
)
def test_a_truncated_file_is_rejected(tmp_path, name, encoding):
    path = write_audio(tmp_path / name, np.random.default_rng(0).normal(0, 0.1, (96_000, 2)), 48_000, encoding)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(audio.UnusableAudioError, match=r"cut off|unreadable"):
        load_waveform(path)


def test_a_wav_written_to_a_pipe_is_read_completely(tmp_path):
    content = write_audio(tmp_path / "a.wav", generate_tone(440, 1), 16_000, "PCM_16").read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert len(load_waveform(tmp_path / "a.wav")) == 16_000


def test_a_variable_rate_mp3_without_a_length_header_is_read_completely(tmp_path):
    samples = np.r_[np.random.default_rng(0).normal(0, 0.2, 44_100), np.zeros(3 * 44_100)].astype(np.float32)
    with av.open(str(tmp_path / "a.mp3"), "w", options={"write_xing": "0"}) as container:
        variable_rate_options = {"flags": "+qscale", "global_quality": "236"}
        stream = container.add_stream("libmp3lame", rate=44_100, layout="mono", options=variable_rate_options)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.rate = 44_100
        container.mux([*stream.encode(frame), *stream.encode()])
    assert len(audio.decode_audio(tmp_path / "a.mp3")[0]) / 44_100 == pytest.approx(4, abs=0.1)
