"""Trimming the silent ends of a waveform, and setting its level."""

import numpy as np

from sser_hpc.features.audio.impulses import attenuate_impulses, may_peak_in_impulse
from sser_hpc.features.audio.limits import MIN_SECONDS, SAMPLE_RATE, SILENT_PEAK, UnusableAudioError
from sser_hpc.reasons import ExclusionCode

TRIM_HOP = 160
CLICK_MAX_HOPS = 8  # 50 ms at any alignment, smoothed over three hops
CLICK_MIN_GAP_HOPS = 15  # longer than a stop consonant's closure
CLICK_MIN_PEAK = 0.35  # of the clip's peak; quieter ones, such as lip noise, are part of ordinary recordings


def _find_loud_hops(wave: np.ndarray, peak: float, trim_db: float) -> np.ndarray:
    """Return the indices of the hops within `trim_db` of the loudest, excluding isolated clicks."""
    hops = wave[: len(wave) // TRIM_HOP * TRIM_HOP].reshape(-1, TRIM_HOP)
    energy = np.convolve(np.einsum("ij,ij->i", hops, hops), np.ones(3), mode="same")
    ratio = 10 ** (-trim_db / 10)
    threshold = energy.max() * ratio
    loud_indices = np.flatnonzero(energy >= threshold)
    if loud_indices[-1] - loud_indices[0] + 1 - len(loud_indices) < CLICK_MIN_GAP_HOPS:
        return loud_indices
    for cluster in np.split(loud_indices, np.flatnonzero(np.diff(loud_indices) > CLICK_MIN_GAP_HOPS) + 1):
        if cluster[-1] - cluster[0] < CLICK_MAX_HOPS and np.abs(hops[cluster]).max() >= CLICK_MIN_PEAK * peak:
            energy[max(cluster[0] - 2, 0) : cluster[-1] + CLICK_MAX_HOPS] = 0  # with its decay
    if energy.max() < threshold:  # there were only clicks
        return loud_indices[:0]
    return np.flatnonzero(energy >= energy.max() * ratio)


def trim_and_level(wave: np.ndarray, trim_db: float | None) -> np.ndarray:
    """Trim the ends of `wave` that are `trim_db` below its loudest 30 ms, and scale its peak to 1.

    The DC offset is removed. Clicks affect neither the level nor the trimming. If `trim_db` is None, nothing is
    trimmed.
    """
    wave = wave - wave.mean()
    magnitude = np.abs(wave)
    peak_index = int(magnitude.argmax())
    peak = magnitude[peak_index]
    if may_peak_in_impulse(magnitude, peak_index):
        wave = attenuate_impulses(wave)
        peak = np.abs(wave).max()
    if peak < SILENT_PEAK:
        raise UnusableAudioError("silent", ExclusionCode.SILENT)
    if trim_db is not None:
        loud_indices = _find_loud_hops(wave, peak, trim_db)
        wave = wave[loud_indices[0] * TRIM_HOP : (loud_indices[-1] + 1) * TRIM_HOP] if len(loud_indices) else wave[:0]
        if len(wave) < MIN_SECONDS * SAMPLE_RATE:
            raise UnusableAudioError(f"silent but for less than {MIN_SECONDS} s", ExclusionCode.SILENT)
    return wave / np.abs(wave).max()
