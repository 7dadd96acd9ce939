"""Whispered, sobbed, shouted and degraded versions of a recording, for `speech_detection`."""

from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.signal

from benchmarks.degradations import simulate_room, simulate_telephone
from sser_hpc.features.audio import SAMPLE_RATE

_FRAME_LENGTH = 400
_PREDICTION_ORDER = 16


def simulate_whisper(wave: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `wave` resynthesized by linear prediction from noise, without voicing or the glottal tilt."""
    emphasized = scipy.signal.lfilter([1, -0.97], 1, wave)
    window = scipy.signal.get_window("hann", _FRAME_LENGTH)
    output = np.zeros(len(wave))
    for start in range(0, len(wave) - _FRAME_LENGTH, _FRAME_LENGTH // 2):
        frame = emphasized[start : start + _FRAME_LENGTH] * window
        correlation = np.correlate(np.pad(frame, (0, _PREDICTION_ORDER)), frame)
        correlation[0] = correlation[0] * 1.0001 + 1e-12
        coefficients = scipy.linalg.solve_toeplitz(correlation[:-1], correlation[1:])
        noise = rng.normal(0, np.sqrt(correlation[0] - coefficients @ correlation[1:]), _FRAME_LENGTH)
        output[start : start + _FRAME_LENGTH] += scipy.signal.lfilter([1], [1, *-coefficients], noise) * window**0.5
    return output / np.abs(output).max() * 0.1


def simulate_sobbing(wave: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `wave` with a raised, trembling pitch, a pulsing level and breath noise."""
    tremor = np.sin(2 * np.pi * rng.uniform(5, 8) * np.arange(len(wave)) / SAMPLE_RATE)
    positions = np.cumsum(1.12 + 0.06 * tremor)
    breathy = wave / wave.std() + 0.4 * (whisper := simulate_whisper(wave, rng)) / whisper.std()
    return np.interp(positions, np.arange(len(wave)), breathy, right=0) * (1 + 0.6 * tremor) * 0.02


def _add_noise(wave: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `wave` with white or low-pass noise at a signal-to-noise ratio of 5 dB."""
    noise = scipy.signal.lfilter([1], [1, -rng.choice([0, 0.9])], rng.normal(size=len(wave)))
    return wave + noise * (wave.std() / noise.std() * 10 ** (-5 / 20))


VARIANTS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "whispered": simulate_whisper,
    "sobbed": simulate_sobbing,
    "clipped by 20 dB": lambda wave, rng: np.clip(10 * wave / np.abs(wave).max(), -1, 1),
    "telephone": lambda wave, rng: simulate_telephone(wave, (), rng),
    "noise at 5 dB": _add_noise,
    "reverberant": lambda wave, rng: simulate_room(wave, (), rng),
    "peak of -60 dB, 16 bits": lambda wave, rng: np.round(32 * wave / np.abs(wave).max()) / 2**15,
}
