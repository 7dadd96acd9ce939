"""Attribution over time and frequency: integrated gradients and attention weights."""

from collections.abc import Callable

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from sser_hpc.models.blocks import SelfAttention
from sser_hpc.training.windows import Windows

_TOTAL_STEP_COUNT = 24  # over all baselines
_MIN_STEP_COUNT = 10  # per baseline
_BATCH_SIZE = 48  # windows


def draw_noise_baselines(windows: Tensor) -> Tensor:
    """Draw eight low-amplitude noise baselines shaped like `windows`, for a network that normalises its input's scale.

    Such a network's score is discontinuous at the mean, so gradients integrated from there sum to zero.
    """
    noise = 0.25 * torch.randn(4, *windows.shape, generator=torch.Generator().manual_seed(0)).to(windows)
    return torch.cat([noise, -noise])


def compute_integrated_gradients(score: Callable[[Tensor], Tensor], windows: Tensor, baselines: Tensor) -> Tensor:
    """Attribute the `score` of `windows`, minus the mean score of `baselines`, to each element of `windows`.

    `windows` is (window_count, frame_count, band_count). `score` maps a batch of such tensors to one number each.
    """
    method = IntegratedGradients(score)
    step_count = max(_TOTAL_STEP_COUNT // len(baselines), _MIN_STEP_COUNT)
    options = {"n_steps": step_count, "internal_batch_size": max(1, _BATCH_SIZE // len(windows))}
    attributions = [method.attribute(windows[None], baseline[None], **options) for baseline in baselines]
    return torch.cat(attributions).mean(dim=0).detach()


def map_windows_to_frames(values: Tensor, frame_count: int, *, sum_overlaps: bool) -> np.ndarray:
    """Map per-window `values` back to a clip's `frame_count` frames. Overlaps are averaged, unless `sum_overlaps`."""
    index_column = np.arange(frame_count, dtype=np.float32)[:, None]
    index_windows = Windows(lambda _: index_column, [frame_count], torch.device("cpu"), 0)
    frame_indices = index_windows.cover_clips(np.arange(1), values.shape[1])[0].flatten().long()
    sums = torch.zeros(frame_count, values.shape[2]).index_add_(0, frame_indices, values.cpu().flatten(0, 1))
    return (sums if sum_overlaps else sums / frame_indices.bincount()[:, None]).numpy()


@torch.no_grad()
def compute_attention_received(layer: SelfAttention, run_forward: Callable[[], object]) -> Tensor:
    """Return the attention weights of `layer` during `run_forward`, averaged over heads and queries.

    The shape is (batch_size, token_count).
    """
    outputs: list[Tensor] = []
    with layer.qkv.register_forward_hook(lambda _, __, output: outputs.append(output)):
        run_forward()
    queries, keys, _ = outputs[0].unflatten(2, (3, layer.heads, -1)).permute(2, 0, 3, 1, 4)
    return (queries @ keys.mT / queries.shape[-1] ** 0.5).softmax(dim=-1).mean(dim=(1, 2))
