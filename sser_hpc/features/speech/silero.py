"""Silero VAD (MIT licence), run from the ONNX weights in its wheel. Importing its package would load torch."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

from sser_hpc.features.onnx_runtime import create_session

FRAME_LENGTH = 512  # 32 ms at 16 kHz
_CONTEXT_LENGTH = 64  # the samples before a frame that the network also takes
_STATE_SHAPE = (1, 1, 128)
_WEIGHTS_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"


@cache
def load_session() -> Any:
    """Return the network's session, which all threads share."""
    return create_session(Path(str(distribution("silero-vad").locate_file(_WEIGHTS_FILE))))


def split_frames(wave: np.ndarray) -> np.ndarray:
    """Return `wave` as (frame_count, FRAME_LENGTH), with the last frame padded by zeros."""
    frames = np.zeros((-(-len(wave) // FRAME_LENGTH), FRAME_LENGTH), np.float32)
    frames.reshape(-1)[: len(wave)] = wave
    return frames


class VoiceActivityDetector:
    """The network's recurrent state for one stream of 16 kHz audio."""

    def __init__(self) -> None:
        self._hidden = np.zeros(_STATE_SHAPE, np.float32)
        self._cell = np.zeros(_STATE_SHAPE, np.float32)
        self._context = np.zeros((1, _CONTEXT_LENGTH), np.float32)

    def compute_probabilities(self, frames: np.ndarray) -> np.ndarray:
        """Return the speech probability of each of the stream's next `frames`, which come from `split_frames`."""
        contexts = np.concatenate([self._context, frames[:-1, -_CONTEXT_LENGTH:]])
        inputs = {"input": np.concatenate([contexts, frames], axis=1), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = load_session().run(["speech_probs", "hn", "cn"], inputs)
        self._context = frames[-1:, -_CONTEXT_LENGTH:].copy()
        return probabilities.reshape(-1)
