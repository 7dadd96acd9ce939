"""The Resources section: what each experiment's jobs requested and used."""

from collections.abc import Sequence

from sser_hpc.report.blocks import Block, Note, Section
from sser_hpc.report.run_groups import ReportedExperiment, assign_experiment_names
from sser_hpc.report.usage import build_usage_table, list_usage_notes

_WITHHELD_NOTE = "Times and resource usage depend on the private clips, so only `sser-hpc status` shows them."


def build_usage_section(experiments: Sequence[ReportedExperiment]) -> Section:
    """Show the usage of each of `experiments` that has a record of it and no private run."""
    blocks: list[Block] = []
    for experiment, name in zip(experiments, assign_experiment_names(experiments), strict=True):
        prefix = f"{name}: " if len(experiments) > 1 else ""
        if experiment.has_private_timings:
            blocks.append(Note(prefix + _WITHHELD_NOTE))
        elif experiment.usage:
            blocks.append(build_usage_table(experiment.usage, f"{prefix}Resource usage"))
            blocks += map(Note, list_usage_notes(experiment.usage))
    return Section("Resources", blocks)
