"""Generated sounds that are not speech, for `speech_detection` and the tests."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import scipy.signal

from sser_hpc.features.audio import SAMPLE_RATE

Generator = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # from sample times in seconds to a waveform
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12])


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _synthesize_harmonics(hertz: np.ndarray, rng: np.random.Generator, max_count: int = 12) -> np.ndarray:
    """Return a tone that follows the frequency contour `hertz`, with a random number and slope of harmonics."""
    phase = 2 * np.pi * np.cumsum(hertz) / SAMPLE_RATE
    slope = rng.uniform(0.5, 2)
    harmonics = range(1, rng.integers(1, max_count + 1) + 1)
    return sum(np.sin(n * phase) * (n * hertz < SAMPLE_RATE / 2) / n**slope for n in harmonics)


def _filter_band(wave: np.ndarray, center_hertz: float, ratio: float) -> np.ndarray:
    band = center_hertz / ratio, min(center_hertz * ratio, 7900)
    return scipy.signal.sosfilt(scipy.signal.butter(2, band, "bandpass", fs=SAMPLE_RATE, output="sos"), wave)


def _generate_colored_noise(times, rng):
    spectrum = np.fft.rfft(rng.normal(size=len(times)))
    return np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** rng.choice([-0.5, 0, 0.5, 1]), len(times))


def _generate_band_noise(times, rng):
    return _filter_band(rng.normal(size=len(times)), _sample_log_uniform(rng, 100, 4000), rng.uniform(1.05, 2))


def _generate_modulated_noise(times, rng):
    return _generate_colored_noise(times, rng) * (1.1 + np.sin(2 * np.pi * rng.uniform(0.3, 8) * times))


def _generate_noise_bursts(times, rng):
    return _generate_band_noise(times, rng) * (times * rng.uniform(1, 5) % 1 < rng.uniform(0.2, 0.7))


def _generate_hum(times, rng):
    return _synthesize_harmonics(np.full(len(times), rng.choice([50, 60, 100, 120])), rng, 30)


def _generate_tone(times, rng):
    return np.sin(2 * np.pi * _sample_log_uniform(rng, 80, 5000) * times)


def _generate_harmonic_tone(times, rng):
    return _synthesize_harmonics(np.full(len(times), _sample_log_uniform(rng, 80, 800)), rng, 30)


def _generate_vibrato(times, rng):
    semitones = rng.uniform(0.1, 0.7) * np.sin(2 * np.pi * rng.uniform(4, 7) * times)
    return _synthesize_harmonics(_sample_log_uniform(rng, 110, 900) * 2 ** (semitones / 12), rng)


def _generate_beeps(times, rng):
    return _generate_harmonic_tone(times, rng) * (times * rng.uniform(1, 6) % 1 < rng.uniform(0.3, 0.7))


def _generate_sweep(times, rng):
    hertz = np.geomspace(_sample_log_uniform(rng, 60, 4000), _sample_log_uniform(rng, 60, 4000), len(times))
    return _synthesize_harmonics(hertz, rng, 4)


def _generate_siren(times, rng):
    hertz = rng.uniform(500, 1200) * (1 + 0.3 * np.sin(2 * np.pi * rng.uniform(0.3, 4) * times))
    return _synthesize_harmonics(hertz, rng, 5)


def _generate_chord(times, rng):
    root = _sample_log_uniform(rng, 100, 500)
    semitones = [0, rng.choice([3, 4]), 7, 12][: rng.integers(3, 5)]
    wave = sum(_synthesize_harmonics(np.full(len(times), root * 2 ** (step / 12)), rng, 6) for step in semitones)
    return wave * np.exp(-times * rng.choice([0, 1, 2]))


def _generate_melody(times, rng):
    beats = times * rng.uniform(1.5, 7)
    semitones = rng.choice(_MAJOR_SCALE, int(beats[-1]) + 1)[beats.astype(int)]
    envelopes = np.ones(len(times)), np.exp(-4 * (beats % 1)), np.sin(np.pi * (beats % 1)) ** 2
    hertz = _sample_log_uniform(rng, 110, 660) * 2 ** (semitones / 12)
    return _synthesize_harmonics(hertz, rng) * envelopes[rng.integers(3)]


def _generate_drums(times, rng):
    seconds_per_beat = rng.uniform(0.2, 0.6)
    elapsed = times % seconds_per_beat
    kick = np.sin(2 * np.pi * (50 * elapsed + 4 * (1 - np.exp(-30 * elapsed)))) * np.exp(-12 * elapsed)
    snare = 0.4 * rng.normal(size=len(times)) * np.exp(-25 * elapsed)
    return np.where(times // seconds_per_beat % 2, snare, kick)


def _generate_music(times, rng):
    parts = [generate(times, rng) for generate in (_generate_melody, _generate_chord, _generate_drums)]
    return sum(rng.uniform(0.2, 1) * part / part.std() for part in parts)


def _generate_clicks(times, rng):
    wave = np.zeros(len(times))
    period = int(SAMPLE_RATE / _sample_log_uniform(rng, 2, 40))
    indices = np.arange(0, len(times), period)
    wave[indices if rng.random() < 0.5 else rng.integers(len(times), size=len(indices))] = 1
    return wave


def _generate_knocks(times, rng):
    return _filter_band(_generate_clicks(times, rng), _sample_log_uniform(rng, 150, 2500), rng.uniform(1.03, 1.3))


def _generate_keypad_tones(times, rng):
    beats = times * rng.uniform(2, 6)
    pairs = [rng.choice(group, int(beats[-1]) + 1) for group in ([697, 770, 852, 941], [1209, 1336, 1477])]
    return sum(np.sin(2 * np.pi * hertz[beats.astype(int)] * times) for hertz in pairs) * (beats % 1 < 0.6)


def _generate_bell(times, rng):
    elapsed = times % rng.uniform(0.5, 2)
    partials = _sample_log_uniform(rng, 150, 900) * np.array([0.5, 1, 1.19, 1.5, 2, 2.66, 3.01, 4.1])
    return sum(np.sin(2 * np.pi * hertz * elapsed) * np.exp(-rng.uniform(1, 8) * elapsed) for hertz in partials)


def _generate_plucked_strings(times, rng):
    """Karplus-Strong synthesis of random notes."""
    notes = []
    note_length = int(rng.uniform(0.2, 0.8) * SAMPLE_RATE)
    for _ in range(len(times) // note_length + 1):
        period = int(SAMPLE_RATE / (110 * 2 ** (rng.integers(25) / 12)))
        excitation = np.pad(rng.normal(size=period), (0, note_length - period))
        notes.append(scipy.signal.lfilter([1], [1, *np.zeros(period - 1), -0.497, -0.497], excitation))
    return np.concatenate(notes)[: len(times)]


def _generate_birdsong(times, rng):
    phase = times * rng.uniform(2, 10) % 1
    hertz = rng.uniform(2000, 4500) * (1 + rng.uniform(-0.4, 0.4) * phase + 0.05 * np.sin(40 * phase))
    return _synthesize_harmonics(hertz, rng, 2) * np.maximum(np.sin(2 * np.pi * phase), 0)


def _generate_engine(times, rng):
    hertz = rng.uniform(20, 70) * (1 + 0.4 * np.sin(2 * np.pi * rng.uniform(0.1, 0.6) * times))
    firings = np.diff(np.floor(np.cumsum(hertz) / SAMPLE_RATE), prepend=0) * rng.uniform(0.6, 1, len(times))
    return _filter_band(firings + rng.normal(0, 0.01, len(times)), rng.uniform(150, 600), 3)


def _generate_wind(times, rng):
    knot_times = np.arange(0, times[-1] + 1, 0.7)
    return sum(
        _filter_band(rng.normal(size=len(times)), hertz, 1.3)
        * np.interp(times, knot_times, rng.random(len(knot_times)) ** 2)
        for hertz in (150, 300, 600, 1200)
    )


def _generate_typing(times, rng):
    wave = np.zeros(len(times))
    for index in rng.integers(len(times) - 1600, size=int(times[-1] * rng.uniform(4, 10))):
        stroke = _filter_band(rng.normal(size=1600), _sample_log_uniform(rng, 500, 4000), 2)
        wave[index : index + 1600] += stroke * np.geomspace(rng.uniform(0.3, 1), 1e-3, 1600)
    return wave


def _generate_applause(times, rng):
    return sum(_generate_typing(times, rng) for _ in range(rng.integers(3, 12)))


def _generate_modem(times, rng):
    symbols = (times * rng.choice([45, 300, 1200])).astype(int)
    return _synthesize_harmonics(rng.choice([1200, 2200], symbols[-1] + 1)[symbols], rng, 1)


DEVELOPMENT_SOUNDS: dict[str, Generator] = {
    "colored noise": _generate_colored_noise,
    "band noise": _generate_band_noise,
    "modulated noise": _generate_modulated_noise,
    "noise bursts": _generate_noise_bursts,
    "hum": _generate_hum,
    "tone": _generate_tone,
    "harmonic tone": _generate_harmonic_tone,
    "vibrato": _generate_vibrato,
    "beeps": _generate_beeps,
    "sweep": _generate_sweep,
    "siren": _generate_siren,
    "chord": _generate_chord,
    "melody": _generate_melody,
    "drums": _generate_drums,
    "music": _generate_music,
    "clicks": _generate_clicks,
    "knocks": _generate_knocks,
    "keypad tones": _generate_keypad_tones,
}
# No threshold of the detector was chosen on these.
HELD_OUT_SOUNDS: dict[str, Generator] = {
    "bell": _generate_bell,
    "plucked strings": _generate_plucked_strings,
    "birdsong": _generate_birdsong,
    "engine": _generate_engine,
    "wind": _generate_wind,
    "typing": _generate_typing,
    "applause": _generate_applause,
    "modem": _generate_modem,
}


def generate_sounds(
    kinds: Mapping[str, Generator], count: int, seed: int, max_seconds: float = 8
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `count` named waveforms of each of `kinds`, of 1 s to `max_seconds`, at any level. Half have noise."""
    rng = np.random.default_rng(seed)
    for name, generate in kinds.items():
        for _ in range(count):
            times = np.arange(int(_sample_log_uniform(rng, 1, max_seconds) * SAMPLE_RATE)) / SAMPLE_RATE
            wave = generate(times, rng)
            if rng.random() < 0.5:
                wave = wave + rng.normal(0, wave.std() * 10 ** (-rng.uniform(15, 50) / 20), len(wave))
            yield name, (wave / np.abs(wave).max() * _sample_log_uniform(rng, 0.01, 1)).astype(np.float32)
