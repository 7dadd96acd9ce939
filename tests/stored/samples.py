"""The input whose predictions are recorded with the stored models."""

import numpy as np

from tests.helpers import generate_tone


def predict_sample(model):
    """Return the probabilities or values of `model` for a noisy tone, by class or dimension."""
    waveform = generate_tone(220, 1) + np.random.default_rng(0).normal(0, 0.05, 16_000)
    prediction = model.predict(waveform, rate=16_000, require_speech=False)
    return prediction.probabilities or prediction.values


def relocate_encoder(directory):
    """Make the fine-tuned model in `directory`, a copy of a release's samples, use that copy's encoder."""
    file = directory / "models/finetuned/model.json"
    file.write_text(file.read_text().replace("/workspace/encoder", str(directory / "encoder")))
    return directory
