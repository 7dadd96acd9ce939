"""Panel types that several sections use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sser_hpc.report.blocks import Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can distinguish, and three more.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#8c6d31", "#7b4fb0", "#999999")
Series = Mapping[str, tuple[Any, Any]]  # x and y, by label


def get_color(index: int) -> str:
    """Return the colour at `index`, cycling through `COLORS`."""
    return COLORS[index % len(COLORS)]


def shorten_labels(labels: Sequence[str], max_length: int = 32) -> list[str]:
    """Shorten each of `labels` to `max_length` characters, with an ellipsis in the middle."""
    return [
        label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"
        for label in labels
    ]


def set_log_scale(axes: "Axes", axis_name: str) -> None:
    """Make the "x" or "y" axis logarithmic, with plain tick labels, since math text is disabled."""
    from matplotlib import ticker

    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    low, high = getattr(axes, f"get_{axis_name}lim")()
    if high < 4 * low:
        axis.set_major_locator(ticker.MaxNLocator(4))
    else:
        multiples = (1, 2, 5) if high < 40 * low else (1, 3) if high < 1e3 * low else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=multiples))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def plot_lines(
    title: str, series: Series, x_label: str, y_label: str, label_order: Sequence[str] = (), log_x: bool = False
) -> Panel:
    """Plot each of `series`. `label_order` lists the figure's labels, so that each has one colour in all panels."""

    def draw(axes: "Axes") -> None:
        for label, (xs, ys) in series.items():
            color = get_color(list(label_order or series).index(label))
            axes.plot(xs, ys, marker="o" if len(xs) < 12 else "", color=color, label=label or None, linewidth=1.3)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(nbins=5)
        if log_x:
            set_log_scale(axes, "x")
        elif all(isinstance(value, int) for xs, _ in series.values() for value in xs):
            axes.locator_params("x", integer=True, min_n_ticks=1)

    return Panel(title, draw)


def plot_bars(title: str, names: Sequence[str], series: Mapping[str, Any], x_label: str) -> Panel:
    """Plot a horizontal bar for each of `names` in each of `series`."""

    def draw(axes: "Axes") -> None:
        thickness = 0.8 / len(series)
        for index, (label, values) in enumerate(series.items()):
            positions = np.arange(len(names)) - 0.4 + (index + 0.5) * thickness
            axes.barh(positions, values, thickness, color=get_color(index), label=label or None)
        axes.set_yticks(range(len(names)), shorten_labels(names))
        axes.set(xlabel=x_label, ylim=(len(names) - 0.5, -0.5))
        axes.locator_params("x", nbins=4)

    return Panel(title, draw)


def plot_matrix(
    title: str,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    max_value: float | None = None,
    x_label: str = "",
) -> Panel:
    """Plot `values` as a heat map with rounded annotations. The darkest colour is `max_value`, or their maximum."""
    color_limit = values.max() if max_value is None else max_value
    is_annotated = max(values.shape) <= 14

    def draw(axes: "Axes") -> None:
        axes.pcolormesh(values, cmap="Blues", vmin=0, vmax=color_limit)
        for (row, column), value in np.ndenumerate(values):
            if is_annotated and round(value):
                color = "white" if value > 0.55 * color_limit else "black"
                axes.text(
                    column + 0.5, row + 0.5, f"{value:.0f}", ha="center", va="center", color=color, in_layout=False
                )
        axes.set_xticks(
            np.arange(len(columns)) + 0.5, shorten_labels(columns, 16), rotation=40, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(np.arange(len(rows)) + 0.5, shorten_labels(rows, 16))
        axes.set(ylim=(len(rows), 0), xlabel=x_label)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)

    return Panel(title, draw)
