"""Whisper's encoder on batches of clips at their actual lengths, instead of its fixed 30 s window."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.features.padding import build_padding_mask, upload_waves
from sser_hpc.features.spectra import HOP_LENGTH, WINDOW_LENGTH, get_mel_filters
from sser_hpc.features.whisper_weights import WhisperEncoder

_BLOCK_ROW_COUNT = 256


def _pad_block(rows: Tensor) -> Tensor:
    return rows if len(rows) == _BLOCK_ROW_COUNT else F.pad(rows, (0, 0, 0, _BLOCK_ROW_COUNT - len(rows)))


def _apply_blockwise(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply the row-wise `function` to `inputs` in zero-padded blocks of exactly `_BLOCK_ROW_COUNT` rows."""
    blocks = zip(*(rows.split(_BLOCK_ROW_COUNT) for rows in inputs), strict=True)
    return torch.cat([function(*map(_pad_block, block)) for block in blocks])[: len(inputs[0])]


def _unfold_taps(convolution: nn.Conv1d, x: Tensor) -> Tensor:
    """Unfold (..., frames, channels) to (..., output frames, 3 × channels), making `convolution` a matrix product."""
    return F.pad(x, (0, 0, 1, 1)).unfold(-2, 3, convolution.stride[0]).flatten(-2)


def _convolve_taps(convolution: nn.Conv1d, taps: Tensor) -> Tensor:
    return F.gelu(F.linear(taps, convolution.weight.flatten(1), convolution.bias))


class _Whisper:
    """The steps of a layer, on (..., frames, width)."""

    def __init__(self, encoder: WhisperEncoder, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._encoder = encoder
        self._window = torch.hann_window(WINDOW_LENGTH, device=device)
        self._mel_filters = torch.tensor(get_mel_filters(encoder.conv1.in_channels, WINDOW_LENGTH), device=device)
        # Norms and the residual stream stay in float32.
        for module in self._encoder.to(device).modules():
            if isinstance(module, nn.Linear | nn.Conv1d):
                module.to(dtype)

    def _compute_log_mel(self, waves: Sequence[np.ndarray], padding: Tensor | None = None) -> Tensor:
        """Return (clip_count, frames, bands), as `WhisperFeatureExtractor` gives for each wave alone."""
        samples = upload_waves(waves, self._device, margin=WINDOW_LENGTH // 2)
        windows = samples.unfold(1, WINDOW_LENGTH, HOP_LENGTH)[:, :-1] * self._window
        mel = torch.fft.rfft(windows).abs().square() @ self._mel_filters
        if padding is not None:
            mel.masked_fill_(padding, 0)
        log_mel = mel.clamp_(min=1e-10).log10_()
        return (log_mel.maximum(log_mel.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def _project_qkv(self, layer: Any, x: Tensor) -> Tensor:
        normalized = layer.self_attn_layer_norm(x).to(self._dtype)
        attention = layer.self_attn
        return torch.stack(
            [attention.q_proj(normalized), attention.k_proj(normalized), attention.v_proj(normalized)], dim=-2
        )

    def _apply_attention(self, projected: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map (clip_count, frames, 3, width) to (clip_count, frames, width)."""
        query, key, value = projected.unflatten(3, (self._encoder.head_count, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask).transpose(1, 2).flatten(2)

    def _apply_feed_forward(self, layer: Any, x: Tensor, attended: Tensor) -> Tensor:
        x = x + layer.self_attn.out_proj(attended)
        return x.add_(layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x).to(self._dtype)))))


class PackedWhisper(_Whisper):
    """An encoder that concatenates all clips' frames without padding, and runs attention within each clip.

    Every other step works on blocks with a fixed number of rows: kernels choose their order of summation by shape, so
    this keeps a clip's result bitwise independent of the other clips.
    """

    def _convolve_clips(self, convolution: nn.Conv1d, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        taps = [_unfold_taps(convolution, clip) for clip in clips]
        rows = _apply_blockwise(partial(_convolve_taps, convolution), torch.cat(taps).to(self._dtype))
        return rows.split([len(clip) for clip in taps])

    def __call__(self, waves: Sequence[np.ndarray]) -> Iterator[Sequence[Tensor]]:
        """Yield, for each layer, the (frames, width) hidden states of each of `waves`, which last at most 30 s."""
        mels = [self._compute_log_mel([wave])[0] for wave in waves]
        clips = self._convolve_clips(self._encoder.conv2, self._convolve_clips(self._encoder.conv1, mels))
        lengths = [len(clip) for clip in clips]
        x = torch.cat([clip + self._encoder.embed_positions.weight[: len(clip)] for clip in clips])
        for layer in self._encoder.layers:
            projected = _apply_blockwise(partial(self._project_qkv, layer), x).split(lengths)
            attended = torch.cat([self._apply_attention(clip[None])[0] for clip in projected])
            x = _apply_blockwise(partial(self._apply_feed_forward, layer), x, attended)
            yield x.split(lengths)


class PaddedWhisper(_Whisper):
    """An encoder of padded, masked batches. Every step, including the spectrogram, runs on the device."""

    batch_seconds = 320

    def count_frames(self, sample_count: int) -> int:
        """Return the number of output frames for a wave of `sample_count` samples."""
        return (sample_count // HOP_LENGTH + 1) // 2

    def __call__(self, waves: Sequence[np.ndarray], frame_padding: Tensor) -> Iterator[Tensor]:
        """Yield each layer's (clip_count, frames, width) states for `waves`, which last at most 30 s.

        `frame_padding` is (clip_count, frames), and True beyond each clip's length.
        """
        mel_lengths = [len(wave) // HOP_LENGTH for wave in waves]
        mel_padding = build_padding_mask(mel_lengths, self._device)[..., None]
        x = self._compute_log_mel(waves, mel_padding).to(self._dtype)
        for convolution in self._encoder.conv1, self._encoder.conv2:
            x = _convolve_taps(convolution, _unfold_taps(convolution, x.masked_fill_(mel_padding, 0)))
        x = x + self._encoder.embed_positions.weight[: x.shape[1]]
        attention_mask = ~frame_padding[:, None, None]
        for layer in self._encoder.layers:
            x = self._apply_feed_forward(layer, x, self._apply_attention(self._project_qkv(layer, x), attention_mask))
            yield x
