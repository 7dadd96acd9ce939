"""The hierarchical emotion representation of Lu et al., section 2.1. Equation numbers are the paper's."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sser_hpc.models.blocks import TransformerBlock


@dataclass(frozen=True)
class Architecture:
    """The sizes of an `HdaNetwork`. The comments give the paper's symbols."""

    bands: int  # F
    segment_frames: int  # k
    window_segments: int  # T / k
    frame_width: int  # d_f
    segment_width: int  # d_s
    utterance_width: int  # d_u
    depth: int  # L
    heads: int
    dropout: float

    @property
    def window(self) -> int:
        """The number of input frames, T."""
        return self.segment_frames * self.window_segments


class HdaOutput(NamedTuple):
    """The representation at each level of the hierarchy, and the logits."""

    frames: Tensor  # (batch, T, d_f)
    segments: Tensor  # (batch, T / k, d_s)
    utterance: Tensor  # (batch, d_u)
    logits: Tensor  # (batch, classes)


class HdaNetwork(nn.Module):
    """The frame, segment and utterance encoders of the given `size`, and a classifier with `class_count` outputs."""

    def __init__(self, size: Architecture, class_count: int) -> None:
        super().__init__()
        self.size = size

        def build_transformer(width: int) -> nn.Sequential:
            blocks = (TransformerBlock(width, size.heads, 2 * width, size.dropout) for _ in range(size.depth))
            return nn.Sequential(*blocks)

        self.frame_projection = nn.Linear(size.bands, size.frame_width)
        self.frame_positions = nn.Parameter(0.02 * torch.randn(size.window, size.frame_width))
        self.frame_transformer = build_transformer(size.frame_width)
        self.from_spectrogram = nn.Linear(size.segment_frames * size.bands, size.segment_width)
        self.from_frames = nn.Linear(size.segment_frames * size.frame_width, size.segment_width)
        self.segment_positions = nn.Parameter(0.02 * torch.randn(size.window_segments, size.segment_width))
        self.segment_transformer = build_transformer(size.segment_width)
        self.segment_norm = nn.LayerNorm(size.segment_width)
        self.utterance_projection = nn.Linear(size.segment_width, size.utterance_width)
        self.classifier = nn.Linear(size.utterance_width, class_count)

    def forward(self, x: Tensor) -> HdaOutput:
        """Return each level's representation of the spectrogram windows `x`, of shape (batch, T, F)."""

        def flatten_segments(rows: Tensor) -> Tensor:  # FL in (4): (batch, T, d) to (batch, T / k, k * d)
            return rows.unflatten(1, (self.size.window_segments, self.size.segment_frames)).flatten(2)

        def add_positions(tokens: Tensor, positions: Tensor) -> Tensor:
            # Stacked runs have separate positions. Casting to the tokens' dtype avoids a cast in every layer.
            run_positions = positions.type_as(tokens).view(-1, 1, *tokens.shape[1:])
            return (tokens.unflatten(0, (len(run_positions), -1)) + run_positions).flatten(0, 1)

        frames = self.frame_transformer(add_positions(self.frame_projection(x), self.frame_positions))  # (1) to (3)
        embedded = self.from_spectrogram(flatten_segments(x)) + self.from_frames(flatten_segments(frames))  # (4)
        segments = self.segment_transformer(add_positions(embedded, self.segment_positions))  # (5), (6)
        utterance = self.utterance_projection(self.segment_norm(segments).mean(dim=1))  # (7)
        return HdaOutput(frames, segments, utterance, self.classifier(utterance))
