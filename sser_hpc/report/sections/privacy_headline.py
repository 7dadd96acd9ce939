"""The headline's statement of each experiment's total ε per protected unit."""

from collections.abc import Sequence

from sser_hpc.report.blocks import Card
from sser_hpc.report.privacy_total import describe_privacy_total
from sser_hpc.report.run_groups import ReportedExperiment, RunGroup, assign_experiment_names
from sser_hpc.workspace.records import PrivacyTotal, Results


def _get_total(results: Results) -> PrivacyTotal | None:
    """Return the total of an experiment, or None if `results` has no valid one.

    A total without `run_count` is from release 0.2.0, which charged a sweep only for the steps that it happened to run.
    That release stored no total for a grid or a single run.
    """
    if results.privacy and results.privacy.run_count is not None:
        return results.privacy
    if len(results.runs) == 1 and not results.selection:
        [run] = results.runs
        if run.is_done and run.privacy:
            return PrivacyTotal(**run.privacy.to_json())
    return None


def _build_card(title: str, results: Results) -> Card:
    total = _get_total(results)
    if total is None:
        return title, "unknown", "results.json has no valid total. Do not quote the ε of one run for the experiment."
    value = "unbounded" if total.epsilon is None else f"{total.epsilon:.3g}"
    return title, value, describe_privacy_total(results, total)


def build_privacy_cards(experiments: Sequence[ReportedExperiment], groups: Sequence[RunGroup]) -> list[Card]:
    """Return one card for each experiment that has a private run."""
    cards = []
    for experiment, name in zip(experiments, assign_experiment_names(experiments), strict=True):
        has_private_group = any(group.is_private for group in groups if group.experiment is experiment)
        if has_private_group or any(run.privacy for run in experiment.results.runs):
            title = f"Total ε of {name} alone" if len(experiments) > 1 else "Total ε"
            cards.append(_build_card(title, experiment.results))
    return cards
