"""Source-filter speech synthesis: emotions differ in prosody, and domains in speaker and channel parameters."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from sser_hpc.corpora.clips import Corpus
from sser_hpc.corpora.synthetic import DOMAINS, Domain
from sser_hpc.files import replace_atomically

SAMPLE_RATE = 16_000
_VOWEL_FORMANTS_HZ = np.array(
    [[730, 1090, 2440], [530, 1840, 2480], [270, 2290, 3010], [570, 840, 2410], [300, 870, 2240]]
)


@dataclass(frozen=True)
class Prosody:
    """The prosodic parameters of one emotion."""

    pitch: float  # semitones above the speaker's baseline
    pitch_std: float  # semitones, between syllables
    slope: float  # semitones, from start to end
    tempo: float  # syllables per second
    tilt: float  # dB per octave; flatter in pressed phonation
    breathiness: float  # scales the aspiration noise
    tremor: float  # semitones


PROSODY = {
    "anger": Prosody(pitch=4, pitch_std=2.5, slope=-4, tempo=5.8, tilt=-3, breathiness=0.05, tremor=0.0),
    "disgust": Prosody(pitch=-2, pitch_std=2.5, slope=-5, tempo=3.6, tilt=-6, breathiness=0.15, tremor=0.1),
    "fear": Prosody(pitch=7, pitch_std=0.8, slope=1, tempo=6.6, tilt=-9, breathiness=0.3, tremor=0.8),
    "happiness": Prosody(pitch=5, pitch_std=3.5, slope=4, tempo=5.0, tilt=-6, breathiness=0.05, tremor=0.0),
    "neutral": Prosody(pitch=0, pitch_std=0.8, slope=-1, tempo=4.5, tilt=-9, breathiness=0.05, tremor=0.0),
    "sadness": Prosody(pitch=-2, pitch_std=0.5, slope=-2, tempo=3.0, tilt=-13, breathiness=0.3, tremor=0.2),
}


def synthesize_utterance(
    prosody: Prosody, domain: Domain, speaker_offsets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Synthesize a waveform at SAMPLE_RATE with `prosody` in `domain`, drawing its variation from `rng`.

    `speaker_offsets` holds a speaker's two standard-normal offsets: in pitch and in vocal tract length.
    """
    pitch_offset, tract_offset = speaker_offsets
    tempo = prosody.tempo * rng.lognormal(0, 0.08)
    syllable_count = round(rng.uniform(1.1, 1.7) * tempo)
    syllable_length = int(SAMPLE_RATE / tempo)

    # Source: a glottal pulse train that follows the pitch contour, plus aspiration noise.
    times = np.arange(syllable_count * syllable_length) / SAMPLE_RATE
    accents = rng.normal(0, prosody.pitch_std, syllable_count + 1)
    accents += np.linspace(-0.5, 0.5, syllable_count + 1) * prosody.slope
    semitones = np.interp(times * tempo, np.arange(syllable_count + 1), accents) + prosody.pitch + rng.normal(0, 0.7)
    semitones += 2 * pitch_offset + prosody.tremor * np.sin(2 * np.pi * 8 * times)
    cycles = np.cumsum(domain.pitch_hz * 2 ** (semitones / 12)) / SAMPLE_RATE
    pulses = np.diff(np.floor(cycles), prepend=0) + 0.1 * prosody.breathiness * rng.normal(size=len(times))

    # Filter: the formants of one random vowel per syllable, and the spectral tilt.
    frequencies = np.fft.rfftfreq(syllable_length, 1 / SAMPLE_RATE)
    vowel_indices = rng.integers(len(_VOWEL_FORMANTS_HZ), size=syllable_count)
    formants = _VOWEL_FORMANTS_HZ[vowel_indices, :, None] * domain.formant_scale * (1 + 0.04 * tract_offset)
    response = (1 / (1 + ((frequencies - formants) / 90) ** 2)).sum(axis=1) + 0.05
    response *= np.maximum(frequencies / 300, 1) ** ((prosody.tilt + rng.normal(0, 1)) / 6)
    syllables = np.fft.irfft(np.fft.rfft(pulses.reshape(syllable_count, syllable_length)) * response, syllable_length)
    speech = (syllables * np.hanning(syllable_length) ** 0.7 * rng.uniform(0.6, 1, (syllable_count, 1))).ravel()
    return _apply_channel(np.pad(speech, SAMPLE_RATE // 10), domain, rng)


def _apply_channel(speech: np.ndarray, domain: Domain, rng: np.random.Generator) -> np.ndarray:
    """Apply the band-pass filter, reverberation and noise of `domain` to `speech`, then a random gain."""
    fft_size = 1 << len(speech).bit_length()
    frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    low_hz, high_hz = domain.passband_hz
    response = 1 / (1 + (low_hz / (frequencies + 1)) ** 4) / (1 + (frequencies / high_hz) ** 8)
    reverb_length = int(domain.reverb_seconds * SAMPLE_RATE)
    if reverb_length:
        impulse_response = 0.03 * rng.normal(size=reverb_length) * np.logspace(0, -3, reverb_length)
        response = response * (1 + np.fft.rfft(impulse_response, fft_size))
    waveform = np.fft.irfft(np.fft.rfft(speech, fft_size) * response)[: len(speech)]
    waveform += rng.normal(0, waveform.std() * 10 ** (-domain.snr_db / 20), len(waveform))
    return waveform / np.abs(waveform).max() * rng.uniform(0.3, 0.9)


def _create_rng(seed: int, corpus_name: str, stream_name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(f"{corpus_name} {stream_name}".encode())])


def write_audio(corpus: Corpus, seed: int) -> None:
    """Synthesize and write the missing audio files of the synthetic `corpus`, deterministically from `seed`."""
    for clip in corpus.clips:
        path = Path(clip.path)
        if path.exists():
            continue
        speaker_offsets = _create_rng(seed, corpus.name, clip.speaker).normal(size=2)
        clip_rng = _create_rng(seed, corpus.name, path.name)
        waveform = synthesize_utterance(PROSODY[clip.label], DOMAINS[corpus.name], speaker_offsets, clip_rng)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            soundfile.write(temporary_path, waveform, SAMPLE_RATE, format="WAV")
