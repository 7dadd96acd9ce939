"""Time the rows of rows.yaml: python -m benchmarks.sizes [PATTERN ...]"""

import fnmatch
import json
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Annotated

import typer
import yaml

from benchmarks.measure import Command, Sample, build_cli_command, time_command
from benchmarks.sizes.inputs import Inputs
from sser_hpc.cli.terminal import handle_user_errors
from sser_hpc.cluster.memory import tune_memory
from sser_hpc.errors import UserError

_GROWTH_FACTOR = 10
_INTERFACES = "cli", "api"
# `wait` may return before the launcher exits. Joining the thread that reaps it makes its CPU time count.
_LAUNCH_STATEMENT = """
import threading
experiment = sser_hpc.launch_experiment({spec!r}, {overrides!r}, backend="local", output_directory={directory!r})
assert experiment.wait().state == "done"
for thread in threading.enumerate()[1:]:
    thread.join()
"""


@dataclass(frozen=True)
class Row:
    """One feature, as rows.yaml describes it."""

    name: str
    size: str
    command: str | None
    statement: str | None = None
    required_rows: str = ""

    @property
    def is_launch(self) -> bool:
        return self.command is not None and self.command.startswith("launch") and "--dry-run" not in self.command

    def has_interface(self, interface: str) -> bool:
        """Return whether `interface`, which is `cli` or `api`, offers the feature."""
        return self.is_launch or bool(self.command if interface == "cli" else self.statement)


@dataclass
class Workspace:
    """The output directory of one size and interface, and the rows that have run in it."""

    inputs: Inputs
    interface: str
    finished_rows: set[str] = field(default_factory=set)

    @property
    def output_directory(self) -> Path:
        return self.inputs.directory / self.interface

    @property
    def client_count(self) -> int:
        return 5 * self.inputs.scale

    @property
    def client_size(self) -> int:
        return 24 * self.inputs.scale

    @property
    def member_seeds(self) -> list[int]:
        return list(range(2 * self.inputs.scale))

    @property
    def repeat_seeds(self) -> list[int]:
        return list(range(6 * self.inputs.scale))

    @property
    def variants(self) -> str:
        return json.dumps({f"v{index}": {"network.width": 8 + index} for index in range(4 * self.inputs.scale)})

    @property
    def experiments(self) -> dict[str, Path]:
        """The directory of each row's experiment."""
        return {directory.name.rpartition("-")[0]: directory for directory in self.output_directory.iterdir()}

    @cached_property
    def copies(self) -> Path:
        """An output directory with copies of the `logmel` experiment."""
        directory = self.inputs.directory / f"{self.interface}-copies"
        for index in range(20 * self.inputs.scale):
            shutil.copytree(self.experiments["logmel"], directory / f"copy{index}-{index:08x}")
        return directory


def load_rows() -> dict[str, Row]:
    """Return the rows of rows.yaml by name, with their fragments substituted."""
    table = yaml.safe_load(Path(__file__).with_name("rows.yaml").read_text())
    return {
        name: Row(name, *(cell and Template(cell).substitute(table["fragments"]) for cell in cells))
        for name, cells in table["rows"].items()
    }


def _format_template(template: str, workspace: Workspace) -> str:
    return re.sub(r"\{w\.[^{}]+\}", lambda match: match[0].format(w=workspace), template)


def _format_arguments(template: str, workspace: Workspace) -> list[str]:
    return [_format_template(argument, workspace) for argument in shlex.split(template)]


def _build_python_command(statement: str) -> Command:
    return Command([sys.executable, "-c", f"import sser_hpc\n{statement}"])


def _build_launch_command(row: Row, workspace: Workspace) -> Command:
    _, spec, *overrides = _format_arguments(row.command, workspace)
    overrides += [f"name={row.name}", "resources.train.gpus=0", "report.figures=false"]
    if workspace.interface == "cli":
        return build_cli_command("launch", spec, *overrides, "--backend=local", f"--out={workspace.output_directory}")
    values = {key: yaml.safe_load(value) for key, value in (override.split("=", 1) for override in overrides)}
    directory = str(workspace.output_directory)
    return _build_python_command(_LAUNCH_STATEMENT.format(spec=spec, overrides=values, directory=directory))


def build_command(row: Row, workspace: Workspace) -> Command:
    """Return the command of `row` in `workspace`, after writing the inputs that it names."""
    if row.is_launch:
        return _build_launch_command(row, workspace)
    if workspace.interface == "cli":
        return build_cli_command(*_format_arguments(row.command, workspace))
    return _build_python_command(_format_template(row.statement, workspace))


def _time_row(row: Row, workspace: Workspace, rows: dict[str, Row]) -> Sample | None:
    if not row.has_interface(workspace.interface):
        return None
    for name in row.required_rows.split():
        if name not in workspace.finished_rows:
            _time_row(rows[name], workspace, rows)
    workspace.finished_rows.add(row.name)
    return time_command(build_command(row, workspace))


def _format_samples(small: Sample | None, large: Sample | None) -> str:
    if not (small and large):
        return " | "
    memory = f"{small.peak_memory_bytes / 2**20:,.0f}, {large.peak_memory_bytes / 2**20:,.0f}"
    return f"{small.cpu_seconds:.1f}, {large.cpu_seconds:.1f} | {memory}"


@handle_user_errors
def main(
    patterns: Annotated[list[str] | None, typer.Argument(help="Row names, with wildcards. Default: all.")] = None,
    interface: Annotated[str | None, typer.Option(help="Only `cli` or `api`.")] = None,
    scale: Annotated[int, typer.Option(min=1, help="Multiplies both sizes.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the generated audio.")] = 0,
    keep: Annotated[Path | None, typer.Option(help="A new directory in which to keep inputs and outputs.")] = None,
) -> None:
    """Time each feature on one core at two sizes, and print a Markdown table."""
    tune_memory()
    rows = load_rows()
    for pattern in patterns or []:
        if not fnmatch.filter(rows, pattern):
            raise UserError(f"No row matches `{pattern}`. The rows are: {', '.join(rows)}.")
    if interface not in (None, *_INTERFACES):
        raise UserError(f"--interface={interface} is neither `cli` nor `api`.")
    if keep and keep.exists():
        raise UserError(f"--keep={keep} exists, and its cached outputs would distort the timings.")
    interfaces = [interface] if interface else _INTERFACES
    headers = [f"{name.upper()}, CPU-s | {name.upper()}, MiB" for name in interfaces]
    print(f"| Row | Sizes | {' | '.join(headers)} |\n|---|---|{'---|---|' * len(interfaces)}", flush=True)
    with tempfile.TemporaryDirectory(prefix="sser-bench-") as temporary_directory:
        directory = (keep or Path(temporary_directory)).absolute()
        all_inputs = [Inputs(directory / str(factor), factor, seed) for factor in (scale, _GROWTH_FACTOR * scale)]
        workspace_pairs = [[Workspace(inputs, name) for inputs in all_inputs] for name in interfaces]
        for row in rows.values():
            if not any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns or ["*"]):
                continue
            count, unit = row.size.split()
            sizes = ", ".join(f"{int(count) * inputs.scale:,}" for inputs in all_inputs)
            cells = [_format_samples(*(_time_row(row, item, rows) for item in pair)) for pair in workspace_pairs]
            print(f"| `{row.name}` | {sizes} {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
