"""The fine-tuned encoder as a source of features, on which a probe is fitted as on the frozen one."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sser_hpc.features.store import FeatureSource
from sser_hpc.methods.finetune.batches import read_clip_states
from sser_hpc.methods.finetune.network import UpperLayers
from sser_hpc.methods.finetune.replicas import Replicas

_GPU_BATCH_FRAMES = 8192  # with padding
_CHUNK_CLIP_COUNT = 1024  # whose vectors the tasks exchange at once


class FinetunedVectors:
    """A `FeatureSource` with the `pooled` array that `network` computes from `store`, for the entries that were added.

    A CPU encodes each clip separately, so its vector is bitwise independent of the others. A GPU encodes masked
    batches, which changes only rounding. All of `replicas` must make the same calls.
    """

    def __init__(
        self,
        network: UpperLayers,
        store: FeatureSource,
        replicas: Replicas | None = None,
        *,
        vectors: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._network = network
        self._store = store
        self._replicas = replicas or Replicas()
        self._vectors: dict[str, np.ndarray] = dict(vectors or {})  # those already computed, by entry id

    def _encode_sorted(self, entry_ids: Sequence[str], width: int) -> Tensor:
        """Return the vectors of `entry_ids`, which are sorted longest first."""
        device = self._network.device
        vectors = torch.empty(len(entry_ids), width, device=device)
        start = 0
        while start < len(entry_ids):
            frame_count = self._store.count_rows(entry_ids[start], "states")
            end = start + (1 if device.type == "cpu" else max(1, _GPU_BATCH_FRAMES // frame_count))
            vectors[start:end] = self._network([read_clip_states(self._store, id_) for id_ in entry_ids[start:end]])
            start = end
        return vectors.cpu()

    @torch.no_grad()
    def add_entries(self, entry_ids: Iterable[str]) -> None:
        """Compute the vectors of `entry_ids`."""
        missing_ids = sorted(set(entry_ids) - self._vectors.keys())
        missing_ids.sort(key=lambda entry_id: -self._store.count_rows(entry_id, "states"))
        for start in range(0, len(missing_ids), _CHUNK_CLIP_COUNT):
            chunk = missing_ids[start : start + _CHUNK_CLIP_COUNT]
            width = self._store.read(chunk[0], "pooled").shape[1]
            shard = self._encode_sorted(self._replicas.select_shard(chunk), width)
            self._vectors.update(zip(chunk, self._replicas.gather_on_host(shard, len(chunk)).numpy(), strict=True))

    def count_rows(self, id_: str, name: str) -> int:
        """Return the number of rows that the entry `id_` has in the array `name`."""
        return len(self.read(id_, name))

    def read(self, id_: str, name: str) -> np.ndarray:
        """Return the (1, width) vector of the entry `id_`. Raise a KeyError unless `name` is `pooled`."""
        if name != "pooled":
            raise KeyError(name)
        return self._vectors[id_][None]
