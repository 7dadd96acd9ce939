"""A feature set comparable to FedEmoNet's, from librosa with one STFT, YIN and `histogramdd`."""

import librosa
import numpy as np
from scipy import ndimage, stats

SAMPLE_RATE = 16_000
N_FFT = 512
WINDOW_LENGTH = 400
HOP_LENGTH = 160


def extract_features(wave: np.ndarray, delay: int = 21) -> dict[str, np.ndarray]:
    """Extract arrays from `wave` with the same shapes as those of `extract_fedemonet_features`."""
    magnitude = np.abs(librosa.stft(wave, n_fft=N_FFT, hop_length=HOP_LENGTH, win_length=WINDOW_LENGTH))
    power = magnitude**2
    mel = librosa.power_to_db(
        librosa.feature.melspectrogram(S=power, sr=SAMPLE_RATE, n_mels=64), amin=1e-6, top_db=None
    )
    mfcc = librosa.feature.mfcc(S=mel, n_mfcc=13)
    chroma = librosa.feature.chroma_stft(S=power, sr=SAMPLE_RATE, tuning=0.0)
    contrast = librosa.feature.spectral_contrast(S=magnitude, sr=SAMPLE_RATE)
    return {
        "spectral": np.vstack([mel, mfcc, chroma, contrast]).T.astype(np.float32),
        "handcrafted": _compute_handcrafted_features(wave, magnitude, mel, mfcc, contrast)[None].astype(np.float32),
        "phase": _compute_phase_densities(wave, delay)[None].astype(np.float32),
    }


def _compute_handcrafted_features(
    wave: np.ndarray, magnitude: np.ndarray, mel: np.ndarray, mfcc: np.ndarray, contrast: np.ndarray
) -> np.ndarray:
    f0 = librosa.yin(wave, fmin=60, fmax=600, sr=SAMPLE_RATE, frame_length=1024, hop_length=HOP_LENGTH)
    rms = librosa.feature.rms(S=magnitude, frame_length=N_FFT)[0]
    crossings = librosa.feature.zero_crossing_rate(wave, frame_length=WINDOW_LENGTH, hop_length=HOP_LENGTH)[0]
    voiced = (rms > 0.05 * rms.max()) & (crossings < 0.2)  # YIN makes no voicing decision
    centroid = librosa.feature.spectral_centroid(S=magnitude, sr=SAMPLE_RATE)
    contours = np.vstack(
        [
            rms,
            crossings,
            centroid,
            librosa.feature.spectral_bandwidth(S=magnitude, sr=SAMPLE_RATE, centroid=centroid),
            librosa.feature.spectral_rolloff(S=magnitude, sr=SAMPLE_RATE),
            librosa.feature.spectral_flatness(S=magnitude),
            librosa.onset.onset_strength(S=mel, sr=SAMPLE_RATE),
        ]
    )
    pitch = f0[voiced] if voiced.any() else f0
    delta = librosa.feature.delta(mfcc)
    percentiles = (0, 2, 20, 50, 80, 98, 100)
    return np.hstack(
        [
            [pitch.mean(), pitch.std(), voiced.mean(), voiced.sum(), len(wave) / SAMPLE_RATE],
            [wave.std(), stats.skew(wave), stats.kurtosis(wave), np.ptp(pitch), np.abs(np.diff(f0)).mean()],
            np.percentile(pitch, percentiles),
            np.percentile(contours, percentiles, axis=1).ravel(),
            *(summary(rows, axis=1) for rows in (contours, mfcc, delta, contrast) for summary in (np.mean, np.std)),
            np.abs(np.diff(contours[:4])).mean(axis=1),
        ]
    )


def _compute_phase_densities(wave: np.ndarray, delay: int) -> np.ndarray:
    """Embed the same three series as ours. The two energy series have a tenth of the waveform's samples."""
    smooth = ndimage.uniform_filter1d
    energy = np.square(wave[: len(wave) // 10 * 10]).reshape(-1, 10).mean(axis=1)
    series = [wave / np.sqrt(smooth(wave**2, 400) + 1e-5)]
    for width in (4, 40):
        level = np.log(smooth(energy, width) + 1e-5)
        level -= smooth(level, 100 * width)
        series.append(level / np.sqrt(smooth(level**2, 100 * width) + 0.01))
    densities = []
    for values, lag in zip(series, (delay, delay, 10 * delay), strict=True):
        values = np.resize(values, max(len(values), 2 * lag + 1)).clip(-2.5, 2.5)
        points = values[: -2 * lag], values[lag:-lag], values[2 * lag :]
        densities.append(np.histogramdd(points, bins=16, range=[(-2.5, 2.5)] * 3)[0] / len(points[0]))
    return np.stack(densities)
