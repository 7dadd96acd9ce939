"""Comparing an exported file with `predict`, on generated speech."""

from pathlib import Path

import numpy as np

from sser_hpc.corpora.speech_synthesis import PROSODY, synthesize_utterance
from sser_hpc.corpora.synthetic import DOMAINS
from sser_hpc.errors import UserError
from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.onnx_runtime import create_session
from sser_hpc.inference.export.graph import WAVEFORM_INPUT, accepts_waveform
from sser_hpc.inference.model import Model

TOLERANCE = 1e-3  # of a probability, or of a regression's value relative to max(1, its magnitude)
# A model can saturate on generated speech, where any graph with the same top class would be within TOLERANCE.
_RELATIVE_TOLERANCE = 0.05
_MIN_COMPARED_PROBABILITY = 1e-9
_DURATIONS_SECONDS = (0.4, 2.5, 7.3, 31.0)  # from less than a window to more than an encoder's segment


def generate_speech(seconds: float) -> np.ndarray:
    """Return `seconds` of synthetic utterances at 16 kHz, which are the same on every call."""
    sample_count = round(seconds * SAMPLE_RATE)
    rng = np.random.default_rng(sample_count)
    prosody = list(PROSODY.values())[rng.integers(len(PROSODY))]
    utterances: list[np.ndarray] = []
    while sum(map(len, utterances)) < sample_count:
        utterances.append(synthesize_utterance(prosody, DOMAINS["synthetic-studio"], rng.normal(size=2), rng))
    return np.concatenate(utterances, dtype=np.float32)[:sample_count]


def verify_export(model: Model, corpus: str, path: Path) -> float:
    """Return the largest difference between the graph at `path` and `model` with `corpus`, or raise UserError."""
    try:
        session = create_session(path)
        max_difference = 0.0
        for seconds in _DURATIONS_SECONDS:
            wave = generate_speech(seconds)
            inputs = (
                {WAVEFORM_INPUT: wave}
                if accepts_waveform(model.features)
                else model.extract_features(wave, SAMPLE_RATE)
            )
            [outputs] = session.run(None, inputs)
            max_difference = max(max_difference, _compare_outputs(model, corpus, wave, outputs))
    except Exception as error:  # onnxruntime's errors have no common base class
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise UserError(f"This model cannot be exported: onnxruntime cannot run its graph ({error!s:.300}).") from error
    return max_difference


def _compare_outputs(model: Model, corpus: str, wave: np.ndarray, outputs: np.ndarray) -> float:
    prediction = model.predict(wave, SAMPLE_RATE, corpus=corpus or None, require_speech=False)
    assert not isinstance(prediction, list)
    expected = np.array([*prediction.probabilities.values(), *prediction.values.values()])
    tolerances = TOLERANCE * np.maximum(abs(expected), 1)
    if model.label_type.has_classes:
        tolerances = np.minimum(tolerances, _RELATIVE_TOLERANCE * expected + _MIN_COMPARED_PROBABILITY)
    differences = abs(outputs - expected)
    index = int((differences / tolerances).argmax())
    if not differences[index] <= tolerances[index]:
        raise UserError(
            f"This model cannot be exported: on {len(wave) / SAMPLE_RATE:g} s of generated speech, its graph gives "
            f"{outputs[index]:.4g} for {model.classes[index]}, but `predict` gives {expected[index]:.4g}. "
            "A plug-in's output must be deterministic, and independent of the other windows in its batch."
        )
    return float(differences.max())
