"""t-SNE maps of the input features, and of the embeddings that the classifier receives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sser_hpc.analysis.tsne import compute_tsne
from sser_hpc.report import plots
from sser_hpc.report.blocks import Figure, Panel, Section
from sser_hpc.report.run_groups import RunGroup
from sser_hpc.workspace import paths

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_CLIP_COUNT = 12
_MAX_VARIANT_COUNT = 5
_MAX_EMOTION_COUNT = 9
_NOTE = "Each map is a t-SNE of its own, so distances cannot be compared between maps. Labels only colour the points."


def _plot_points(title: str, points: np.ndarray, categories: np.ndarray, mask: np.ndarray | bool = True) -> Panel:
    """Colour `points` by `categories`. Points outside `mask`, or without a category, are grey."""

    def draw(axes: "Axes") -> None:
        is_colored = np.broadcast_to(mask, len(points)) & (categories != "")
        axes.plot(*points[~is_colored].T, ".", color="#dddddd", markersize=3)
        for index, category in enumerate(np.unique(categories[categories != ""])):
            marker = "o^sDv"[index % 5]
            category_points = points[is_colored & (categories == category)]
            axes.plot(
                *category_points.T,
                marker,
                color=plots.get_color(index),
                markersize=3.5,
                markeredgewidth=0,
                label=category,
            )
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#cccccc")

    return Panel(title, draw)


def _build_per_emotion_figure(maps: list[tuple[str, np.ndarray]], corpora: np.ndarray, labels: np.ndarray) -> Figure:
    """Highlight each emotion in the first and the last of `maps`."""
    emotions = np.unique(labels[labels != ""])[:_MAX_EMOTION_COUNT]
    plotted_maps = [maps[0], maps[-1]] if len(maps) > 2 else maps
    panels = [
        _plot_points(f"{emotion}, {title.partition(':')[0].lower()}", points, corpora, labels == emotion)
        for title, points in plotted_maps
        for emotion in emotions
    ]
    titles = " and ".join(f"“{title}”" for title, _ in plotted_maps)
    note = f"The maps of {titles}, with one emotion picked out."
    return Figure("t-SNE of each emotion", panels, note, len(emotions), (10.2 / max(len(emotions), 4), 1.9))


def build_maps_section(groups: Sequence[RunGroup]) -> Section:
    """Show t-SNE maps of the first task in `groups`, for the variants that embedded the same clips."""
    files = [(group, file) for group in groups if (file := group.find_file(paths.EMBEDDINGS_FILE))]
    if not files:
        return Section("Feature space")
    first_group, first_file = files[0]
    first_run = first_group.done_runs[0]
    first_arrays = dict(np.load(first_file))
    corpora = first_arrays["corpus"]
    labels = first_arrays["label"]
    if not first_group.label_type.has_classes and len(set(corpora)) <= 1:  # nothing would colour the points
        return Section("Feature space")
    task_files = [(group, file) for group, file in files if group.task == first_group.task]
    if len(task_files) > _MAX_VARIANT_COUNT:
        # An ablation's complete system is usually its first or last variant.
        task_files = [*task_files[: _MAX_VARIANT_COUNT - 1], task_files[-1]]
    default_name = "adaptation" if first_run.protocol.target == "adaptation" else "training"
    embeddings = {"Before: input features": first_arrays["before"]}
    for group, file in task_files:
        arrays = dict(np.load(file))
        if np.array_equal(arrays["label"], labels) and np.array_equal(arrays["corpus"], corpora):
            embeddings[f"After: {group.system or default_name}"] = arrays["after"]
    # A model that gives every clip the same embedding has no map.
    maps = [
        (title, compute_tsne(rows, perplexity=min(30, len(rows) // 4)))
        for title, rows in embeddings.items()
        if len(rows) >= _MIN_CLIP_COUNT and rows.any()
    ]
    clip_kind = "held-out clips" if first_run.clients else "clips"
    note = f"{len(labels)} {clip_kind} of {first_group.task}, in one run. {_NOTE}"
    column_count = 4 if len(maps) == 4 else 3
    panel_size = (10.2 / column_count, 2.8) if len(maps) > 2 else (4.4, 3.4)
    corpus_panels = [_plot_points(title, points, corpora) for title, points in maps]
    corpus_figure = Figure("t-SNE by corpus", corpus_panels, note, column_count, panel_size)
    if not first_group.label_type.has_classes:
        return Section("Feature space", [corpus_figure])
    emotion_panels = [_plot_points(title, points, labels) for title, points in maps]
    if len(set(corpora)) <= 1:
        return Section("Feature space", [Figure("t-SNE by emotion", emotion_panels, note, column_count, panel_size)])
    return Section(
        "Feature space",
        [
            corpus_figure,
            Figure("t-SNE by emotion", emotion_panels, "", column_count, panel_size),
            _build_per_emotion_figure(maps, corpora, labels),
        ],
    )
