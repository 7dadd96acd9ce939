"""The wav2vec2, HuBERT and WavLM encoders, one clip at a time or in padded batches."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.features.padding import build_padding_mask, center_valid, upload_waves

INPUT_EPSILON = 1e-7  # as in `Wav2Vec2FeatureExtractor`


class _Wav2Vec:
    def __init__(self, model: Any, extractor: Any, layer_count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._model = model.to(device)
        self._extractor = extractor
        self._device = device
        self._dtype = dtype
        del model.encoder.layers[layer_count:]
        self._states: list[Tensor] = []
        # The model's own `hidden_states` would apply the final norm to the last remaining layer.
        for layer in model.encoder.layers:
            layer.register_forward_hook(self._record_state)

    def _record_state(self, layer: Any, inputs: Any, output: Tensor | tuple[Tensor, ...]) -> None:
        self._states.append((output[0] if isinstance(output, tuple) else output).float())

    def _compute_states(self, values: Tensor, attention_mask: Tensor | None = None) -> list[Tensor]:
        try:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                self._model(values, attention_mask=attention_mask)
            return self._states
        finally:
            self._states = []


class SequentialWav2Vec(_Wav2Vec):
    """An encoder of one wave at a time, so that a clip's result is bitwise independent of the other clips."""

    def __call__(self, waves: Sequence[np.ndarray]) -> Iterator[Sequence[Tensor]]:
        """Iterate over the layers, giving the (frames, width) hidden states of each of `waves`."""
        clips = []
        for wave in waves:
            values = self._extractor(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
            clips.append([state[0] for state in self._compute_states(values.to(self._device))])
        return zip(*clips, strict=True)


class _MaskedChannelNorm(nn.Module):
    """A `GroupNorm` with one channel per group, whose statistics over time ignore `padding`."""

    padding: Tensor  # (clip_count, 1, frames), set for each batch

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        centered, _, variance = center_valid(x, self.padding, dim=2)
        scale = self.norm.weight[:, None] * (variance + self.norm.eps).rsqrt()
        return torch.addcmul(self.norm.bias[:, None], centered, scale)


class PaddedWav2Vec(_Wav2Vec):
    """An encoder of padded batches.

    An attention mask alone leaves padding in three normalisations: the input's, a group norm, and HuBERT's batch norm.
    """

    batch_seconds = 160  # the first convolution's output is 6.5 MB per second of audio

    def __init__(self, model: Any, extractor: Any, layer_count: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, extractor, layer_count, device, dtype)
        self._convolutions = list(zip(model.config.conv_kernel, model.config.conv_stride, strict=True))
        self._channel_norm = None
        first_layer = model.feature_extractor.conv_layers[0]
        if isinstance(first_layer.layer_norm, nn.GroupNorm):
            self._channel_norm = first_layer.layer_norm = _MaskedChannelNorm(first_layer.layer_norm)
        batch_norm = getattr(model.encoder.pos_conv_embed, "batch_norm", None)
        if batch_norm is not None:
            batch_norm.register_forward_hook(self._zero_padded_frames)

    def _zero_padded_frames(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        return output.masked_fill(self._frame_padding[:, None], 0)

    def count_frames(self, sample_count: int, convolution_count: int | None = None) -> int:
        """Return the length of `sample_count` samples after `convolution_count` convolutions (default: all)."""
        length = sample_count
        for kernel_size, stride in self._convolutions[:convolution_count]:
            length = (length - kernel_size) // stride + 1
        return length

    def __call__(self, waves: Sequence[np.ndarray], frame_padding: Tensor) -> Iterator[Tensor]:
        """Iterate over the layers' (clip_count, frames, width) states for `waves`. `frame_padding` marks padding."""
        self._frame_padding = frame_padding
        if self._channel_norm is not None:
            lengths = [self.count_frames(len(wave), convolution_count=1) for wave in waves]
            self._channel_norm.padding = build_padding_mask(lengths, self._device)[:, None]
        values = upload_waves(waves, self._device)
        sample_padding = build_padding_mask([len(wave) for wave in waves], self._device)
        if self._extractor.do_normalize:
            centered, _, variance = center_valid(values, sample_padding, dim=1)
            values = centered / (variance + INPUT_EPSILON).sqrt()
        with warnings.catch_warnings():
            # transformers gives WavLM's attention a boolean mask and a float bias.
            warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")
            return iter(self._compute_states(values, (~sample_padding).long()))
