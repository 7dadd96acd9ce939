"""HDA in plain PyTorch, with our default sizes, losses, batches, augmentation, schedule and objective.

python -m benchmarks.peers.torch_hda DIRECTORY DEVICE STEP_COUNT [LAMBDA_F LAMBDA_S LAMBDA_U]

DIRECTORY contains source.csv and target.csv, and the source.h5 and target.h5 with their log-mel frames.
"""

import csv
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sser_hpc.training.perturbation import draw_perturbations, perturb_windows

BAND_COUNT = 64
SEGMENT_LENGTH = 8  # frames
BATCH_SIZE = 32
LAMBDAS = 0.3, 0.3, 1.0


@dataclass(frozen=True)
class Size:
    """The dimensions of a network."""

    segment_count: int
    frame_width: int
    width: int
    depth: int
    head_count: int
    dropout: float


SIZES = {"default": Size(12, 32, 64, 1, 2, 0.0), "paper": Size(32, 64, 256, 4, 4, 0.1)}


class Network(nn.Module):
    """HDA's network, from standard transformer layers."""

    def __init__(self, size: Size, class_count: int) -> None:
        super().__init__()

        def build_transformer(width: int) -> nn.Module:
            options = {"activation": "gelu", "batch_first": True, "norm_first": True}
            layers = [
                nn.TransformerEncoderLayer(width, size.head_count, 2 * width, 0.0, **options) for _ in range(size.depth)
            ]
            for layer in layers:  # ours has dropout on the two residual branches alone
                layer.dropout1.p = layer.dropout2.p = size.dropout
            return nn.Sequential(*layers)

        self.frame_projection = nn.Linear(BAND_COUNT, size.frame_width)
        self.frame_transformer = build_transformer(size.frame_width)
        self.frame_positions = nn.Parameter(0.02 * torch.randn(SEGMENT_LENGTH * size.segment_count, size.frame_width))
        self.from_spectrogram = nn.Linear(SEGMENT_LENGTH * BAND_COUNT, size.width)
        self.from_frames = nn.Linear(SEGMENT_LENGTH * size.frame_width, size.width)
        self.segment_positions = nn.Parameter(0.02 * torch.randn(size.segment_count, size.width))
        self.segment_transformer = build_transformer(size.width)
        self.segment_norm = nn.LayerNorm(size.width)
        self.utterance_projection = nn.Linear(size.width, size.width)
        self.classifier = nn.Linear(size.width, class_count)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        segment_shape = len(x), len(self.segment_positions), -1
        frames = self.frame_transformer(self.frame_projection(x) + self.frame_positions)
        embedded = self.from_spectrogram(x.reshape(segment_shape)) + self.from_frames(frames.reshape(segment_shape))
        segments = self.segment_transformer(embedded + self.segment_positions)
        utterance = self.utterance_projection(self.segment_norm(segments).mean(dim=1))
        return frames, segments, utterance, self.classifier(utterance)


def compute_mk_mmd(samples: Tensor) -> Tensor:
    """Compute the multi-kernel MMD between the first and the second half of `samples`."""
    row_count = len(samples)
    half = row_count // 2
    norms = samples.square().sum(dim=1)
    distances = norms[:, None] + norms - 2 * samples @ samples.T
    bandwidth = distances.sum() / (row_count * (row_count - 1))
    kernel = sum(torch.exp(-distances / (bandwidth * scale)) for scale in (0.25, 0.5, 1, 2, 4)) / 5
    within = kernel[:half, :half].sum() + kernel[half:, half:].sum() - kernel.trace()
    return within / (half * (half - 1)) - 2 * kernel[:half, half:].mean()


def sample_positions(level: Tensor) -> Tensor:
    """Sample four positions per clip from `level`, of shape (clip_count, position_count, width)."""
    indices = torch.rand(level.shape[:2], device=level.device).topk(4).indices
    return level.take_along_dim(indices[..., None], dim=1).flatten(0, 1)


def read_corpus(directory: Path, name: str) -> tuple[list[dict[str, str]], list[np.ndarray]]:
    """Return the manifest rows and the standardised frames of the corpus `name` in `directory`."""
    with (directory / f"{name}.csv").open(newline="") as table, h5py.File(directory / f"{name}.h5") as file:
        rows = list(csv.DictReader(table))
        clips = [file[f"frames/{index}"][:] for index in range(len(rows))]
    clips = [clip - 0.8 * clip.mean(axis=0) for clip in clips]
    training_frames = np.concatenate(
        [clip for clip, row in zip(clips, rows, strict=True) if row["split"] != "validation"]
    )
    mean, deviation = training_frames.mean(axis=0), training_frames.std(axis=0)
    return rows, [(clip - mean) / deviation for clip in clips]


def sample_window(clip: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `length` frames of `clip` at a random offset and speed."""
    speed = math.exp(rng.uniform(-0.05, 0.05))
    start = rng.random() * max(len(clip) - length * speed, 0)
    return clip.take((start + np.arange(length) * speed + 0.5).astype(int), axis=0, mode="wrap")


class Run:
    """The data, network and optimizer of one training run."""

    def __init__(
        self,
        directory: Path,
        device: str,
        step_count: int,
        lambdas: tuple[float, ...] = LAMBDAS,
        size: str = "default",
        seed: int = 0,
    ) -> None:
        self.device = device
        self.step_count = step_count
        self.lambdas = lambdas
        self.step_index = 0
        self.window_length = SEGMENT_LENGTH * SIZES[size].segment_count
        rows, self.source = read_corpus(directory, "source")
        _, self.target = read_corpus(directory, "target")
        self.labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
        is_validation = np.array([row["split"] == "validation" for row in rows])
        weights = ~is_validation / np.bincount(self.labels[~is_validation])[self.labels]
        self.sampling_probabilities = weights / weights.sum()
        self.rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.model = Network(SIZES[size], self.labels.max() + 1).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.05)

    def compute_loss(self, x: Tensor, labels: Tensor, ramp: Tensor | float, *perturbations: Tensor) -> Tensor:
        frames, segments, utterance, logits = self.model(perturb_windows(x, *perturbations))
        levels = sample_positions(frames), sample_positions(segments), utterance
        alignment = sum(weight * compute_mk_mmd(level) for weight, level in zip(self.lambdas, levels, strict=True))
        return F.cross_entropy(logits[:BATCH_SIZE], labels, label_smoothing=0.1) + ramp * alignment

    def step(self) -> None:
        self.step_index += 1
        progress = self.step_index / self.step_count
        source = self.rng.choice(len(self.source), BATCH_SIZE, p=self.sampling_probabilities)
        target = self.rng.choice(len(self.target), BATCH_SIZE, replace=False)
        clips = [self.source[i] for i in source] + [self.target[i] for i in target]
        windows = np.stack([sample_window(clip, self.window_length, self.rng) for clip in clips])
        ramp = np.array(min(1, progress / 0.3), np.float32)
        arrays = windows, self.labels[source], ramp, *draw_perturbations((len(clips),), BAND_COUNT, 0.5, self.rng)
        loss = self.compute_loss(*(torch.from_numpy(array).to(self.device) for array in arrays))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = 2e-3 * min(1, progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2
        self.optimizer.step()

    @torch.inference_mode()
    def predict_probabilities(self, clips: list[np.ndarray]) -> Tensor:
        last_starts = [max(len(clip) - self.window_length, 0) for clip in clips]
        starts = [
            np.linspace(0, last, 1 + math.ceil(2 * last / self.window_length)).astype(int) for last in last_starts
        ]
        windows = [
            clip.take(offsets[:, None] + np.arange(self.window_length), axis=0, mode="wrap")
            for clip, offsets in zip(clips, starts, strict=True)
        ]
        batches = torch.from_numpy(np.concatenate(windows)).split(128)
        logits = torch.cat([self.model(x.to(self.device))[-1] for x in batches]).cpu()
        return torch.stack([part.mean(dim=0) for part in logits.split([len(offsets) for offsets in starts])]).softmax(
            dim=1
        )

    def compute_objective(self) -> float:
        """Compute the nuclear norm of the target's predictions, scaled to at most 1."""
        self.model.eval()
        target = self.predict_probabilities(self.target)
        return float(torch.linalg.matrix_norm(target, "nuc")) / math.sqrt(target.numel())


def build_training_step(
    directory: str, device: str, step_count: str, size: str, compiler_mode: str = ""
) -> Callable[[], None]:
    """Return the step of a new run. A `compiler_mode` applies `torch.compile` to its loss."""
    run = Run(Path(directory), device, int(step_count), size=size)
    if compiler_mode:
        run.compute_loss = torch.compile(run.compute_loss, mode=compiler_mode)
    return run.step


def train_run(
    directory: Path, device: str, step_count: int, seed: int = 0, lambdas: tuple[float, ...] = LAMBDAS
) -> float:
    """Train for `step_count` steps, save the weights, and return the objective."""
    run = Run(directory, device, step_count, lambdas, seed=seed)
    for _ in range(run.step_count):
        run.step()
    with tempfile.TemporaryFile(dir=directory) as file:
        torch.save(run.model.state_dict(), file)
    return run.compute_objective()


if __name__ == "__main__":
    directory, device, step_count, *lambdas = sys.argv[1:]
    print(train_run(Path(directory), device, int(step_count), lambdas=tuple(map(float, lambdas)) or LAMBDAS))
