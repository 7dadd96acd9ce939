"""The `encoder` feature set as a graph, in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sser_hpc.features import pretrained
from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.encoder import MAX_SEGMENT_SAMPLES, load_pretrained_model
from sser_hpc.features.graphs.pooling import normalize_frames, pool_layers
from sser_hpc.features.graphs.spectra import build_log10_mel
from sser_hpc.features.spectra import WINDOW_LENGTH
from sser_hpc.features.wav2vec import INPUT_EPSILON, SequentialWav2Vec
from sser_hpc.features.whisper import PaddedWhisper
from sser_hpc.features.whisper_weights import load_whisper_encoder
from sser_hpc.graphs.array import GraphArray
from sser_hpc.spec.features import FeaturesConfig

_CPU = torch.device("cpu")
_EXAMPLE_MEL_FRAME_COUNT = 101


class _WhisperGraph(PaddedWhisper):
    def _encode_log_mel(self, layer_numbers: Sequence[int], log_mel: Tensor) -> list[Tensor]:
        encoder = self._encoder
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(log_mel.T[None]))))[0].T
        states = [x + encoder.embed_positions(torch.arange(x.shape[0]))]
        for layer in encoder.layers:
            attended = self._apply_attention(self._project_qkv(layer, states[-1])[None])[0]
            states.append(self._apply_feed_forward(layer, states[-1], attended))
        return [states[number] for number in layer_numbers]

    def build_states(self, layer_numbers: Sequence[int], wave: GraphArray) -> list[GraphArray]:
        band_count = self._encoder.conv1.in_channels
        log_mel = build_log10_mel(wave, WINDOW_LENGTH, band_count, "reflect", 1e-10)[:-1]
        log_mel = (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4
        example = torch.zeros(_EXAMPLE_MEL_FRAME_COUNT, band_count)
        function = partial(self._encode_log_mel, layer_numbers)
        return wave.graph.add_network(function, self._encoder, [log_mel], [example], has_variable_rows=True)


class _Wav2VecGraph(SequentialWav2Vec):
    def _encode_wave(self, layer_numbers: Sequence[int], wave: Tensor) -> list[Tensor]:
        states = self._compute_states(wave[None])
        return [states[number - 1][0] for number in layer_numbers]

    def build_states(self, layer_numbers: Sequence[int], wave: GraphArray) -> list[GraphArray]:
        if self._extractor.do_normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.std() ** 2 + INPUT_EPSILON)
        function = partial(self._encode_wave, layer_numbers)
        return wave.graph.add_network(function, self._model, [wave], [torch.zeros(SAMPLE_RATE)], has_variable_rows=True)


def _round_to_half(values: Any) -> GraphArray:
    """Round `values` as the extractor's float16 arrays are, and return them in float32."""
    limit = np.finfo(np.float16).max
    return np.minimum(np.maximum(values, -limit), limit).astype(np.float16).astype(np.float32)


def build_encoder_arrays(wave: GraphArray, features: FeaturesConfig) -> dict[str, GraphArray]:
    """Return the arrays of the `encoder` set of `features` for the trimmed `wave`."""
    settings = pretrained.pin_encoder(features.encoder, download=True)
    assert settings.layers is not None
    directory = pretrained.get_encoder_directory(settings)
    layer_count = max(settings.layers)
    build_states: Callable[[Sequence[int], GraphArray], list[GraphArray]]
    if pretrained.read_config(directory)["model_type"] == "whisper":
        build_states = _WhisperGraph(load_whisper_encoder(directory, layer_count), _CPU, torch.float32).build_states
    else:
        build_states = _Wav2VecGraph(*load_pretrained_model(settings), layer_count, _CPU, torch.float32).build_states
    layer_numbers = sorted({*settings.layers, settings.frozen_layers or layer_count})
    outputs = wave.graph.map_segments(partial(build_states, layer_numbers), wave, MAX_SEGMENT_SAMPLES)
    states = dict(zip(layer_numbers, outputs, strict=True))
    layers = [normalize_frames(states[number]) for number in settings.layers]
    arrays = {"pooled": pool_layers(layers).reshape(1, -1)}
    if settings.output == "frames":
        arrays["frames"] = _round_to_half(sum(layers) / len(layers))
    if settings.frozen_layers:
        arrays["states"] = _round_to_half(states[settings.frozen_layers])
    return arrays
