import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch

from benchmarks.non_speech import DEVELOPMENT_SOUNDS, HELD_OUT_SOUNDS, generate_sounds
from benchmarks.speech_variants import VARIANTS
from sser_hpc.corpora.index import index_single_corpus
from sser_hpc.corpora.speech_synthesis import PROSODY, synthesize_utterance, write_audio
from sser_hpc.corpora.synthetic import DOMAINS
from sser_hpc.features.audio import UnusableAudioError, trim_and_level
from sser_hpc.features.speech.detection import check_speech, contains_speech
from sser_hpc.features.speech.silero import VoiceActivityDetector, split_frames
from sser_hpc.planning.cache_keys import get_feature_versions, get_run_versions
from sser_hpc.spec.loader import load_spec
from tests.helpers import ROOT, generate_tone, generate_utterance

RECORD_TELEMETRY_SETTING = """
import os, sys
class Recorder:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)  # before the library loads, so that a failing test uploads nothing
sys.meta_path.insert(0, Recorder())
from sser_hpc.features.speech.silero import load_session
load_session()
"""


def is_accepted(wave):
    try:
        check_speech(trim_and_level(wave.astype(np.float32), 35))
    except UnusableAudioError:
        return False
    return True


def test_probabilities_equal_those_of_sileros_own_wrapper():
    thread_count = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(thread_count)  # the import sets it to 1
    wave = generate_utterance().astype(np.float32)
    expected = silero_vad.load_silero_vad(onnx=True).audio_forward(torch.from_numpy(wave), 16_000)[0]
    detector = VoiceActivityDetector()
    actual = np.concatenate([detector.compute_probabilities(part) for part in np.split(split_frames(wave), [1, 17])])
    assert np.ptp(actual) > 0.5
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_telemetry_is_disabled_before_onnxruntime_loads():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", RECORD_TELEMETRY_SETTING], env=environment) == b"1\n"


def test_at_most_two_percent_of_generated_sounds_are_accepted():
    sounds = list(generate_sounds(DEVELOPMENT_SOUNDS | HELD_OUT_SOUNDS, count=4, seed=7, max_seconds=2))
    accepted_names = [name for name, wave in sounds if is_accepted(wave)]
    assert len(sounds) >= 100
    assert len(accepted_names) <= 0.02 * len(sounds), accepted_names


@pytest.mark.parametrize("domain", DOMAINS)
def test_synthetic_speech_of_every_emotion_is_accepted(domain):
    rng = np.random.default_rng(0)
    for emotion, prosody in PROSODY.items():
        assert is_accepted(synthesize_utterance(prosody, DOMAINS[domain], rng.normal(size=2), rng)), emotion


@pytest.mark.slow
@pytest.mark.parametrize("name", DOMAINS)
def test_every_clip_of_a_default_synthetic_corpus_is_accepted(name, tmp_path):
    corpus = index_single_corpus(name, None, tmp_path)
    write_audio(corpus, seed=0)
    assert corpus.clips
    assert [clip.path for clip in corpus.clips if not is_accepted(soundfile.read(clip.path)[0])] == []


@pytest.mark.parametrize("variant", VARIANTS)
def test_most_altered_synthetic_speech_is_accepted(variant):
    # Synthetic vowels are marginal speech: about a tenth fail once whispered. The benchmark alters real speech.
    waves = [VARIANTS[variant](generate_utterance(seed), np.random.default_rng(seed)) for seed in range(5)]
    assert sum(map(is_accepted, waves)) >= 4


def test_quiet_speech_after_a_long_loud_tone_is_found():
    tone = generate_tone(440, 9)
    speech = 0.02 * np.concatenate([generate_utterance(seed) for seed in range(5)])
    assert not contains_speech(tone.astype(np.float32))
    assert contains_speech(np.concatenate([tone, speech]).astype(np.float32))


def test_the_detector_is_in_no_cache_key_of_features_or_runs():
    spec = load_spec(ROOT / "jobs/hda.yaml", ())
    assert "onnxruntime" not in get_feature_versions(spec.features) | get_run_versions(spec)
