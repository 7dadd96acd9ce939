"""Assembly of the report from its sections."""

from collections.abc import Sequence
from pathlib import Path

from sser_hpc.errors import UserError
from sser_hpc.files import read_json
from sser_hpc.report.blocks import Section
from sser_hpc.report.messages import join_words
from sser_hpc.report.page import write_page
from sser_hpc.report.run_groups import ReportedExperiment, assign_experiment_names, group_runs, partition_by_metric
from sser_hpc.report.sections.audit import build_audit_section
from sser_hpc.report.sections.breakdowns import build_breakdowns_section
from sser_hpc.report.sections.calibration import build_calibration_section
from sser_hpc.report.sections.comparison import build_comparison_section
from sser_hpc.report.sections.dimensions import build_dimensions_section
from sser_hpc.report.sections.emotions import build_emotions_section
from sser_hpc.report.sections.explanation import build_explanation_section
from sser_hpc.report.sections.federation import build_federation_section
from sser_hpc.report.sections.maps import build_maps_section
from sser_hpc.report.sections.protocol import build_protocol_section
from sser_hpc.report.sections.result import build_result_section
from sser_hpc.report.sections.sweep import build_sweep_section
from sser_hpc.report.sections.training import build_training_section
from sser_hpc.report.sections.usage import build_usage_section
from sser_hpc.spec.analysis import ReportConfig


def _build_explanation_sections(experiments: Sequence[ReportedExperiment], names: Sequence[str]) -> list[Section]:
    sections = []
    for experiment, name in zip(experiments, names, strict=True):
        file = experiment.results.explanation
        explanation = read_json(experiment.directory / file) if file else None
        if explanation:
            subject = join_words(name if len(names) > 1 else None, explanation["of"])
            sections.append(build_explanation_section(f"Explanation: {subject}", explanation))
    return sections


def write_report(page: Path, experiments: Sequence[ReportedExperiment], config: ReportConfig) -> None:
    """Write the report of `experiments` to the HTML file `page`."""
    groups = group_runs(experiments)
    names = assign_experiment_names(experiments)
    systems = list(dict.fromkeys(group.system for group in groups))
    if config.baseline and len(systems) > 1 and config.baseline not in systems:
        choices = "; ".join(systems[:20])
        raise UserError(
            f"The baseline `{config.baseline}` is not a variant in this report. The choices are: {choices}."
        )
    sections = [
        build_result_section(experiments, groups),
        build_protocol_section(experiments, groups),
        *(
            build_comparison_section(*item, config.baseline)
            for item in partition_by_metric(groups, "Comparison").items()
        ),
        build_emotions_section(groups, config),
        build_calibration_section(groups),
        build_dimensions_section(groups),
        build_breakdowns_section(groups, config),
    ]
    for experiment, name in zip(experiments, names, strict=True):
        sections.append(
            build_sweep_section(experiment, f"Sweep: {name}" if len(names) > 1 else "Sweep", config.figures)
        )
    if config.figures:
        sections.append(build_maps_section(groups))
    sections += [
        build_training_section(experiments, groups),
        build_federation_section(groups),
        *_build_explanation_sections(experiments, names),
        build_audit_section(groups),
        build_usage_section(experiments),
    ]
    write_page(page, ", ".join(names), sections, figures=config.figures)
