"""Simulating a reverberant room and a low-quality microphone on a studio recording."""

import numpy as np
import scipy.fft

from sser_hpc.features.audio import SAMPLE_RATE

_REVERBERATION_SECONDS = (0.1, 0.8)  # for a decay of 60 dB
_DIRECT_TO_REVERBERANT_DB = (-3.0, 15.0)
_SIGNAL_TO_NOISE_DB = (10.0, 40.0)
_CUTOFF_HERTZ = (3000.0, 12000.0)
_EQUALIZER_DB = 4.0
_MAX_PADDING_SAMPLES = SAMPLE_RATE // 2  # of silence at each end, which the added noise keeps from being trimmed


def _scale_relative_to(wave: np.ndarray, reference: np.ndarray, decibels_below: float) -> np.ndarray:
    return wave * (np.linalg.norm(reference) / np.linalg.norm(wave) * 10 ** (-decibels_below / 20))


def degrade_waveform(wave: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `wave` with reverberation, coloured noise, equalisation and a low-pass filter, all sampled with `rng`."""
    wave = np.pad(wave, rng.integers(_MAX_PADDING_SAMPLES, size=2))
    lags = np.arange(1, int(rng.uniform(*_REVERBERATION_SECONDS) * SAMPLE_RATE))
    echoes = rng.standard_normal(len(lags)) * 1e-3 ** (lags / len(lags))
    impulse_response = np.append(1, _scale_relative_to(echoes, np.ones(1), rng.uniform(*_DIRECT_TO_REVERBERANT_DB)))
    fft_size = scipy.fft.next_fast_len(len(wave) + len(impulse_response), real=True)
    frequencies = scipy.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    speech = scipy.fft.rfft(wave, fft_size) * scipy.fft.rfft(impulse_response, fft_size)
    noise = scipy.fft.rfft(rng.standard_normal(fft_size)) * (frequencies + 50) ** -rng.uniform(0, 1)
    knots = np.geomspace(100, SAMPLE_RATE / 2, 6)
    gain = 10 ** (np.interp(frequencies, knots, rng.normal(0, _EQUALIZER_DB, len(knots))) / 20)
    gain /= np.sqrt(1 + (frequencies / rng.uniform(*_CUTOFF_HERTZ)) ** 12)
    degraded = (speech + _scale_relative_to(noise, speech, rng.uniform(*_SIGNAL_TO_NOISE_DB))) * gain
    return scipy.fft.irfft(degraded, fft_size)[: len(wave)].astype(np.float32)
