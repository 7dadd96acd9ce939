"""Attenuating clicks that are much louder than the speech, which would set its level and its trimming threshold."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

HOP = 160  # 10 ms
CONTEXT_HOPS = 10  # a hop's background level is the median peak of this many hops on each side, and itself
ONSET_RATIO = 2  # an impulse spans the consecutive hops that exceed their background by this factor
DECAY_HOPS = 3  # and its decay, which speech can mask
PEAK_RATIO = 4  # its peak exceeds the background by this factor
MAX_CORE_HOPS = 4  # and at most this many of its hops are within that factor of its peak; a syllable has more
SPEECH_RATIO = 3  # plosives in EmoDB and RAVDESS exceed the rest of their clip by a factor of up to 2.6
HOPS_PER_LOUD_HOP = 20  # speech approaches its peak in more than one of this many hops


def _compute_hop_peaks(magnitude: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(magnitude, np.arange(0, len(magnitude), HOP))


def may_peak_in_impulse(magnitude: np.ndarray, peak_index: int) -> bool:
    """Return whether few hops of `magnitude` approach its maximum, at `peak_index`.

    This is a fast precondition for `attenuate_impulses`, and is false for nearly all speech.
    """
    threshold = magnitude[peak_index] / SPEECH_RATIO
    start = max(peak_index - CONTEXT_HOPS * HOP, 0)
    context = magnitude[start : peak_index + CONTEXT_HOPS * HOP]
    if np.count_nonzero(_compute_hop_peaks(context) >= threshold) > CONTEXT_HOPS:
        return False
    peaks = _compute_hop_peaks(magnitude)
    return bool(np.count_nonzero(peaks >= threshold) <= CONTEXT_HOPS + len(peaks) // HOPS_PER_LOUD_HOP)


def _find_impulses(peaks: np.ndarray, background: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(peaks > ONSET_RATIO * background, prepend=False, append=False))
    impulses = []
    for start, stop in edges.reshape(-1, 2):
        peak_index = start + peaks[start:stop].argmax()
        core_count = np.count_nonzero(peaks[start:stop] * PEAK_RATIO >= peaks[peak_index])
        if core_count <= MAX_CORE_HOPS and peaks[peak_index] > PEAK_RATIO * background[peak_index]:
            impulses.append(slice(start, stop))
    return impulses


def attenuate_impulses(wave: np.ndarray) -> np.ndarray:
    """Attenuate each impulse far above the speech peak of `wave` to its background level. With none, return `wave`."""
    centered = wave - np.median(wave)  # a one-sided click shifts the mean
    peaks = _compute_hop_peaks(np.abs(centered))
    contexts = sliding_window_view(np.pad(peaks, CONTEXT_HOPS), 2 * CONTEXT_HOPS + 1)
    background = np.median(contexts, axis=1)
    impulses = _find_impulses(peaks, background)
    speech_peaks = peaks.copy()
    for impulse in impulses:
        speech_peaks[impulse] = 0
    speech_peak = speech_peaks.max()
    impulses = [impulse for impulse in impulses if peaks[impulse].max() > SPEECH_RATIO * speech_peak]
    # Where the rest is steady noise, there is no speech to recover: levelling would only amplify that noise.
    if not impulses or speech_peak < ONSET_RATIO * background.min():
        return wave
    affected = np.zeros(len(peaks), bool)
    for impulse in impulses:
        affected[max(impulse.start - 1, 0) : impulse.stop + DECAY_HOPS] = True
    gains = np.divide(background, peaks, out=np.ones_like(peaks), where=affected & (peaks > background))
    centered *= np.repeat(gains, HOP)[: len(wave)]
    return centered - centered.mean()
