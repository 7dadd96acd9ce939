"""Showing a launch's progress: a live table on a terminal, and a line for each change elsewhere."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from sser_hpc.cli.terminal import build_table, get_console, print_line
from sser_hpc.execution.launch_state import StepState
from sser_hpc.execution.monitoring import LaunchProgress, count_step_states, format_step_counts

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

_MAX_STEP_ROWS = 12


def build_progress_table(steps: Sequence[StepState], max_running_rows: int = _MAX_STEP_ROWS) -> "Table":
    """Return a row for each stage of `steps`, for its first failed steps, and for `max_running_rows` running ones."""
    rows = []
    for stage, summary in count_step_states(steps).items():
        stage_steps = [step for step in steps if step.stage == stage]
        wait_reasons = ", ".join(sorted({step.detail for step in stage_steps if step.state == "waiting"} - {""}))
        rows.append([stage, summary, wait_reasons])
        failed_steps = list(dict.fromkeys(step for step in stage_steps if step.state == "failed"))
        running_steps = list(dict.fromkeys(step for step in stage_steps if step.state == "running"))
        running_steps.sort(key=lambda step: not step.has_warning)
        listed_steps = failed_steps[:_MAX_STEP_ROWS] + running_steps[:max_running_rows]
        rows += [[f"  {step.label}", step.state, step.detail] for step in listed_steps]
        omitted_count = len(failed_steps) + len(running_steps) - len(listed_steps)
        if omitted_count:
            rows.append([f"  and {omitted_count} more", "", ""])
    return build_table(["step", "state", ""], rows)


class ProgressDisplay(ExitStack):
    """A context manager whose `update` is a `ProgressCallback`. The live table appears at the first update."""

    def __init__(self) -> None:
        super().__init__()
        self._live_table: Live | None = None
        self._last_line = ""

    def update(self, progress: LaunchProgress) -> None:
        """Display `progress`."""
        if progress.queue_error:
            print_line(progress.queue_error)
        if get_console().is_terminal:
            from rich.live import Live

            if self._live_table is None:
                self._live_table = self.enter_context(Live(console=get_console(), auto_refresh=False, transient=True))
            self._live_table.update(build_progress_table(progress.steps), refresh=True)
            return
        line = format_step_counts(progress.steps)
        if line != self._last_line:
            print_line(line)
        self._last_line = line
