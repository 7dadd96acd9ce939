"""The Calibration section: how often predictions of each confidence are correct."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sser_hpc.label_types.calibration import BIN_COUNT, compute_calibration_error, compute_noise_floor
from sser_hpc.report import plots
from sser_hpc.report.blocks import Cell, Figure, Panel, Section, Table, format_number, format_percent
from sser_hpc.report.outcomes import ClassOutcomes
from sser_hpc.report.run_groups import RunGroup, select_scored_sets, truncate_with_note

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PANEL_COUNT = 12
_MARKER_AREAS = (8, 150)  # in square points, of an empty bin and of the largest


def _plot_reliability(title: str, bin_sums: np.ndarray) -> Panel:
    clip_counts, confidence_sums, correct_counts, _ = bin_sums[:, bin_sums[0] > 0]

    def draw(axes: "Axes") -> None:
        points = 100 * confidence_sums / clip_counts, 100 * correct_counts / clip_counts
        areas = np.interp(clip_counts, (0, clip_counts.max()), _MARKER_AREAS)
        axes.plot((0, 100), (0, 100), color=plots.get_color(9), linewidth=1)
        axes.plot(*points, color=plots.get_color(0), linewidth=1)
        axes.scatter(*points, areas, color=plots.get_color(0), linewidths=0, zorder=3)
        axes.set(xlabel="confidence (%)", ylabel="accuracy (%)")

    return Panel(title, draw)


def _describe_temperatures(group: RunGroup) -> str:
    temperatures = sorted(run.temperature for run in group.done_runs if run.temperature is not None)
    if not temperatures:
        return "not calibrated"
    return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (temperatures[0], temperatures[-1])))


def _build_row(group: RunGroup, corpus: str, seed_bin_sums: np.ndarray) -> list[Cell]:
    clip_count, confidence_sum, correct_count, _ = seed_bin_sums.sum(axis=(0, 2))
    errors = (
        np.average(list(map(compute, seed_bin_sums)), weights=seed_bin_sums[:, 0].sum(axis=1))
        for compute in (compute_calibration_error, compute_noise_floor)
    )
    return [
        *(group.name, corpus, _describe_temperatures(group)),
        *(format_number(float(error), ".3f") for error in errors),
        *(format_percent(total / clip_count) for total in (confidence_sum, correct_count)),
    ]


def build_calibration_section(groups: Sequence[RunGroup]) -> Section:
    """Show the expected calibration error and the reliability diagram of each classifier in `groups`."""
    scored_sets = [
        (group, corpus, outcomes.seed_bin_sums)
        for group, corpus, outcomes in select_scored_sets(groups, ClassOutcomes)
        if outcomes.seed_bin_sums is not None
    ]
    header = ["variant", "scored on", "temperature", "ECE", "noise floor", "confidence", "accuracy"]
    table_note = (
        "Confidence is the probability of the predicted class. The expected calibration error (ECE) is its mean gap "
        f"from accuracy in {BIN_COUNT} bins of equal width, with folds pooled and seeds averaged. The noise floor is "
        "the ECE that exact probabilities would show on this many clips. A temperature is fitted on the sources, and "
        "need not suit another corpus, so that of a run with a target is at least 1."
    )
    plotted_sets, truncation_notes = truncate_with_note(scored_sets, _MAX_PANEL_COUNT, "Reliability diagrams")
    panels = [
        _plot_reliability(group.format_corpus_title(corpus), seed_bin_sums.sum(axis=0))
        for group, corpus, seed_bin_sums in plotted_sets
    ]
    figure_note = "A point is a bin, and a larger one has more clips. Below the diagonal, the model is overconfident."
    return Section(
        "Calibration",
        [
            Table("Calibration error", header, [_build_row(*item) for item in scored_sets], table_note),
            Figure("Reliability diagrams", panels, figure_note, panel_size=(3.4, 3.1)),
            *truncation_notes,
        ],
    )
