"""The error rates and the cost of the `no_speech` check.

python -m benchmarks.speech_detection --root DIR --corpora emodb ravdess crema-d nemo --variants emodb ravdess
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.non_speech import DEVELOPMENT_SOUNDS, HELD_OUT_SOUNDS, generate_sounds
from benchmarks.speech_variants import VARIANTS
from sser_hpc.corpora.index import index_single_corpus
from sser_hpc.features import audio
from sser_hpc.features.speech.detection import contains_speech
from sser_hpc.features.speech.silero import load_session
from sser_hpc.spec.features import FeaturesConfig


def print_error_rate(title: str, named_waves: Iterable[tuple[str, np.ndarray]], is_speech: bool) -> None:
    """Print how many of `named_waves` get the wrong verdict. One that trimming refuses is counted apart."""
    trim_db = FeaturesConfig().trim_db
    errors: Counter[str] = Counter()
    count = silent_count = 0
    cpu_seconds = 0.0
    for name, wave in named_waves:
        try:
            trimmed = audio.trim_and_level(wave.astype(np.float32), trim_db)
        except audio.UnusableAudioError:
            silent_count += 1
            continue
        count += 1
        start_time = time.process_time()
        if contains_speech(trimmed) != is_speech:
            errors[name] += 1
        cpu_seconds += time.process_time() - start_time
    print(
        f"{title}: {errors.total()} of {count} {'refused' if is_speech else 'accepted'} "
        f"({errors.total() / count:.2%}), {silent_count} more silent, {1000 * cpu_seconds / count:.1f} ms each",
        dict(errors.most_common(8)),
        flush=True,
    )


def _list_files(name: str, root: Path) -> list[Path]:
    with TemporaryDirectory() as cache_directory:
        return [Path(clip.path) for clip in index_single_corpus(name, root, Path(cache_directory)).clips]


def _read_wave(path: Path) -> np.ndarray:
    return audio.convert_to_mono_16k(*audio.decode_audio(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path)
    parser.add_argument("--corpora", nargs="*", default=[], help="Corpora whose clips should all pass.")
    parser.add_argument("--variants", nargs="*", default=[], help="Corpora to sample altered clips from.")
    parser.add_argument("--variant-count", type=int, default=200, help="Clips for each alteration.")
    parser.add_argument("--sound-count", type=int, default=40, help="Sounds of each kind.")
    parser.add_argument(
        "--seed", type=int, default=101, help="Seeds 0, 1 and 100 were seen while choosing the thresholds."
    )
    arguments = parser.parse_args()
    load_session()
    for title, kinds in ("development kinds", DEVELOPMENT_SOUNDS), ("held-out kinds", HELD_OUT_SOUNDS):
        print_error_rate(title, generate_sounds(kinds, arguments.sound_count, arguments.seed), is_speech=False)
    if files := [file for name in arguments.variants for file in _list_files(name, arguments.root)]:
        rng = np.random.default_rng(arguments.seed)
        for title, alter in VARIANTS.items():
            sample = rng.choice(np.array(files), arguments.variant_count, replace=False)
            print_error_rate(title, ((file.name, alter(_read_wave(file), rng)) for file in sample), is_speech=True)
    for name in arguments.corpora:
        named_waves = ((file.name, _read_wave(file)) for file in _list_files(name, arguments.root))
        print_error_rate(name, named_waves, is_speech=True)


if __name__ == "__main__":
    main()
