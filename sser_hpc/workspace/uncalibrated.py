"""A calibrated run's probabilities before its temperature, which ensembles average and sweeps compare.

The six decimals of predictions.csv are too few to undo a temperature.
"""

import io
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from sser_hpc.files import check_format, write_bytes
from sser_hpc.workspace import paths

FORMAT = 1


@dataclass(frozen=True)
class UncalibratedOutputs:
    """Probabilities over the classes of each clip's corpus. The temperature is fitted to the `fit_` arrays."""

    predictions: np.ndarray  # (row_count, class_count), in the order of predictions.csv
    fit_digests: np.ndarray  # (clip_count,), of validation and cross-validated training clips
    fit_probabilities: np.ndarray  # (clip_count, class_count)
    fit_labels: np.ndarray  # (clip_count,) class indices


def write_uncalibrated_outputs(run_directory: Path, outputs: UncalibratedOutputs) -> None:
    """Write `outputs` in `run_directory`."""
    buffer = io.BytesIO()
    np.savez(buffer, format=FORMAT, **vars(outputs))
    write_bytes(run_directory / paths.UNCALIBRATED_FILE, buffer.getvalue())


def read_uncalibrated_outputs(run_directory: Path) -> UncalibratedOutputs | None:
    """Return the outputs in `run_directory`, or None if its run is not calibrated."""
    file = run_directory / paths.UNCALIBRATED_FILE
    if not file.exists():
        return None
    with np.load(file) as arrays:
        check_format(file, int(arrays["format"]), FORMAT)
        return UncalibratedOutputs(**{field.name: arrays[field.name] for field in fields(UncalibratedOutputs)})
