"""The table and notes about resource usage that the terminal and the report share."""

from sser_hpc.report.blocks import Cell, Number, Table
from sser_hpc.report.messages import format_count, format_duration
from sser_hpc.workspace.usage import ExperimentUsage, StageUsage

_NOT_MEASURED = "not measured"
_HEADER = (
    "stage",
    "job attempts",
    "CPU-hours used",
    "CPU-hours allocated",
    "GPU-hours",
    "GPU utilisation",
    "peak memory",
    "memory requested",
    "longest job",
    "time limit",
)


def _format_hours(hours: float) -> Number:
    return Number(hours, f"{hours:,.1f}" if hours >= 1 else f"{hours:.4f}")


def _build_row(usage: StageUsage) -> list[Cell]:
    gpu_utilization = _NOT_MEASURED if usage.gpu_utilization is None else f"{usage.gpu_utilization:.0%}"
    return [
        usage.stage,
        usage.attempt_count,
        _format_hours(usage.cpu_hours),
        None if usage.allocated_cpu_hours is None else _format_hours(usage.allocated_cpu_hours),
        _format_hours(usage.gpu_hours) if usage.gpu_hours else 0,
        gpu_utilization if usage.gpu_hours else None,
        _NOT_MEASURED if usage.peak_memory_gb is None else f"{usage.peak_memory_gb:.2f} GB",
        None if usage.requested_memory_gb is None else f"{usage.requested_memory_gb:g} GB",
        format_duration(usage.longest_seconds),
        None if usage.requested_minutes is None else format_duration(60 * usage.requested_minutes),
    ]


def build_usage_table(usage: ExperimentUsage, title: str = "Resource usage") -> Table:
    """Return a table named `title`, with a row for each stage of `usage`."""
    note = "Memory is that of one task. Hours include every attempt, but not job start-up or the report's job."
    return Table(title, _HEADER, [_build_row(stage) for stage in usage.stages], note).drop_empty_columns()


def list_usage_notes(usage: ExperimentUsage) -> list[str]:
    """Return the suggestions of `usage`, after a statement of any attempts that its totals lack."""
    notes = [f"Suggestion for {suggestion.stage}: {suggestion.text}" for suggestion in usage.suggestions]
    if usage.unmeasured_attempt_count:
        notes.insert(
            0, f"Not measured, and not in the totals: {format_count(usage.unmeasured_attempt_count, 'attempt')}."
        )
    return notes
