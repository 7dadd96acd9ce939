"""Audacity's label track format: a line for each label, with its start, end and text between tabs, in UTF-8."""

import re

from sser_hpc.files import escape_csv_cell
from sser_hpc.inference.model import Prediction
from sser_hpc.inference.timelines.timeline import Timeline

# The format has no escapes, so a tab or a line break would start another field or label.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def _format_text(segment: Prediction) -> str:
    outputs = segment.values if segment.predicted is None else {segment.predicted: max(segment.probabilities.values())}
    text = ", ".join(f"{name} {value:.2f}" for name, value in outputs.items())
    if segment.channel is not None:
        text = f"channel {segment.channel}: {text}"
    return escape_csv_cell(_CONTROL_CHARACTERS.sub(" ", text))  # spreadsheets open these files too


def format_labels(timeline: Timeline) -> str:
    """Return a label for each segment of `timeline`, with its class and probability or its dimensions' values."""
    return "".join(
        f"{segment.start:.6f}\t{segment.end:.6f}\t{_format_text(segment)}\n" for segment in timeline.segments
    )
