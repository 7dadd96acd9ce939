"""What a predictor needs to add itself to an exported graph.

A predictor is exportable if it has `build_graph(context: GraphContext)`, which returns as a (1, output_count)
`GraphArray` what `predict_probabilities` returns for `context.clip`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import UserError
from sser_hpc.features.store import FeatureSource
from sser_hpc.files import compute_key
from sser_hpc.graphs.array import GraphArray
from sser_hpc.graphs.builder import GraphBuilder
from sser_hpc.training.scaling import GroupScaling


@dataclass(frozen=True)
class GraphContext:
    """The `graph` of one `clip`, whose corpus selects the scaling.

    Attributes:
        store: The features of `clip` as `GraphArray`s, which record the numpy operations that are applied to them.
        example_store: The features of a generated recording under the id of `clip`, from which to read shapes.
        architecture: Those fields of the predictor's model.json that define its network, if it has any.
    """

    graph: GraphBuilder
    clip: Clip
    store: FeatureSource
    example_store: FeatureSource
    architecture: Mapping[str, Any] | None = None

    def get_stored_scaling(self, scaling: GroupScaling) -> GroupScaling:
        """Return `scaling` with the stored statistics for `clip`. Raise UserError if `predict` would fit them."""
        name = scaling.get_group_name(self.clip)
        statistics = scaling.groups.get(name, scaling.fallbacks.get(self.clip.corpus))
        if statistics is not None:
            return replace(scaling, groups={name: statistics})
        corpora = ", ".join(scaling.corpora or scaling.fallbacks)
        remedy = f"Give --corpus with one of: {corpora}" if corpora else "Train it with `scaling: corpus` or `source`"
        raise UserError(
            f"This model cannot be exported: it scales by {scaling.by} and stores no scaling for "
            f"{self.clip.corpus or 'new recordings'}, and a graph cannot fit one to a single recording. {remedy}."
        )

    def average_windows(
        self, function: Callable[..., Tensor], network: nn.Module, inputs: Sequence[Any], examples: Sequence[Tensor]
    ) -> GraphArray:
        """Return the (1, width) mean of `function` over the windows of `Windows.cover_clips`, one window at a time.

        Args:
            function: Takes a batch of windows, and any features of the entire clip.
            network: The module whose weights `function` uses.
            inputs: The clip's (frame_count, band_count) frames, then those features.
            examples: A batch of each argument of `function`.
        """
        frames, *clip_features = inputs
        window_length = examples[0].shape[1]
        frame_count = frames.count_rows()
        spare_count = np.maximum(frame_count - window_length, 0)
        gap_count = (2 * spare_count + window_length - 1) // window_length
        trace_key = compute_key(self.architecture, window_length) if self.architecture else None

        def build_outputs(index: GraphArray) -> list[GraphArray]:
            start = index * spare_count // np.maximum(gap_count, 1)
            window = frames[(start + np.arange(window_length)) % frame_count]
            single_examples = [example[:1].clone() for example in examples]
            return self.graph.add_network(
                lambda *arguments: [function(*arguments)],
                network,
                [window, *clip_features],
                single_examples,
                trace_key=trace_key,
            )

        [outputs] = self.graph.map_range(build_outputs, gap_count + 1)
        return outputs.mean(axis=0, keepdims=True)
