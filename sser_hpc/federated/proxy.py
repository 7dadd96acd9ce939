"""The proxy classifier that scores feature masks: a small network for each mask and fold, trained as one batch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sser_hpc.training.class_weights import compute_clip_weights

HIDDEN_WIDTH = 256
EPOCH_COUNT = 10
MAX_BATCH_SIZE = 200  # as in scikit-learn's MLP
# The curvature of the loss falls with the class count, so the stable learning rate of plain SGD grows with it.
LEARNING_RATE_PER_CLASS = 0.04
_CPU_MASK_BATCH_SIZE = 2


@dataclass(frozen=True)
class Folds:
    """The data and initial weights that all masks share, so that two masks' scores differ only by their features."""

    train: Tensor  # (steps, folds, batch, features + 1), scaled, with a last column of ones for the bias
    targets: Tensor  # (steps, folds, classes, batch), one-hot
    weights: Tensor  # (steps, folds, 1, batch): balances the classes, and is 0 for padding
    test: Tensor  # (folds, clips, features + 1)
    first_layer: Tensor  # (HIDDEN_WIDTH, features + 1), initial weights
    test_labels: Tensor  # (folds, clips)
    test_weights: Tensor  # (folds, clips): summed over the correct clips, these give the UAR


def assign_folds(labels: np.ndarray, speakers: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each clip's fold index: grouped by `speakers` if there are `fold_count`, else stratified by `labels`."""
    _, speaker_indices, clip_counts = np.unique(speakers, return_inverse=True, return_counts=True)
    fold_indices = np.empty(len(labels), int)
    if len(clip_counts) < fold_count:
        fold_indices[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % fold_count
        return fold_indices
    fold_sizes = np.zeros(fold_count)
    for speaker_index in np.lexsort((rng.random(len(clip_counts)), -clip_counts)):
        smallest_fold = fold_sizes.argmin()
        fold_indices[speaker_indices == speaker_index] = smallest_fold
        fold_sizes[smallest_fold] += clip_counts[speaker_index]
    return fold_indices


def prepare_folds(
    features: np.ndarray,
    labels: np.ndarray,
    fold_indices: np.ndarray,
    rng: np.random.Generator,
    device: str | torch.device,
    dtype: torch.dtype = torch.float32,
) -> Folds:
    """Scale `features` by each fold's training clips, and pad all folds to one shape, as `dtype` on `device`.

    `labels` and `fold_indices` count from 0. `rng` draws the batches and the initial weights.
    """
    fold_sizes = np.bincount(fold_indices)
    fold_count = len(fold_sizes)
    class_count = labels.max() + 1
    column_count = features.shape[1] + 1
    max_train_count = len(labels) - fold_sizes.min()
    step_count = math.ceil(max_train_count / MAX_BATCH_SIZE)
    batch_size = math.ceil(max_train_count / step_count)
    train = np.zeros((step_count, fold_count, batch_size, column_count), np.float32)
    targets = np.zeros((step_count, fold_count, class_count, batch_size), np.float32)
    weights = np.zeros((step_count, fold_count, 1, batch_size), np.float32)
    test = np.zeros((fold_count, fold_sizes.max(), column_count), np.float32)
    test_labels, test_weights = np.zeros((2, fold_count, fold_sizes.max()), np.float32)
    for fold, size in enumerate(fold_sizes):
        is_test = fold_indices == fold
        train_rows = rng.permutation(np.flatnonzero(~is_test))
        mean = features[train_rows].mean(axis=0, dtype=np.float64)
        std = features[train_rows].std(axis=0, dtype=np.float64)
        scaled = np.c_[(features - mean) / np.where(std > 1e-12, std, np.inf), np.ones(len(labels))]
        batch_rows, step_indices = np.divmod(np.arange(len(train_rows)), step_count)
        train[step_indices, fold, batch_rows] = scaled[train_rows]
        targets[step_indices, fold, labels[train_rows], batch_rows] = 1
        weights[step_indices, fold, 0, batch_rows] = compute_clip_weights(labels[train_rows], total=step_count)
        test[fold, :size] = scaled[is_test]
        test_labels[fold, :size] = labels[is_test]
        test_weights[fold, :size] = compute_clip_weights(labels, total=1)[is_test]
    first_layer = (rng.standard_normal((HIDDEN_WIDTH, column_count)) / math.sqrt(column_count)).astype(np.float32)
    operands = (torch.from_numpy(array).to(device, dtype) for array in (train, targets, weights, test, first_layer))
    return Folds(*operands, *(torch.from_numpy(array).to(device) for array in (test_labels, test_weights)))


def score_masks(masks: np.ndarray, folds: Folds) -> np.ndarray:
    """Return the UAR over `folds` of each row of `masks`, a boolean (mask_count, feature_count) array."""
    if folds.train.device.type != "cpu":
        return _train_and_score(masks, folds)
    # A CPU is faster on slices of the batch that stay in its cache, and masks of similar width need little padding.
    order = np.argsort(masks.sum(axis=1), kind="stable")
    scores = np.empty(len(masks))
    for indices in np.array_split(order, math.ceil(len(masks) / _CPU_MASK_BATCH_SIZE)):
        scores[indices] = _train_and_score(masks[indices], folds)
    return scores


def _train_and_score(masks: np.ndarray, folds: Folds) -> np.ndarray:
    """Return the UAR of each of `masks`. The gradients are explicit, so each update is one in-place product."""
    device = folds.train.device
    mask_count = len(masks)
    _, fold_count, class_count, batch_size = folds.targets.shape
    network_count = mask_count * fold_count
    learning_rate = LEARNING_RATE_PER_CLASS * class_count

    # Each network gets only its mask's columns, padded with zeros to the widest mask.
    with_bias = np.c_[masks, np.ones(mask_count, bool)]
    order = np.argsort(~with_bias, axis=1, kind="stable")[:, : with_bias.sum(axis=1).max()]
    columns = torch.from_numpy(order).to(device)
    is_selected = torch.from_numpy(np.take_along_axis(with_bias, order, axis=1)).to(device)

    def gather_columns(values: Tensor) -> Tensor:
        """Map (fold_count, row_count, feature_count + 1) to (network_count, row_count, width)."""
        index = columns[:, None, None].expand(-1, fold_count, values.shape[1], -1)
        return values.expand(mask_count, -1, -1, -1).gather(3, index).mul_(is_selected[:, None, None]).flatten(0, 1)

    steps = [
        (gather_columns(x), target.repeat(mask_count, 1, 1), weight.repeat(mask_count, 1, 1) * -learning_rate)
        for x, target, weight in zip(folds.train, folds.targets, folds.weights, strict=True)
    ]
    # (network_count, width, HIDDEN_WIDTH)
    first_layer = gather_columns(folds.first_layer.expand(fold_count, -1, -1)).mT.contiguous()
    second_layer = first_layer.new_zeros(network_count, class_count, HIDDEN_WIDTH)
    bias = first_layer.new_zeros(network_count, class_count, 1)
    hidden, hidden_gradient = first_layer.new_empty(2, network_count, batch_size, HIDDEN_WIDTH)
    for _ in range(EPOCH_COUNT):
        for x, target, weight in steps:
            torch.bmm(x, first_layer, out=hidden).relu_()
            error = torch.baddbmm(bias, second_layer, hidden.mT).softmax(dim=1).sub_(target).mul_(weight)
            torch.bmm(error.mT, second_layer, out=hidden_gradient)
            second_layer.baddbmm_(error, hidden)
            bias += error.sum(dim=2, keepdim=True)
            # ReLU's derivative, in one pass.
            torch.ops.aten.threshold_backward(hidden_gradient, hidden, 0, grad_input=hidden_gradient)
            first_layer.baddbmm_(x.mT, hidden_gradient)

    test_hidden = torch.bmm(gather_columns(folds.test), first_layer).relu_()
    predicted = torch.baddbmm(bias, second_layer, test_hidden.mT).argmax(dim=1)
    is_correct = predicted.view(mask_count, fold_count, -1) == folds.test_labels
    return (is_correct * folds.test_weights).sum(dim=(1, 2)).cpu().numpy().astype(np.float64)
