"""Rendering of a figure, as SVG for the page and as PDF for a paper."""

import io
import math
import re
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure as Canvas

from sser_hpc.report.blocks import Figure

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # skips the automatic search for each title's position
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "text.parse_math": False,  # a `$` in a name is literal
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
}
_CHARACTERS_PER_INCH = 12
_AUTOMATIC_LABEL_PREFIXES = "_child", "_no", "_con"  # matplotlib's names for unlabelled artists


def _build_canvas(figure: Figure) -> Canvas:
    column_count = min(figure.column_count, len(figure.panels))
    row_count = math.ceil(len(figure.panels) / column_count)
    width, height = figure.panel_size
    canvas = Canvas(layout="constrained", dpi=72)
    legend: dict[str, Any] = {}
    for index, panel in enumerate(figure.panels):
        axes = canvas.add_subplot(row_count, column_count, index + 1)
        axes.set_title(textwrap.fill(panel.title, int(0.85 * width * _CHARACTERS_PER_INCH), max_lines=3))
        panel.draw(axes)
        artists: list[Any] = [*axes.lines, *axes.collections, *axes.containers]
        for artist in artists:
            label = str(artist.get_label())
            if not label.startswith(_AUTOMATIC_LABEL_PREFIXES):
                legend[label] = artist
    legend_height = 0.0
    if legend:
        labels = [textwrap.shorten(label, 70, placeholder="…") for label in legend]
        legend_column_count = max(1, int(column_count * width * _CHARACTERS_PER_INCH / (max(map(len, labels)) + 7)))
        canvas.legend(list(legend.values()), labels, loc="outside lower center", ncols=legend_column_count)
        legend_height = 0.1 + 0.2 * math.ceil(len(legend) / legend_column_count)
    canvas.set_size_inches(column_count * width, row_count * height + legend_height)
    return canvas


def draw_figure(figure: Figure) -> tuple[str, bytes]:
    """Render `figure`, and return an <svg> element and the content of a PDF file."""
    svg = io.StringIO()
    pdf = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # a browser has more fonts
        canvas = _build_canvas(figure)
        canvas.get_layout_engine().execute(canvas)  # type: ignore[union-attr]
        canvas.set_layout_engine(None)
        canvas.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    start_tag, _, content = svg.getvalue()[svg.getvalue().index("<svg") :].partition(">")
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", start_tag) + ">" + content, pdf.getvalue()
