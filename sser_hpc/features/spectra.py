"""Spectrograms in float32, equal to librosa's but without its import time."""

from functools import cache

import numpy as np

from sser_hpc.features.audio import SAMPLE_RATE

N_FFT = 512
WINDOW_LENGTH = 400  # 25 ms
HOP_LENGTH = 160  # 10 ms
POWER_FLOOR = 1e-6


@cache
def _get_hann_window() -> np.ndarray:
    return np.pad(np.hanning(WINDOW_LENGTH + 1)[:-1], (N_FFT - WINDOW_LENGTH) // 2).astype(np.float32)


def compute_short_time_power(wave: np.ndarray, window: np.ndarray, hop_length: int) -> np.ndarray:
    """Return the (1 + sample_count // hop_length, bin_count) power spectrogram of `wave` under `window`.

    Frame t is centred on sample t * `hop_length` of the zero-padded wave.
    """
    fft_size = len(window)
    padded = np.zeros(len(wave) + fft_size, np.float32)
    padded[fft_size // 2 : fft_size // 2 + len(wave)] = wave
    frames = np.ndarray((1 + len(wave) // hop_length, fft_size), np.float32, padded, strides=(4 * hop_length, 4))
    # numpy stays in float32, at twice the speed, only for a transform that it scales. Scaling the window cancels it.
    magnitude = np.abs(np.fft.rfft(frames * (fft_size * window), norm="forward"))
    return np.square(magnitude, out=magnitude)


def compute_power_spectrogram(wave: np.ndarray) -> np.ndarray:
    """Return the (frame_count, N_FFT // 2 + 1) power spectrogram of `wave`."""
    return compute_short_time_power(wave, _get_hann_window(), HOP_LENGTH)


@cache
def get_mel_filters(band_count: int, fft_size: int = N_FFT) -> np.ndarray:
    """Return (`fft_size` // 2 + 1, `band_count`) triangular filters of equal area on Slaney's mel scale.

    The scale is linear up to 1 kHz (mel 15), and logarithmic above.
    """
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, band_count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    low, center, high = edges[:-2], edges[1:-1], edges[2:]
    frequencies = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)[:, None]
    triangles = np.minimum((frequencies - low) / (center - low), (high - frequencies) / (high - center)).clip(min=0)
    return (triangles * 2 / (high - low)).astype(np.float32)


@cache
def _get_mel_blocks(band_count: int) -> tuple[tuple[slice, slice, np.ndarray], ...]:
    """Return the sparse mel filters as dense blocks of 16 bands: (bins, bands, weights)."""
    filters = get_mel_filters(band_count)
    blocks = []
    for start in range(0, band_count, 16):
        bands = slice(start, start + 16)
        nonzero_bins = np.flatnonzero(filters[:, bands].any(axis=1))
        bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
        blocks.append((bins, bands, filters[bins, bands].copy()))
    return tuple(blocks)


def compute_log_mel(power: np.ndarray, band_count: int) -> np.ndarray:
    """Return the (frame_count, `band_count`) mel spectrogram of the spectrogram `power`, in decibels."""
    mel = np.empty((len(power), band_count), np.float32)
    for bins, bands, weights in _get_mel_blocks(band_count):
        np.matmul(power[:, bins], weights, out=mel[:, bands])
    return 10 * np.log10(np.maximum(mel, POWER_FLOOR, out=mel), out=mel)
