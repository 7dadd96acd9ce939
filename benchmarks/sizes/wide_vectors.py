"""A feature plug-in with the width of Whisper-small's pooled vector, at a small fraction of its cost."""

import numpy as np

from sser_hpc.features.plugin import ExtractorPlugin

_FRAME_LENGTH = 128


class WideVectors(ExtractorPlugin):
    """Random nonlinear features of a clip's mean log spectrum."""

    def __init__(self, width: int = 7680) -> None:
        self._projection = np.random.default_rng(0).normal(0, 0.2, (_FRAME_LENGTH // 2 + 1, width)).astype(np.float32)

    def extract_features(self, waveform: np.ndarray) -> np.ndarray:
        frames = waveform[: len(waveform) // _FRAME_LENGTH * _FRAME_LENGTH].reshape(-1, _FRAME_LENGTH)
        spectrum = np.log(np.abs(np.fft.rfft(frames)) + 1e-3).mean(axis=0)
        return np.tanh((spectrum - spectrum.mean()) @ self._projection)
