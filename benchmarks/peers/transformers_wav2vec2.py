"""wav2vec2 features from transformers. Unused layers are removed.

Clips run one at a time: in a padded batch, the base model's group norm would include the padding and change them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional as F
from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Model


def load_extractor(
    directory: str, layers: Sequence[int], device: str
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Load the model in `directory`, and return a function that pools its `layers` for each waveform."""
    extractor = Wav2Vec2FeatureExtractor.from_pretrained(directory)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = Wav2Vec2Model.from_pretrained(directory, dtype=dtype).to(device).eval()
    del model.encoder.layers[max(layers) :]

    @torch.inference_mode()
    def extract_features(waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        pooled = []
        for wave in waves:
            values = extractor(wave, sampling_rate=16_000, return_tensors="pt").input_values
            states = model(values.to(device, dtype), output_hidden_states=True).hidden_states
            frames = torch.cat([states[layer] for layer in layers]).float()
            frames = F.layer_norm(frames, frames.shape[2:])
            pooled.append(torch.cat([frames.mean(dim=1), frames.std(dim=1, correction=0)]))
        return list(torch.stack(pooled).cpu().numpy())

    return extract_features
