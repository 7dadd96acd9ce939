"""Explanations of one model: for single clips, for each emotion, and the agreement of methods and corpora."""

from collections.abc import Sequence
from itertools import combinations
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from sser_hpc.report import plots
from sser_hpc.report.blocks import Block, Cell, Figure, Note, Panel, Section, Table, format_number, format_percent
from sser_hpc.report.messages import format_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Record = dict[str, Any]  # the explanation of one clip
_TOP_FEATURE_COUNT = 10
_MAX_PANEL_COUNT = 9
_METHOD_KEYS = {"SHAP": "shap", "LIME": "lime"}


def _group_records(records: Sequence[Record], key: str) -> dict[str, list[Record]]:
    values = sorted({record[key] for record in records})
    return {value: [record for record in records if record[key] == value] for value in values}


def _compute_mean_magnitude(records: Sequence[Record], key: str) -> np.ndarray:
    return np.abs([record[key] for record in records]).mean(axis=0)


def _format_title(record: Record) -> str:
    return f"{plots.shorten_labels([record['clip']], 26)[0]}: {record['explained']}, {record['probability']:.0%}"


def _compute_agreement(first: Any, second: Any) -> tuple[float | None, int]:
    """Return Pearson's r of two attributions over the features that the model uses, and their top features' overlap."""
    pair = np.array([first, second])
    pair = pair[:, pair.any(axis=0)]
    top_indices = np.argsort(-np.abs(pair), axis=1)[:, :_TOP_FEATURE_COUNT]
    has_variance = pair.shape[1] > 2 and np.ptp(pair, axis=1).all()
    return float(np.corrcoef(pair)[0, 1]) if has_variance else None, len(np.intersect1d(*top_indices))


def _plot_top_features(title: str, names: Sequence[str], values_by_method: dict[str, Any], x_label: str) -> Panel:
    indices = np.argsort(-np.abs(values_by_method["SHAP"]))[:8]
    series = {method: np.take(values, indices) for method, values in values_by_method.items()}
    return plots.plot_bars(title, [names[index] for index in indices], series, x_label)


def _select_examples(records: Sequence[Record]) -> Sequence[Record]:
    """Select the most confident clip of each emotion, or all of `records` if they are at most two more."""
    most_confident = [
        max(emotion_records, key=itemgetter("probability"))
        for emotion_records in _group_records(records, "explained").values()
    ]
    return (records if len(records) <= len(most_confident) + 2 else most_confident)[:_MAX_PANEL_COUNT]


def _build_agreement_table(records: Sequence[Record]) -> Table:
    records_by_emotion = _group_records(records, "explained")
    if len(records_by_emotion) > 1:
        records_by_emotion["all"] = list(records)
    rows: list[list[Cell]] = []
    for emotion, emotion_records in records_by_emotion.items():
        agreements = [_compute_agreement(record["shap"], record["lime"]) for record in emotion_records]
        correlations = [correlation for correlation, _ in agreements if correlation is not None]
        means = (
            format_number(sum(correlations) / len(correlations) if correlations else None, ".3f"),
            format_number(sum(overlap_count for _, overlap_count in agreements) / len(agreements), ".1f"),
            format_number(float(np.mean([record["lime_fit"] for record in emotion_records])), ".2f"),
        )
        rows.append([emotion, len(emotion_records), *means])
    header = ["emotion", "clips", "Pearson's r", f"shared of the top {_TOP_FEATURE_COUNT}", "LIME's R²"]
    note = "Means over clips. Both methods reset features to the same usual values, which favours agreement."
    return Table("Agreement of SHAP and LIME", header, rows, note)


def _build_consistency_table(records: Sequence[Record]) -> Table:
    records_by_corpus = _group_records(records, "corpus")
    rows: list[list[Cell]] = []
    for corpora in combinations(records_by_corpus, 2):
        first, second = (records_by_corpus[corpus] for corpus in corpora)
        common_emotions = {record["explained"] for record in first} & {record["explained"] for record in second}
        if common_emotions:
            magnitudes = (
                _compute_mean_magnitude([record for record in side if record["explained"] in common_emotions], "shap")
                for side in (first, second)
            )
            correlation, overlap_count = _compute_agreement(*magnitudes)
            rows.append([*corpora, format_number(correlation, ".3f"), overlap_count])
    header = ["corpus", "against", "Pearson's r", f"shared of the top {_TOP_FEATURE_COUNT}"]
    note = "Of each feature's mean absolute SHAP value, on the emotions that both corpora have."
    return Table("Consistency across corpora", header, rows, note)


def _compute_importances(records: Sequence[Record]) -> dict[str, np.ndarray]:
    return {method: _compute_mean_magnitude(records, key) for method, key in _METHOD_KEYS.items()}


def _build_feature_blocks(names: Sequence[str], records: Sequence[Record]) -> list[Block]:
    importances = _compute_importances(records)
    importances_by_emotion = {
        emotion: _compute_importances(emotion_records)
        for emotion, emotion_records in _group_records(records, "explained").items()
    }
    columns = importances | {f"SHAP, {emotion}": values["SHAP"] for emotion, values in importances_by_emotion.items()}
    importance_rows = [
        [names[index], *(format_number(values[index]) for values in columns.values())]
        for index in np.argsort(-importances["SHAP"])
        if importances["SHAP"][index]
    ]
    clip_panels = []
    for record in _select_examples(records):
        attributions = {method: record[key] for method, key in _METHOD_KEYS.items()}
        clip_panels.append(_plot_top_features(_format_title(record), names, attributions, "log-odds"))
    emotion_panels = []
    if len(records) > len(clip_panels):
        emotion_panels = [
            _plot_top_features(emotion, names, values, "mean size, log-odds")
            for emotion, values in importances_by_emotion.items()
        ]
    note = "What each feature adds to the emotion's log-odds, against its usual value and with the other inputs fixed."
    return [
        Figure("Features by emotion", emotion_panels[:_MAX_PANEL_COUNT], note, 2, (5, 2.3)),
        Figure("Features of single clips", clip_panels, note, 2, (5, 2.3)),
        _build_agreement_table(records),
        _build_consistency_table(records),
        Table("Feature importance", ["feature", *columns], importance_rows, is_collapsed=True),
    ]


def _plot_attribution_map(record: Record, frequencies: Sequence[float]) -> Panel:
    def draw(axes: "Axes") -> None:
        attribution, loudness = (np.transpose(record[key])[..., None] for key in ("map", "spectrogram"))
        background = 1 - 0.55 * (loudness - loudness.min()) / (np.ptp(loudness) or 1)
        opacity = np.minimum(np.abs(attribution) / (np.quantile(np.abs(attribution), 0.99) or 1), 1)
        image = (1 - opacity) * background + opacity * np.where(attribution > 0, (0.9, 0.1, 0), (0, 0.3, 1))
        extent = 0, record["seconds"], -0.5, len(frequencies) - 0.5
        axes.imshow(image.clip(0, 1), origin="lower", aspect="auto", extent=extent, interpolation="none")
        bands = np.linspace(0, len(frequencies) - 1, 5).astype(int)
        axes.set_yticks(bands, [f"{frequencies[band] / 1000:.1f}" for band in bands])
        axes.set(xlabel="seconds", ylabel="kHz")

    return Panel(_format_title(record), draw)


def _plot_attribution_by_frequency(records: Sequence[Record], frequencies: Sequence[float]) -> list[Panel]:
    def merge_bands(values: Any) -> np.ndarray:
        return np.array([part.mean() for part in np.array_split(np.array(values), min(16, len(frequencies)))])

    if not frequencies:
        return []
    series = {}
    for emotion, emotion_records in _group_records(records, "explained").items():
        magnitudes = merge_bands(_compute_mean_magnitude(emotion_records, "bands"))
        series[emotion] = merge_bands(frequencies), 100 * magnitudes / (magnitudes.sum() or 1)
    return [plots.plot_lines("", series, "Hz", "share of the attribution (%)", log_x=True)]


def _plot_over_time(records: Sequence[Record], key: str, y_label: str) -> list[Panel]:
    panels = []
    for record in _select_examples(records):
        if key in record:
            times = np.linspace(0, record["seconds"], len(record[key]))
            panels.append(plots.plot_lines(_format_title(record), {"": (times, record[key])}, "seconds", y_label))
    return panels


def _build_branch_table(records: Sequence[Record]) -> Table:
    rows = []
    for emotion, emotion_records in _group_records(records, "explained").items():
        weights = np.mean([list(record["branches"].values()) for record in emotion_records], axis=0)
        rows.append([emotion, *map(format_percent, weights)])
    note = "Per cent of the first attention layer's weight that each branch receives."
    return Table("Attention over branches", ["emotion", *records[0]["branches"]], rows, note)


def _build_clip_table(records: Sequence[Record]) -> Table:
    header = ["clip", "corpus", "explained", "its chance (%)", "predicted"]
    rows = [
        [
            record["clip"],
            record["corpus"],
            record["explained"],
            format_percent(record["probability"]),
            record["predicted"],
        ]
        for record in records
    ]
    return Table("Explained clips", header, rows, is_collapsed=len(rows) > 9)


def describe_main_findings(explanation: dict[str, Any]) -> list[str]:
    """Return a terminal line for each emotion in `explanation`, with its three most important features."""
    lines = []
    for emotion, records in _group_records(explanation["clips"], "explained").items():
        if "shap" in records[0]:
            indices = np.argsort(-_compute_mean_magnitude(records, "shap"))[:3]
            names = ", ".join(explanation["features"][index] for index in indices)
            lines.append(f"{emotion} ({format_count(len(records), 'clip')}): {names}")
    return lines


def build_explanation_section(title: str, explanation: dict[str, Any]) -> Section:
    """Show the attributions and attention weights in `explanation`, under `title`."""
    records = explanation["clips"]
    frequencies = explanation["hertz"]
    scope = f"{format_count(len(records), 'clip')}, each explained for its label or, without one, for its prediction."
    blocks: list[Block] = [Note(f"{scope} This shows what the model uses, not what causes an emotion.")]
    if "shap" in records[0]:
        blocks += _build_feature_blocks(explanation["features"], records)
    if records[0].get("branches"):
        blocks.append(_build_branch_table(records))
    map_panels = [_plot_attribution_map(record, frequencies) for record in _select_examples(records) if "map" in record]
    note = "Integrated gradients on the trimmed clip's spectrogram: red speaks for the emotion, and blue against."
    blocks += [
        Figure("Time-frequency attribution", map_panels, note, panel_size=(3.4, 2.4)),
        Figure("Attribution by frequency", _plot_attribution_by_frequency(records, frequencies), panel_size=(6, 2.8)),
    ]
    if attention_panels := _plot_over_time(records, "attention", "attention"):
        note = "Of the segment Transformer. 1 is an even share."
        blocks.append(Figure("Attention over time", attention_panels, note, panel_size=(3.4, 2)))
    else:
        attribution_panels = _plot_over_time(records, "over_time", "log-odds")
        blocks.append(Figure("Attribution over time", attribution_panels, panel_size=(3.4, 2)))
    return Section(title, [*blocks, _build_clip_table(records)])
