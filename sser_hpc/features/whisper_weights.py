"""Loading the first layers of Whisper's encoder from a transformers checkpoint.

Importing transformers takes longer than encoding 40 s of audio, and it also reads the decoder.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sser_hpc.errors import UserError
from sser_hpc.features import pretrained


class WhisperLayer(nn.Module):
    """The weights of one encoder layer, under the names that transformers stores."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = nn.ModuleDict(
            {
                name: nn.Linear(width, width, bias=name != "k_proj")
                for name in ("q_proj", "k_proj", "v_proj", "out_proj")
            }
        )
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, width)


class WhisperEncoder(nn.Module):
    """The weights of the convolutions and first `layer_count` layers of the model whose config.json is `config`."""

    def __init__(self, config: dict[str, Any], layer_count: int) -> None:
        super().__init__()
        width = config["d_model"]
        self.head_count: int = config["encoder_attention_heads"]
        self.conv1 = nn.Conv1d(config["num_mel_bins"], width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding.from_pretrained(torch.empty(config["max_source_positions"], width))
        self.layers = nn.ModuleList(WhisperLayer(width, config["encoder_ffn_dim"]) for _ in range(layer_count))


def _read_encoder_tensors(directory: Path) -> dict[str, Tensor]:
    """Read the weights in `directory`, and name them relative to the encoder, whatever head the model has."""
    tensors: dict[str, Tensor] = {}
    for file in pretrained.list_weight_files(directory):
        if file.suffix == ".safetensors":
            tensors |= safetensors.torch.load_file(file)
        elif file.suffix == ".bin":
            tensors |= torch.load(file, map_location="cpu", weights_only=True)
    return {name.removeprefix("model.").removeprefix("encoder."): tensor for name, tensor in tensors.items()}


def load_whisper_encoder(directory: Path, layer_count: int) -> WhisperEncoder:
    """Return the encoder in `directory`, up to layer `layer_count`, in float32 on the CPU."""
    config = pretrained.read_config(directory)
    try:
        if (activation := config.get("activation_function", "gelu")) != "gelu":
            raise ValueError(f"activation_function is `{activation}`, but Whisper's is `gelu`")
        with torch.device("meta"):
            encoder = WhisperEncoder(config, layer_count)
        tensors = _read_encoder_tensors(directory)
        weights = {name: tensors[name].float() for name in encoder.state_dict() if name in tensors}
        missing_keys = encoder.load_state_dict(weights, strict=False, assign=True).missing_keys
    except Exception as error:  # each weight format raises different exception types
        raise UserError(f"the encoder in {directory} cannot be loaded: {error!s:.200}") from None
    pretrained.check_missing_weights(directory, missing_keys)
    return encoder.requires_grad_(False)
