"""The server's measurements of a round. They use only messages and held-out clips, so are as private as the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sser_hpc.corpora.task import Task
from sser_hpc.methods.interface import restrict_to_corpus_classes

# The report plots this many. The server validates clients in turn, so all of them would cost client_count × clip_count.
VALIDATED_CLIENT_COUNT = 10


class RoundReports:
    """A report on each of `client_count` clients. The first `VALIDATED_CLIENT_COUNT` also get a validation score.

    `global_weights` hold the start of the round while messages arrive. `predict_validation` maps weights to their
    predictions for the validation clips of `task`.
    """

    def __init__(
        self, task: Task, client_count: int, global_weights: Tensor, predict_validation: Callable[[Tensor], np.ndarray]
    ) -> None:
        self._task = task
        self._client_count = client_count
        self._global_weights = global_weights
        self._predict_validation = predict_validation
        self._reports: dict[int, dict[str, Any]] = {}

    def record_message(self, client: int, client_weights: Tensor | None, byte_count: int) -> None:
        """Record a message of `byte_count` bytes from `client`, and measure its `client_weights`, if any."""
        report: dict[str, Any] = {"bytes_up": byte_count}
        self._reports[client] = report
        if client_weights is None:
            return
        report["drift"] = float(torch.dist(client_weights, self._global_weights))
        clips = self._task.validation
        has_classes = self._task.label_type == "classification"
        if client < VALIDATED_CLIENT_COUNT and has_classes and any(clip.label for clip in clips):
            predicted = restrict_to_corpus_classes(self._task, clips, self._predict_validation(client_weights)).argmax(
                axis=1
            )
            is_correct = [
                self._task.classes[index] == clip.label
                for index, clip in zip(predicted, clips, strict=True)
                if clip.label
            ]
            report["validation_war"] = float(np.mean(is_correct))

    def finish_round(self, broadcast_byte_count: int) -> list[dict[str, Any]]:
        """Return every client's report, sampled or not. Each receives `broadcast_byte_count` bytes."""
        return [
            {**self._reports.pop(client, {"bytes_up": 0}), "bytes_down": broadcast_byte_count}
            for client in range(self._client_count)
        ]
