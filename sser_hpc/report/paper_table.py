"""The table for a paper: methods by tasks, with deviations over seeds, significance marks and a tested mean."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sser_hpc.analysis import statistics
from sser_hpc.report.blocks import Cell, Table
from sser_hpc.report.evaluations import Evaluation, EvaluationsByTestSet, run_paired_tests
from sser_hpc.report.latex import escape_latex, render_document
from sser_hpc.report.messages import PROTOCOL_NOTICES, SELECTION_DESCRIPTIONS, SPEAKER_OVERLAP_LABELS, SYNTHETIC_NOTICE
from sser_hpc.report.pairing import find_no_test_reason
from sser_hpc.workspace.scores import METRICS, Metric

_SIGNIFICANCE_LEVELS = (0.05, 0.01, 0.001)
_PValues = Mapping[tuple[str, str | None], float]  # by variant and test set; None is the mean


@dataclass(frozen=True)
class _Entry:
    """A formatted score. `deviation` is empty without several seeds."""

    score: str
    deviation: str
    marks: str

    def format_text(self) -> str:
        deviation = f" ± {self.deviation}" if self.deviation else ""
        return f"{self.score}{deviation}{self.marks}"

    def format_latex(self, *, is_best: bool) -> str:
        score = rf"\mathbf{{{self.score}}}" if is_best else self.score
        deviation = rf" \pm {self.deviation}" if self.deviation else ""
        marks = f"^{{{self.marks}}}" if self.marks else ""
        return f"${score}{deviation}{marks}$"


def _list_evaluations(test_sets: EvaluationsByTestSet, variant: str) -> list[Evaluation]:
    return [evaluations[variant] for evaluations in test_sets.values() if variant in evaluations]


def _test_mean(test_sets: EvaluationsByTestSet, variant: str, baseline: str) -> float | None:
    """Return the p-value of the mean over `test_sets`, or None unless each of them supports a paired test."""
    pairs = []
    for evaluations in test_sets.values():
        if variant not in evaluations or baseline not in evaluations:
            return None
        evaluation = evaluations[variant]
        if find_no_test_reason(evaluation.group, evaluations[baseline].group, evaluation.corpus):
            return None
        outcomes = evaluation.outcomes
        baseline_sample = evaluations[baseline].outcomes.sample
        pairs.append(
            statistics.TaskPair(
                outcomes.sample, baseline_sample, outcomes.estimator, evaluation.corpus, outcomes.speakers
            )
        )
    return statistics.compute_mean_difference(pairs).p_value


def _compute_p_values(test_sets: EvaluationsByTestSet, variants: Sequence[str], baseline: str) -> _PValues:
    """Apply Holm's correction to the tests on single tasks, and separately to those of the means."""
    families: list[dict[tuple[str, str | None], float | None]] = [
        {(test.variant, test.test_set): test.p_value for test in run_paired_tests(test_sets, baseline)}
    ]
    if len(test_sets) > 1:
        families.append({(name, None): _test_mean(test_sets, name, baseline) for name in variants if name != baseline})
    corrected: dict[tuple[str, str | None], float] = {}
    for family in families:
        p_values = {key: p_value for key, p_value in family.items() if p_value is not None}
        corrected.update(zip(p_values, statistics.apply_holm_correction([*p_values.values()]), strict=True))
    return corrected


def _compute_seed_scores(evaluation: Evaluation, metric: Metric) -> list[float]:
    outcomes = evaluation.outcomes
    if outcomes.seed_sums is None or evaluation.group.is_deterministic:
        return []
    return [float(outcomes.label_type.compute_metric(metric.name, sums.sum(axis=0))) for sums in outcomes.seed_sums]


def _build_entry(evaluations: Sequence[Evaluation], metric: Metric, p_value: float | None) -> _Entry:
    """Return the mean score of `evaluations`, and the deviation of that mean over seeds."""
    score = float(np.mean([evaluation.outcomes.compute_score(metric.name) or 0.0 for evaluation in evaluations]))
    seed_scores = [_compute_seed_scores(evaluation, metric) for evaluation in evaluations]
    seed_counts = set(map(len, seed_scores))
    has_deviation = len(seed_counts) == 1 and min(seed_counts) >= statistics.MIN_SEEDS
    deviation = float(np.mean(seed_scores, axis=0).std(ddof=1)) if has_deviation else None
    marks = "".join("*" for level in _SIGNIFICANCE_LEVELS if p_value is not None and p_value < level)
    return _Entry(metric.format(score), metric.format(deviation), marks)


def _build_entries(
    test_sets: EvaluationsByTestSet, variant: str, metric: Metric, p_values: _PValues
) -> list[_Entry | None]:
    """Return the entry of `variant` on each of `test_sets`, and their mean if there are several."""
    entries = [
        _build_entry([evaluations[variant]], metric, p_values.get((variant, name))) if variant in evaluations else None
        for name, evaluations in test_sets.items()
    ]
    if len(test_sets) == 1:
        return entries
    if not all(entries):
        return [*entries, None]
    return [*entries, _build_entry(_list_evaluations(test_sets, variant), metric, p_values.get((variant, None)))]


def _list_caveats(evaluation: Evaluation) -> Iterator[str]:
    group = evaluation.group
    if group.experiment.results.synthetic:
        yield SYNTHETIC_NOTICE
    if group.is_oracle:
        yield f"{SELECTION_DESCRIPTIONS['oracle']}."
    if len(group.done_runs) < len(group.runs):
        yield "Some runs have no result."
    if group.done_runs[0].protocol.target == "zero-shot":
        yield "Zero-shot: no target audio was used."
    if evaluation.outcomes.speaker_overlap:
        yield f"Official split, {SPEAKER_OVERLAP_LABELS[evaluation.outcomes.speaker_overlap]}."
    yield from (text for name, text in PROTOCOL_NOTICES.items() if getattr(group.done_runs[0].protocol, name))


def _describe_scores(evaluations: Sequence[Evaluation], metric: Metric) -> list[str]:
    """Return the caption's sentences on the unit, the deviations and the folds of `evaluations`."""
    unit = " in per cent" if metric.is_percent else ""
    has_deviation = any(_build_entry([evaluation], metric, None).deviation for evaluation in evaluations)
    sentences = [f"Scores{unit} ± the standard deviation over seeds." if has_deviation else f"Scores{unit}."]
    if any(len({run.params.get("data.fold") for run in item.group.done_runs}) > 1 for item in evaluations):
        sentences.append("The test clips of all folds are pooled.")
    return sentences


def _format_column_name(test_set: str, evaluations: Mapping[str, Evaluation]) -> str:
    """Return `test_set`, with the source if all its `evaluations` transfer to it from the same one."""
    task, *other_tasks = {evaluation.group.task for evaluation in evaluations.values()}
    return task if not other_tasks and task.endswith(f"→ {test_set}") else test_set


def _build_caption(
    test_sets: EvaluationsByTestSet, variants: Sequence[str], baseline: str, metric: Metric, p_values: _PValues
) -> str:
    sentences = _describe_scores([item for items in test_sets.values() for item in items.values()], metric)
    if p_values:
        families = "all tasks, and separately over the means" if len(test_sets) > 1 else "the methods"
        sentences.append(
            f"*, ** and ***: {metric.label} differs from that of {baseline} at p < 0.05, 0.01 and 0.001, paired by "
            f"test speaker and including any variance over seeds. Holm's correction is over {families}."
        )
    if len(p_values) < (len(variants) - 1) * (len(test_sets) + (len(test_sets) > 1)):
        sentences.append("Some differences could not be tested." if p_values else "No difference could be tested.")
    for name, evaluations in test_sets.items():
        if len({tuple(evaluation.outcomes.scored_classes) for evaluation in evaluations.values()}) > 1:
            sentences.append(f"On {name} the methods are scored on different labels.")
    variants_by_caveat: dict[str, dict[str, None]] = {}
    for variant in variants:
        for evaluation in _list_evaluations(test_sets, variant):
            for caveat in _list_caveats(evaluation):
                variants_by_caveat.setdefault(caveat, {})[variant] = None
    for caveat, names in variants_by_caveat.items():
        sentences.append(caveat if len(names) == len(variants) else f"{caveat[:-1]} ({'; '.join(names)}).")
    return " ".join(sentences)


def _render_rows(entries_by_variant: Mapping[str, Sequence[_Entry | None]]) -> Iterator[str]:
    """Yield a LaTeX row for each variant. Scores that round to the best of their column are bold."""
    columns = zip(*entries_by_variant.values(), strict=True)
    best_scores = [max((float(entry.score) for entry in column if entry), default=None) for column in columns]
    for variant, entries in entries_by_variant.items():
        cells = (
            entry.format_latex(is_best=float(entry.score) == best_score) if entry else "--"
            for entry, best_score in zip(entries, best_scores, strict=True)
        )
        yield " & ".join([escape_latex(variant), *cells]) + r" \\"


def build_paper_table(test_sets: EvaluationsByTestSet, variants: Sequence[str], baseline: str) -> Table:
    """Return the scores of `variants` on `test_sets`, tested against `baseline`, with its own LaTeX document."""
    outcomes = next(iter(next(iter(test_sets.values())).values())).outcomes
    metrics = [outcomes.metric]
    metrics += [METRICS[name] for name in ("uar", "war") if outcomes.compute_score(name) is not None]
    p_values = _compute_p_values(test_sets, variants, baseline)
    columns = [_format_column_name(name, evaluations) for name, evaluations in test_sets.items()]
    if len(test_sets) > 1:
        columns.append("mean")
    rows: list[list[Cell]] = []
    lines = [rf"\begin{{tabular}}{{l*{{{len(columns)}}}{{c}}}}", r"\toprule"]
    lines.append(" & ".join(["Method", *map(escape_latex, columns)]) + r" \\")
    for metric in dict.fromkeys(metrics):
        metric_p_values = p_values if metric == outcomes.metric else {}
        entries = {variant: _build_entries(test_sets, variant, metric, metric_p_values) for variant in variants}
        for variant, row in entries.items():
            rows.append([metric.label, variant, *(entry.format_text() if entry else None for entry in row)])
        heading = rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{\emph{{{escape_latex(metric.label)}}}}} \\"
        lines += [r"\midrule", heading, *_render_rows(entries)]
    caption = _build_caption(test_sets, variants, baseline, outcomes.metric, p_values)
    document = render_document([*lines, r"\bottomrule", r"\end{tabular}%"], f"{caption} The best is bold.")
    return Table("Paper table", ["metric", "variant", *columns], rows, caption, is_collapsed=True, latex=document)
