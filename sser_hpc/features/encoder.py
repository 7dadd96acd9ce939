"""The `encoder` feature set: hidden states of a frozen pretrained model, each frame normalised over its width.

`pooled` is (1, 2 × layers × width): the selected layers' means over time, then their standard deviations.
`frames` is (frames, width) in float16: the mean of the selected layers.
`states` is (frames, width) in float16: the output of layer `frozen_layers`, not normalised.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sser_hpc.errors import UserError
from sser_hpc.features import pretrained
from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.batching import BatchedEncoder
from sser_hpc.features.precision import convert_to_half, has_bfloat16
from sser_hpc.features.wav2vec import PaddedWav2Vec, SequentialWav2Vec
from sser_hpc.features.whisper import PackedWhisper, PaddedWhisper
from sser_hpc.features.whisper_weights import load_whisper_encoder
from sser_hpc.spec.encoder import EncoderConfig

# Whisper's position embeddings cover 30 s, and the cost of attention is quadratic in the length.
MAX_SEGMENT_SAMPLES = 30 * SAMPLE_RATE
Clips = Sequence[Sequence[np.ndarray]]  # each clip's consecutive segments
Arrays = dict[str, np.ndarray]


def _encode_unpadded(
    network: PackedWhisper | SequentialWav2Vec,
    layers: Sequence[int],
    keep_frames: bool,
    state_layer: int | None,
    clips: Clips,
) -> list[Arrays]:
    """Pool each clip separately, so that the order of summation does not depend on the other clips."""
    statistics: list[list[Tensor]] = [[] for _ in clips]
    totals: list[Any] = [0] * len(clips)
    stored_states: list[np.ndarray] = []
    for layer_number, states in enumerate(network([segment for clip in clips for segment in clip]), start=1):
        if layer_number not in layers and layer_number != state_layer:
            continue
        segment_states = iter(states)
        for index, clip in enumerate(clips):
            frames = torch.cat([*islice(segment_states, len(clip))])
            if layer_number == state_layer:
                stored_states.append(convert_to_half(frames).cpu().numpy())
            if layer_number not in layers:
                continue
            frames = F.layer_norm(frames, frames.shape[1:])
            mean = frames.mean(dim=0)
            statistics[index].append(torch.stack([mean, (frames - mean).square_().mean(dim=0).sqrt_()]))
            if keep_frames:
                totals[index] += frames
    features = [
        {"pooled": torch.stack(layer_statistics, dim=1).reshape(1, -1).cpu().numpy()} for layer_statistics in statistics
    ]
    if keep_frames:
        for arrays, total in zip(features, totals, strict=True):
            arrays["frames"] = (total / len(layers)).half().cpu().numpy()
    if state_layer:
        for arrays, clip_states in zip(features, stored_states, strict=True):
            arrays["states"] = clip_states
    return features


def load_pretrained_model(settings: EncoderConfig) -> tuple[Any, Any]:
    """Return the transformers model of the pinned `settings`, in float32 on the CPU, and its feature extractor."""
    import transformers

    directory = pretrained.get_encoder_directory(settings)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(directory, **options)
        model, loading_info = transformers.AutoModel.from_pretrained(
            directory, dtype=torch.float32, output_loading_info=True, **options
        )
    except Exception as error:  # each weight format raises different exception types
        raise UserError(f"the encoder in {directory} cannot be loaded: {error!s:.200}") from None
    # transformers would fill these with random values.
    missing_keys = [key for key in loading_info["missing_keys"] if not key.startswith(("decoder.", "masked_spec"))]
    pretrained.check_missing_weights(directory, missing_keys)
    return model.eval(), extractor


def choose_encoder_dtype(settings: EncoderConfig, device: torch.device) -> torch.dtype:
    """Return the type in which the encoder of `settings` multiplies on `device`."""
    return torch.bfloat16 if settings.precision == "auto" and has_bfloat16(device) else torch.float32


@lru_cache(maxsize=2)  # a model of two encoders alternates between them
def _load_encoder(settings_json: str, device: torch.device, padded: bool) -> Callable[[Clips], list[Arrays]]:
    settings = pretrained.pin_encoder(EncoderConfig.model_validate_json(settings_json), download=True)
    assert settings.layers is not None
    directory = pretrained.get_encoder_directory(settings)
    dtype = choose_encoder_dtype(settings, device)
    network: PackedWhisper | PaddedWhisper | SequentialWav2Vec | PaddedWav2Vec
    if pretrained.read_config(directory)["model_type"] == "whisper":
        weights = load_whisper_encoder(directory, max(settings.layers))
        network = (PaddedWhisper if padded else PackedWhisper)(weights, device, dtype)
    else:
        model, extractor = load_pretrained_model(settings)
        network = (PaddedWav2Vec if padded else SequentialWav2Vec)(
            model, extractor, max(settings.layers), device, dtype
        )
    keep_frames = settings.output == "frames"
    if isinstance(network, PaddedWhisper | PaddedWav2Vec):
        return BatchedEncoder(network, settings.layers, keep_frames, device, settings.frozen_layers)
    return partial(_encode_unpadded, network, settings.layers, keep_frames, settings.frozen_layers)


@torch.inference_mode()
def extract_encoder_features(
    waves: Sequence[np.ndarray], settings: EncoderConfig, device: str = "cpu", *, padded: bool | None = None
) -> list[Arrays]:
    """Return the arrays of each of `waves` from the encoder that `settings` specifies, computed on `device`.

    A wave longer than 30 s is encoded in equal segments, whose frames are concatenated. `padded` selects padded
    batches, which are faster on a GPU and slower on a CPU. By default they are used unless `device` is the CPU.
    """
    if padded is None:
        padded = device != "cpu"
    with torch.inference_mode(False):
        encode = _load_encoder(settings.model_dump_json(), torch.device(device), padded)
    segment_counts = [math.ceil(len(wave) / MAX_SEGMENT_SAMPLES) for wave in waves]
    clips = [
        np.array_split(wave, segment_count) if segment_count > 1 else [wave]
        for wave, segment_count in zip(waves, segment_counts, strict=True)
    ]
    return encode(clips)
