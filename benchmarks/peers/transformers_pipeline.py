"""Emotions from transformers' audio-classification pipeline on Whisper. Unused layers are removed.

python -m benchmarks.peers.transformers_pipeline DIRECTORY LAYER_COUNT DEVICE FILE
"""

import sys
from collections.abc import Callable, Sequence

import soundfile
import torch
import transformers

_WINDOW_SAMPLES = 30 * 16_000  # the pipeline pads each input to this length, and discards the rest


def load_classifier(directory: str, layer_count: int, device: str) -> Callable[[Sequence[str]], list]:
    """Load the model in `directory`, and return a function that classifies each 30 s of some 16 kHz files."""
    model = transformers.WhisperForAudioClassification.from_pretrained(
        directory, num_labels=8, encoder_layers=layer_count, dtype=torch.bfloat16 if device == "cuda" else torch.float32
    )
    pipeline = transformers.pipeline(
        "audio-classification",
        model=model,
        feature_extractor=transformers.WhisperFeatureExtractor.from_pretrained(directory),
        device=device,
        batch_size=64 if device == "cuda" else 1,  # a CPU gains nothing from a batch of windows
    )

    def classify_files(paths: Sequence[str]) -> list:
        return list(pipeline(window for path in paths for window in soundfile.blocks(path, _WINDOW_SAMPLES)))

    return classify_files


if __name__ == "__main__":
    print(load_classifier(sys.argv[1], int(sys.argv[2]), sys.argv[3])(sys.argv[4:]))
