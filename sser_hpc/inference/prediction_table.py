"""The columns and rows in which predictions are printed or written."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sser_hpc.label_types import LabelType

if TYPE_CHECKING:
    from sser_hpc.inference.model import Prediction


def list_outputs(prediction: "Prediction") -> list[float]:
    """Return the probabilities of `prediction`, or a regression's values, in the model's order."""
    return [*prediction.probabilities.values(), *prediction.values.values()]


def tabulate_predictions(
    predictions: Sequence["Prediction"],
    label_type: LabelType,
    names: Sequence[str],
    *,
    for_display: bool = False,
    has_spans: bool = False,
) -> tuple[list[str], list[list[object]]]:
    """Return a header, and a row for each of the usable `predictions` of the classes or dimensions `names`.

    The output columns are those of predictions.csv. With `for_display`, they are headed by `names` and have two
    decimals. With `has_spans`, `start` and `end` are columns even if no prediction has them.
    """
    columns = ["path", "predicted"] if label_type.has_classes else ["path"]
    if has_spans or any(prediction.start or prediction.end for prediction in predictions):
        columns += ["start", "end"]
    if any(prediction.channel is not None for prediction in predictions):
        columns.append("channel")
    output_columns = names if for_display else label_type.get_prediction_columns(names)
    rows = []
    for prediction in predictions:
        cells = [getattr(prediction, column) for column in columns]
        outputs = list_outputs(prediction)
        if for_display:
            cells += [f"{value:.2f}" for value in outputs]
        else:
            cells += map(label_type.format_prediction(np.array(outputs), names).get, output_columns)
        rows.append(["" if cell is None else cell for cell in cells])
    return [*columns, *output_columns], rows
