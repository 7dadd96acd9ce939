"""The Transformer block that both papers use.

Attention is written from `nn.Linear`, so that the same weights train with and without per-clip clipping.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Up to this length the attention matrix is small, and on a CPU in bfloat16 the fused kernel is slower.
_MAX_UNFUSED_TOKEN_COUNT = 512


class SelfAttention(nn.Module):
    """Multi-head self-attention with `head_count` heads over tokens of `width` features."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.heads = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Attend over `x`, of shape (batch, tokens, width). `valid_mask` is (batch, tokens) and False at padding."""
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        if q.is_cpu and q.dtype == torch.bfloat16 and valid_mask is None and x.shape[1] <= _MAX_UNFUSED_TOKEN_COUNT:
            attended = (q * q.shape[3] ** -0.5 @ k.mT).softmax(dim=3) @ v
        else:
            attention_mask = None if valid_mask is None else valid_mask[:, None, None, :]
            attended = F.scaled_dot_product_attention(q, k, v, attention_mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    """A pre-norm block on (batch, tokens, width): m = MSA(LN(x)) + x, then MLP(LN(m)) + m."""

    def __init__(self, width: int, head_count: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, head_count)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), valid_mask))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))
