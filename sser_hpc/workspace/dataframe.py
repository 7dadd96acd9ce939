"""An experiment's results as a pandas table."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from sser_hpc.workspace.scores import METRICS, Scores

if TYPE_CHECKING:
    from sser_hpc.workspace.records import Results

_CLASS_METRICS = ("uar", "war", "macro_f1")


def _flatten_scores(scores: Scores) -> dict[str, float]:
    columns = scores.get_metrics()
    if scores.ece is not None:
        columns["ece"] = scores.ece
    for name, dimension_scores in scores.dimensions.items():
        columns |= {f"{metric}_{name}": value for metric, value in dimension_scores if metric in METRICS}
    return columns


def build_dataframe(results: "Results") -> pd.DataFrame:
    """Return the table of `Results.to_dataframe` for `results`."""
    varied_keys = list(dict.fromkeys(key for run in results.runs for key in run.params))
    rows = []
    metric_names: dict[str, None] = {}
    for run in results.runs:
        run_columns: dict[str, Any] = {"run_id": run.id, "status": run.status.value, "variant": run.variant}
        for key in varied_keys:
            value = run.params[key] if key in run.params else results.provenance.get_spec_value(key)
            run_columns[key] = tuple(value) if isinstance(value, list) else value  # hashable, for `groupby`
        for corpus, scores in run.scores.items():
            metrics = _flatten_scores(scores)
            metric_names |= dict.fromkeys(metrics)
            description = {"corpus": corpus, "clips": scores.clips, "speaker_overlap": scores.speaker_overlap}
            rows.append(description | metrics | run_columns)
        if not run.scores:
            rows.append(run_columns)
    metric_columns = list(metric_names or _CLASS_METRICS)
    columns = ["run_id", "status", "corpus", *metric_columns, "clips", "variant", *varied_keys]
    if any(row.get("speaker_overlap") for row in rows):
        columns.append("speaker_overlap")
    return pd.DataFrame(rows, columns=columns).astype({**dict.fromkeys(metric_columns, float), "clips": "Int64"})
