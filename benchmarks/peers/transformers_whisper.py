"""Whisper features from transformers, with each clip padded to the 30 s window. Unused layers are removed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional as F
from transformers import WhisperFeatureExtractor, WhisperModel


def load_extractor(
    directory: str, layers: Sequence[int], device: str
) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Load the model in `directory`, and return a function that pools its `layers` for each waveform."""
    extractor = WhisperFeatureExtractor.from_pretrained(directory)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    encoder = WhisperModel.from_pretrained(directory, dtype=dtype).encoder.to(device).eval()
    del encoder.layers[max(layers) :]

    @torch.inference_mode()
    def extract_features(waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        pooled = []
        batch_size = 64 if device == "cuda" else 1  # a CPU gains nothing from a batch of windows
        for start in range(0, len(waves), batch_size):
            batch = list(waves[start : start + batch_size])
            mels = extractor(batch, sampling_rate=16_000, return_tensors="pt", device=device).input_features
            states = encoder(mels.to(device, dtype), output_hidden_states=True).hidden_states
            lengths = torch.tensor([len(wave) // 320 + 1 for wave in batch])
            max_length = int(lengths.max())
            frames = torch.stack([states[layer][:, :max_length] for layer in layers]).float()
            frames = F.layer_norm(frames, frames.shape[3:])
            weights = ((torch.arange(max_length) < lengths[:, None]) / lengths[:, None]).to(device)[..., None]
            mean = (frames * weights).sum(dim=2, keepdim=True)
            deviation = ((frames - mean).square() * weights).sum(dim=2).sqrt()
            pooled.extend(torch.cat([mean[:, :, 0], deviation]).transpose(0, 1).cpu().numpy())
        return pooled

    return extract_features
