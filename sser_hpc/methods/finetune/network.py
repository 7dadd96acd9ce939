"""The trainable upper layers of an encoder, which turn the cached output of its frozen layers into `pooled` vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.errors import NonRetryableError
from sser_hpc.features import pretrained
from sser_hpc.features.encoder import choose_encoder_dtype, load_pretrained_model
from sser_hpc.features.graphs.pooling import normalize_frames, pool_layers
from sser_hpc.features.padding import center_valid
from sser_hpc.methods.finetune.config import check_trainable_layers
from sser_hpc.methods.finetune.layers import apply_layer
from sser_hpc.methods.finetune.packing import Packing, SeparatePacking, create_packing
from sser_hpc.spec.encoder import EncoderConfig
from sser_hpc.training.devices import upload_array

FRAMES_PER_SECOND = 50
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2", "intermediate_dense", "output_dense")
_MAX_SEGMENT_FRAMES = 30 * FRAMES_PER_SECOND  # as in extraction
_MIN_VARIANCE = 1e-12  # the square root has no gradient at 0


@dataclass(frozen=True)
class ClipStates:
    """What the frozen layers give for one clip, or for a span of it."""

    states: np.ndarray  # (frames, width)
    pooled: (
        np.ndarray
    )  # (1, 2 × layers × width), of the entire clip. Only the frozen layers, which are first, are read.


def _split_into_segments(frame_count: int) -> list[int]:
    segment_count = math.ceil(frame_count / _MAX_SEGMENT_FRAMES)
    return [(frame_count + index) // segment_count for index in reversed(range(segment_count))]


def _pool_frames(rows: Tensor, packing: Packing) -> Tensor:
    """Return the (clip_count, 2, width) means and standard deviations of the normalised `rows`."""
    statistics = []
    for frames, padding in zip(packing.unpack(F.layer_norm(rows, rows.shape[1:])), packing.paddings, strict=True):
        if padding is None:
            mean = frames.mean(dim=1, keepdim=True)
            variance = (frames - mean).square().mean(dim=1, keepdim=True)
        else:
            _, mean, variance = center_valid(frames, padding[..., None], dim=1)
        statistics.append(torch.cat([mean, variance.clamp(min=_MIN_VARIANCE).sqrt()], dim=1))
    return torch.cat(statistics)


class UpperLayers(nn.Module):
    """The layers of the encoder of `settings` above `frozen_layers`, up to the last of `layers`, on `device`.

    With a `lora_rank` only LoRA's matrices are trainable, and with None every weight is. Until it is trained, its
    output is the extractor's `pooled` array.
    """

    def __init__(self, settings: EncoderConfig, lora_rank: int | None, device: torch.device) -> None:
        super().__init__()
        settings = pretrained.pin_encoder(settings, download=True)
        assert settings.layers is not None and settings.frozen_layers is not None
        try:
            check_trainable_layers(settings.frozen_layers, max(settings.layers))
        except ValueError as error:  # the spec's own check does not know the default layers
            raise NonRetryableError(str(error)) from None
        model, _ = load_pretrained_model(settings)
        self.settings = settings
        self.device = device
        self._pooled_layers = settings.layers
        self._frozen_count = settings.frozen_layers
        self._config = model.config
        self._dtype = choose_encoder_dtype(settings, device)
        self._position_bias = None
        if model.config.model_type == "wavlm":
            self._position_bias = model.encoder.layers[0].attention.requires_grad_(False).to(device).compute_bias
        self.layers = nn.ModuleList(model.encoder.layers[settings.frozen_layers : max(settings.layers)])
        if lora_rank:
            self._add_lora(lora_rank)
        self.to(device).eval()

    def _add_lora(self, rank: int) -> None:
        import peft  # slow to import

        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(LORA_TARGETS))
        peft.inject_adapter_in_model(config, self.layers)
        for module in self.layers.modules():
            if isinstance(module, peft.tuners.lora.Linear):
                module.get_base_layer().to(self._dtype)  # autocast would convert it in every step

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the parameters that training changes, by name."""
        return {name: weights for name, weights in self.named_parameters() if weights.requires_grad}

    @torch.no_grad()
    def load_trainable_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite each of `get_trainable_weights` with its namesake in `tensors`."""
        self.load_state_dict({name: tensors[name] for name in self.get_trainable_weights()}, strict=False)

    def forward(self, clips: Sequence[ClipStates]) -> Tensor:
        """Return the float32 (clip_count, 2 × layers × width) vectors of `clips`."""
        rows = upload_array(np.concatenate([clip.states for clip in clips]), self.device).float()
        lengths = [len(clip.states) for clip in clips]
        segment_lengths = [segment_length for length in lengths for segment_length in _split_into_segments(length)]
        segment_packing = create_packing(segment_lengths, self.device)
        clip_packing = segment_packing if segment_lengths == lengths else create_packing(lengths, self.device)

        frozen_pooled_count = sum(number <= self._frozen_count for number in self._pooled_layers)
        pooled = np.stack([clip.pooled.reshape(2, -1, rows.shape[1])[:, :frozen_pooled_count] for clip in clips])
        statistics = list(upload_array(pooled, self.device).unbind(dim=2))
        for number, layer in enumerate(self.layers, start=self._frozen_count + 1):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                rows = apply_layer(layer, self._config, rows, segment_packing, self._position_bias).float()
            if number in self._pooled_layers:
                statistics.append(_pool_frames(rows, clip_packing))
        return torch.stack(statistics, dim=2).flatten(1)

    def _encode_segment(self, rows: Tensor) -> list[Tensor]:
        packing = SeparatePacking([rows.shape[0]])
        states = []
        for number, layer in enumerate(self.layers, start=self._frozen_count + 1):
            rows = apply_layer(layer, self._config, rows, packing, self._position_bias)
            if number in self._pooled_layers:
                states.append(rows)
        return states

    def build_graph(self, clip: ClipStates) -> np.ndarray:
        """Return the flat vector that `forward` gives for `clip`, whose arrays are `GraphArray`s."""
        states: Any = clip.states
        width = self._config.hidden_size
        examples = [torch.zeros(FRAMES_PER_SECOND, width)]
        layers = states.graph.map_segments(
            lambda rows: rows.graph.add_network(self._encode_segment, self, [rows], examples, has_variable_rows=True),
            states,
            _MAX_SEGMENT_FRAMES,
        )
        frozen_statistics = clip.pooled.reshape(2, -1)[:, : (len(self._pooled_layers) - len(layers)) * width]
        trained_statistics = pool_layers([normalize_frames(frames) for frames in layers])
        return np.concatenate([frozen_statistics, trained_statistics], axis=1).reshape(-1)
