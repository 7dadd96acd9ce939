"""Averaging finished runs on the same held-out clips into one model, predictions.csv and set of scores."""

from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from sser_hpc.errors import UserError
from sser_hpc.inference.ensemble_format import check_members, write_ensemble_model
from sser_hpc.label_types import get_label_type
from sser_hpc.label_types.calibration import apply_temperature, fit_temperature
from sser_hpc.workspace import paths
from sser_hpc.workspace.predictions import PredictionTable, copy_predictions, read_predictions
from sser_hpc.workspace.records import read_run_record
from sser_hpc.workspace.scores import Scores
from sser_hpc.workspace.uncalibrated import UncalibratedOutputs, read_uncalibrated_outputs, write_uncalibrated_outputs


def _identify_clips(table: PredictionTable) -> list[list[str] | None]:
    """Return the columns that identify each clip. Paths lose their directory, since a corpus may have moved."""
    file_names = [PurePath(path).name for path in table.get_column("path")]
    return [file_names, table.score_names, *map(table.columns.get, ("speaker", "label", "start"))]


def _average_fit_clips(members: Sequence[UncalibratedOutputs], predictions: np.ndarray) -> UncalibratedOutputs:
    """Return the outputs of an ensemble with `predictions`. Each fit clip averages the `members` that held it out."""
    digests, first_indices, clip_indices, member_counts = np.unique(
        np.concatenate([member.fit_digests for member in members]),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    sums = np.zeros((len(digests), predictions.shape[1]))
    np.add.at(sums, clip_indices, np.concatenate([member.fit_probabilities for member in members]))
    labels = np.concatenate([member.fit_labels for member in members])[first_indices]
    return UncalibratedOutputs(predictions, digests, sums / member_counts[:, None], labels)


def write_average(
    directory: Path, run_directories: Sequence[Path], privacy: dict[str, Any] | None = None
) -> tuple[dict[str, Scores], float | None]:
    """Write the averaged `model/` and predictions.csv of `run_directories` in `directory`.

    `privacy` is the privacy statement for the model, if any.

    Returns:
        The scores by corpus, and the temperature, which is None unless every run is calibrated.
    """
    first_run = read_run_record(run_directories[0])
    assert first_run is not None
    model_directories = [run / paths.MODEL_DIRECTORY for run in run_directories]
    check_members(model_directories)
    label_type = get_label_type(first_run.label_type)
    names = first_run.classes
    files = [run / paths.PREDICTIONS_FILE for run in run_directories]
    tables = list(map(read_predictions, files))
    if any(_identify_clips(table) != _identify_clips(tables[0]) for table in tables):
        raise UserError("the runs predicted different clips, so their predictions cannot be averaged.")
    members = list(map(read_uncalibrated_outputs, run_directories))
    means = np.mean(
        [
            member.predictions if member else np.reshape(table.get_predictions(label_type, names), (-1, len(names)))
            for member, table in zip(members, tables, strict=True)
        ],
        axis=0,
    )
    directory.mkdir(parents=True, exist_ok=True)
    temperature = None
    if all(members):
        outputs = _average_fit_clips([member for member in members if member], means)
        write_uncalibrated_outputs(directory, outputs)
        has_target = first_run.protocol.target is not None
        temperature = fit_temperature(outputs.fit_probabilities, outputs.fit_labels, has_target=has_target)
    means = apply_temperature(means, temperature)
    write_ensemble_model(directory / paths.MODEL_DIRECTORY, model_directories, privacy, temperature)
    cells = (label_type.format_prediction(mean, names) for mean in means)
    copy_predictions(files[0], directory / paths.PREDICTIONS_FILE, cells)
    labels = label_type.read_labels(tables[0].columns, names)
    scores = {}
    for score_name, first_scores in first_run.scores.items():
        indices = [
            index
            for index, name in enumerate(tables[0].score_names)
            if name == score_name and label_type.is_labelled(labels[index])
        ]
        fields = label_type.compute_scores([labels[index] for index in indices], means[indices], names)
        scores[score_name] = Scores(**first_scores.to_json() | fields)
    return scores, temperature
