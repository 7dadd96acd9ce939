"""Reading the logs of an experiment's latest launch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sser_hpc.errors import UserError
from sser_hpc.execution import discovery, launch_state
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import Plan, load_plan

_FOLLOW_INTERVAL = 5  # seconds


@dataclass(frozen=True)
class LogExcerpt:
    """Consecutive lines of one log file."""

    file: Path
    lines: list[str]  # empty if the file has nothing new


def _list_log_files(plan: Plan, stage_prefix: str, failed_only: bool) -> list[Path]:
    failures = step_outputs.read_failures(plan)
    files = (
        file
        for stage in plan.stages
        if stage.name.startswith(stage_prefix)
        for task_index in range(stage.request.array)
        if not failed_only or any(step.output.name in failures for step in stage.get_task_steps(task_index))
        for file in launch_state.list_log_files(plan, stage, task_index)
    )
    return list(dict.fromkeys(files))


def read_logs(
    directory: Path, *, stage_prefix: str, failed_only: bool, line_count: int, follow: bool
) -> Iterator[LogExcerpt]:
    """Yield the last `line_count` lines of each log of the latest launch in `directory`.

    `stage_prefix` selects stages by name, and `failed_only` tasks with a failed step. With `follow`, appended lines
    are yielded until the launch ends.
    """
    launches = discovery.list_launches(directory)
    if not launches:
        raise UserError(f"{directory} has no logs: all of its steps were cached.")
    plan = load_plan(launches[-1])
    offsets: dict[Path, int] = {}
    while True:
        is_following = follow and discovery.find_live_launches([plan.launch])[0]
        for file in _list_log_files(plan, stage_prefix, failed_only):
            content = file.read_bytes()
            lines = content[offsets.get(file, 0) :].decode(errors="replace").splitlines()
            yield LogExcerpt(file, lines if file in offsets else lines[-line_count:])
            offsets[file] = len(content)
        if not is_following:
            return
        time.sleep(_FOLLOW_INTERVAL)
