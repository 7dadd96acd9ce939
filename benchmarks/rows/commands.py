"""The latency of the commands that load neither torch nor Ray."""

from collections.abc import Iterator

from benchmarks.measure import build_cli_command, time_command
from benchmarks.rows.hda import prepare_data_overrides
from benchmarks.settings import Settings
from benchmarks.table import Row


def measure_command_latency(settings: Settings) -> Iterator[Row]:
    """Time `--help`, `--dry-run`, `status` and a fully cached launch."""
    output_directory = settings.work_directory / "cached"
    arguments = "jobs/hda.yaml", output_directory, *prepare_data_overrides(settings), "hda.steps=1"
    time_command(settings.build_launch_command(*arguments))
    [results_path] = output_directory.glob("*/results.json")
    commands = {
        "`--help`": build_cli_command("--help"),
        "`--dry-run`": settings.build_launch_command(*arguments, "seed=1", "--dry-run"),
        "`status`": build_cli_command("status", results_path.parent),
        "A fully cached launch": settings.build_launch_command(*arguments),
    }
    for name, command in commands.items():
        yield Row(name, "", "wall", [time_command(command) for _ in range(settings.repeat_count)])
