"""The clip lists of the built-in corpora. `speech_synthesis` writes their audio, only when a step needs it."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from sser_hpc.corpora.clips import Clip, Corpus
from sser_hpc.files import compute_key
from sser_hpc.fingerprints import summarize_source
from sser_hpc.spec.data import SyntheticConfig
from sser_hpc.workspace.paths import SYNTHETIC_DIRECTORY


@dataclass(frozen=True)
class Domain:
    """The speaker and channel parameters of one synthetic corpus."""

    pitch_hz: float  # of a typical speaker
    formant_scale: float
    passband_hz: tuple[float, float]
    reverb_seconds: float  # time to decay by 60 dB
    snr_db: float


DOMAINS = {
    "synthetic-studio": Domain(pitch_hz=140, formant_scale=1.0, passband_hz=(50, 7800), reverb_seconds=0.0, snr_db=50),
    "synthetic-phone": Domain(pitch_hz=175, formant_scale=1.1, passband_hz=(250, 3800), reverb_seconds=0.0, snr_db=30),
    "synthetic-room": Domain(pitch_hz=155, formant_scale=1.04, passband_hz=(120, 5500), reverb_seconds=0.1, snr_db=34),
    "synthetic-hall": Domain(pitch_hz=120, formant_scale=0.93, passband_hz=(90, 6000), reverb_seconds=0.25, snr_db=38),
}
CLASSES = ["anger", "disgust", "fear", "happiness", "neutral", "sadness"]
_NOMINAL_FILE_BYTES = 50_000


def list_synthetic_corpus(name: str, config: SyntheticConfig, cache_directory: Path) -> Corpus:
    """List the clips of the synthetic corpus `name`, with paths in `cache_directory`, without writing any audio.

    A clip's digest depends on `name`, `config` and the generator's code, which together determine its audio.
    """
    generator_files = Path(__file__), Path(__file__).with_name("speech_synthesis.py")
    code_digests = [summarize_source(file.read_bytes()).digest for file in generator_files]
    key = compute_key(name, config.model_dump(), code_digests)
    directory = cache_directory / SYNTHETIC_DIRECTORY / f"{name}-{key[:8]}"
    clips = []
    for speaker_index, label, take_index in itertools.product(range(config.speakers), CLASSES, range(config.takes)):
        speaker = f"{speaker_index:02}"
        stem = f"{speaker}_{label}_{take_index}"
        digest = compute_key(key, stem)
        clips.append(Clip(name, f"{directory}/{stem}.wav", speaker, label, digest=digest, size=_NOMINAL_FILE_BYTES))
    return Corpus(name, clips, CLASSES, origin="synthetic")
