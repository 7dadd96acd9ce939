"""Deciding whether a clip contains speech.

Silero's probability is near 1 within half a second of most speech. Intermediate probabilities occur for whispers and
screams, but also for hum and melodies, so they also require spectral statistics. The thresholds were chosen on
RAVDESS, EmoDB and generated sounds, with `benchmarks.speech_detection`.
"""

import numpy as np
import soxr

from sser_hpc.features.audio import SAMPLE_RATE, SILENT_PEAK, UnusableAudioError
from sser_hpc.features.speech.silero import FRAME_LENGTH, VoiceActivityDetector, split_frames
from sser_hpc.features.speech.spectrum import SpectralStatistics, compute_spectral_statistics
from sser_hpc.reasons import ExclusionCode, ExclusionReason

NO_SPEECH = ExclusionReason(ExclusionCode.NO_SPEECH, "no_speech: no speech was detected")

_WINDOW_LENGTH = 4 * SAMPLE_RATE
_WINDOW_OVERLAP = SAMPLE_RATE
_MIN_PROBABLE_WINDOW_FRACTION = 0.25  # so that one false positive does not accept a long recording
_MIN_STEP_FRAME_COUNT = 12
_CERTAIN_PROBABILITY = 0.97
_MIN_CERTAIN_FRAME_COUNT = 8
_PROBABLE_PROBABILITY = 0.5
_MIN_PROBABLE_FRAME_COUNT = 8
_MIN_TYPICAL_FRAME_COUNT = 5  # suffices if the spectrum is typical of speech
_SLOWDOWN_FACTOR = 1.5  # lowers the pitch of a scream into the range of the network's training data
_SLOWED_PEAK = 0.5
_SLOWED_PADDING = (8 * FRAME_LENGTH, 4 * FRAME_LENGTH)
_POSSIBLE_SPEECH_LIMITS = SpectralStatistics(
    envelope_deviation_db=1.2, peak_count=8, similarity=0.999, repetition=0.998
)
_TYPICAL_SPEECH_LIMITS = SpectralStatistics(envelope_deviation_db=3, peak_count=12, similarity=0.97, repetition=0.98)


def _is_within_limits(statistics: SpectralStatistics, limits: SpectralStatistics) -> bool:
    return (
        statistics.envelope_deviation_db > limits.envelope_deviation_db
        and statistics.peak_count >= limits.peak_count
        and statistics.similarity < limits.similarity
        and statistics.repetition < limits.repetition
    )


def _compute_uncertain_probabilities(window: np.ndarray) -> np.ndarray | None:
    """Return the speech probability of each frame of `window`, or None as soon as speech is certain."""
    detector = VoiceActivityDetector()
    frames = split_frames(window)
    probabilities = np.zeros(0, np.float32)
    while len(probabilities) < len(frames):
        step = max(_MIN_STEP_FRAME_COUNT, len(probabilities) // 2)
        step_probabilities = detector.compute_probabilities(frames[len(probabilities) :][:step])
        probabilities = np.concatenate([probabilities, step_probabilities])
        if np.count_nonzero(probabilities > _CERTAIN_PROBABILITY) >= _MIN_CERTAIN_FRAME_COUNT:
            return None
    return probabilities


def _count_probable_frames(probabilities: np.ndarray) -> int:
    return int(np.count_nonzero(probabilities > _PROBABLE_PROBABILITY))


def _is_probable_speech(window: np.ndarray, probabilities: np.ndarray) -> bool:
    """Return whether the spectrum of `window` confirms its frames' `probabilities`, or those at a lower pitch."""
    statistics = compute_spectral_statistics(window)
    probable_count = _count_probable_frames(probabilities)
    if probable_count >= _MIN_PROBABLE_FRAME_COUNT:
        return _is_within_limits(statistics, _POSSIBLE_SPEECH_LIMITS)
    if not _is_within_limits(statistics, _TYPICAL_SPEECH_LIMITS):
        return False
    if probable_count >= _MIN_TYPICAL_FRAME_COUNT:
        return True
    slowed = np.pad(soxr.resample(window, SAMPLE_RATE, _SLOWDOWN_FACTOR * SAMPLE_RATE), _SLOWED_PADDING)
    slowed_probabilities = VoiceActivityDetector().compute_probabilities(split_frames(_SLOWED_PEAK * slowed))
    return _count_probable_frames(slowed_probabilities) >= _MIN_PROBABLE_FRAME_COUNT


def contains_speech(wave: np.ndarray) -> bool:
    """Return whether the 16 kHz `wave`, as `trim_and_level` returns it, contains speech anywhere."""
    starts = range(0, max(len(wave) - _WINDOW_OVERLAP, 1), _WINDOW_LENGTH - _WINDOW_OVERLAP)
    probable_count = 0
    for start in starts:
        window = wave[start : start + _WINDOW_LENGTH]
        window = window / max(np.abs(window).max(), SILENT_PEAK)
        probabilities = _compute_uncertain_probabilities(window)
        if probabilities is None:
            return True
        probable_count += _is_probable_speech(window, probabilities)
        if probable_count >= _MIN_PROBABLE_WINDOW_FRACTION * len(starts):
            return True
    return False


def check_speech(wave: np.ndarray) -> None:
    """Raise UnusableAudioError with the code `no_speech` unless `contains_speech(wave)`."""
    if not contains_speech(wave):
        raise UnusableAudioError(NO_SPEECH.text, NO_SPEECH.code)
