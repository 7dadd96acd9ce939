"""The predictor that HDA and the other networks share: a network averaged over windows of scaled frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureSource
from sser_hpc.label_types import LabelType, OutputScaling, get_label_type, get_model_label_type
from sser_hpc.methods.interface import PREDICTION_MEMORY_BYTES, select_network_weights
from sser_hpc.training.devices import use_mixed_precision
from sser_hpc.training.scaling import GroupScaling
from sser_hpc.training.windows import Windows

if TYPE_CHECKING:
    from sser_hpc.methods.graph_context import GraphContext


@dataclass(frozen=True)
class WindowPredictor:
    """A `Predictor` that averages the outputs of `network` over windows of `window_length` frames."""

    network: Any  # a module with a `classifier`, whose output has `utterance` and `logits`
    window_length: int
    array_name: str | None  # the array whose rows `read` returns; None if it returns one row
    read: Callable[[FeatureSource, Clip], np.ndarray]
    scaling: GroupScaling
    device: torch.device
    cpu_bfloat16: bool = False  # whether bfloat16 speeds up this network's training on a CPU
    memory_bytes: float = PREDICTION_MEMORY_BYTES
    label_type: LabelType = field(default_factory=partial(get_label_type, "classification"))
    output_scaling: OutputScaling = field(default_factory=OutputScaling)

    @property
    def scales_by(self) -> str:
        return self.scaling.by

    @property
    def scaled_corpora(self) -> list[str]:
        return self.scaling.corpora

    def load_model(self, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Load `tensors` into the network, and return a predictor with the outputs that `description` states."""
        self.network.eval().load_state_dict(select_network_weights(tensors, self.network))
        output_scaling = OutputScaling.from_description(description)
        return replace(self, label_type=get_model_label_type(description), output_scaling=output_scaling)

    def load_windows(self, splits: Sequence[Sequence[Clip]], store: FeatureSource) -> Windows:
        """Return the scaled frames in `store` of all clips of `splits`, in order. Each split is scaled separately."""
        read = partial(self.read, store)
        entries = []
        for split in splits:
            split_scaling = self.scaling.fit_missing_groups(split, read)
            entries += [(clip, split_scaling) for clip in split]

        def read_scaled_rows(index: int) -> np.ndarray:
            clip, scaling = entries[index]
            return scaling.apply(clip, read(clip))

        lengths = [store.count_rows(clip.digest, self.array_name) if self.array_name else 1 for clip, _ in entries]
        return Windows(read_scaled_rows, lengths, self.device, self.memory_bytes)

    def build_inputs(self, clips: Sequence[Clip], store: FeatureSource) -> tuple[tuple[Tensor, ...], np.ndarray]:
        """Return the network's arguments for windows that cover `clips` in `store`, and each window's clip index.

        A clip's logits are the mean over its windows.
        """
        x, clip_indices = self.load_windows([clips], store).cover_clips(np.arange(len(clips)), self.window_length)
        return (x,), clip_indices

    @torch.inference_mode()
    def average_output(
        self, output_name: str, windows: Windows, clip_indices: np.ndarray, fast_evaluation: bool
    ) -> Tensor:
        """Return the network's output `output_name`, averaged over the `windows` of each of `clip_indices`.

        `fast_evaluation` uses the fewest windows that cover each clip and the training precision: three times faster.
        """
        self.network.eval()
        with use_mixed_precision(self.device, on_cpu=fast_evaluation and self.cpu_bfloat16):
            return windows.average(
                clip_indices,
                self.window_length,
                lambda x, _: getattr(self.network(x), output_name),
                overlap=not fast_evaluation,
            )

    def predict_window_probabilities(
        self, windows: Windows, clip_indices: np.ndarray, *, fast_evaluation: bool = False
    ) -> np.ndarray:
        """Return the probabilities, or values under regression, of `clip_indices` in `windows`.

        See `average_output` for `fast_evaluation`.
        """
        if not len(clip_indices):
            return np.empty((0, self.network.classifier.out_features), np.float32)
        logits = self.average_output("logits", windows, clip_indices, fast_evaluation)
        return self.output_scaling.unstandardize_outputs(self.label_type.apply_activation(logits).numpy())

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, output_count) probabilities or values of `clips` in `store`."""
        return self.predict_window_probabilities(self.load_windows([clips], store), np.arange(len(clips)))

    def build_graph(self, context: "GraphContext") -> np.ndarray:
        """Add `predict_probabilities` for the clip of `context` to its graph."""
        clip = context.clip
        frames = context.get_stored_scaling(self.scaling).apply(clip, self.read(context.store, clip))
        examples, _ = self.build_inputs([clip], context.example_store)
        logits = context.average_windows(lambda x: self.network(x).logits, self.network, [frames], examples)
        activated: Any = self.label_type.apply_activation(logits)
        return self.output_scaling.unstandardize_outputs(activated)

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the (clip_count, width) utterance embeddings of `clips` in `store`."""
        windows = self.load_windows([clips], store)
        return self.average_output("utterance", windows, np.arange(len(clips)), fast_evaluation=False).numpy()
