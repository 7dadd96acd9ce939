"""python -m benchmarks [ROW ...]"""

import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmarks.rows import (
    commands,
    encoders,
    extraction,
    fedemonet,
    finetune,
    hda,
    prediction,
    rounds,
    whisper_prediction,
)
from benchmarks.settings import RootOption, Settings
from benchmarks.table import HEADER, Row, format_row
from sser_hpc.cli.terminal import handle_user_errors
from sser_hpc.cluster import machine
from sser_hpc.errors import UserError
from sser_hpc.files import expand_path
from sser_hpc.report.messages import format_count

ROWS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "features": extraction.measure_fedemonet_features,
    "logmel": extraction.measure_log_mel,
    "cores": extraction.measure_two_core_speedup,
    "whisper": encoders.measure_whisper,
    "wav2vec2": encoders.measure_wav2vec2,
    "hda-step": hda.measure_step,
    "compiled": hda.measure_compiled_step,
    "hda": hda.measure_run,
    "grid": hda.measure_grid,
    "fedprox": fedemonet.measure_fedprox_step,
    "dp": fedemonet.measure_private_step,
    "round": rounds.measure_round_overhead,
    "secure-round": rounds.measure_secure_round,
    "finetune-whisper": finetune.measure_whisper_step,
    "finetune-wav2vec2": finetune.measure_wav2vec2_step,
    "pso": fedemonet.measure_pso,
    "sweep": hda.measure_sweep,
    "predict": prediction.measure_warm_prediction,
    "predict-whisper": whisper_prediction.measure_whisper_prediction,
    "commands": commands.measure_command_latency,
}
_BFLOAT16_ROWS = "whisper", "hda-step", "fedprox", "dp", "pso"


def _format_caption(settings: Settings, float32: bool) -> str:
    processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    parts = [
        processor[1] if processor else platform.machine(),
        f"{settings.core_count} cores",
        f"torch {version('torch')} on {settings.device}",
        "RAVDESS and EmoDB" if settings.corpus_root else "generated audio",
        format_count(settings.repeat_count, "repeat"),
    ]
    if float32:
        parts.append("without bfloat16")
    caption = f"{', '.join(parts)}."
    if settings.quick:
        caption += " Quick sizes: these figures only show that the benchmarks run."
    return caption


@handle_user_errors
def main(
    rows: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {', '.join(ROWS)}.")] = None,
    root: RootOption = None,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="The device that runs the networks.")] = "cpu",
    repeats: Annotated[int, typer.Option(help="Runs of each command. Steps get three times as many.", min=1)] = 3,
    threads: Annotated[int, typer.Option(help="Cores for a step or a single run.", min=1)] = 1,
    quick: Annotated[bool, typer.Option("--quick", help="Tiny sizes, once each.")] = False,
    cpu_time: Annotated[bool, typer.Option("--cpu-time", help="CPU time in every row, for a busy machine.")] = False,
    float32: Annotated[bool, typer.Option("--float32", help="Run steps as on a CPU without bfloat16.")] = False,
) -> None:
    """Time each stage against its best alternative, and print a Markdown table."""
    row_names = rows or (_BFLOAT16_ROWS if float32 else ROWS)
    if unknown_names := [name for name in row_names if name not in ROWS]:
        raise UserError(f"There is no row `{unknown_names[0]}`. Choose from: {', '.join(ROWS)}.")
    if float32 and (device != "cpu" or set(row_names) - set(_BFLOAT16_ROWS)):
        raise UserError(f"--float32 requires `--device cpu`, and applies only to: {', '.join(_BFLOAT16_ROWS)}.")
    if threads > machine.get_cpu_count():
        raise UserError(f"--threads is {threads}, but only {machine.get_cpu_count()} cores are available.")
    if device == "cuda" and not machine.get_gpu_count():
        raise UserError("`--device cuda` requires a GPU, and none is visible.")
    os.environ["BENCHMARK_FLOAT32"] = "1" if float32 else ""
    failures = []
    with tempfile.TemporaryDirectory(prefix="sser-bench-") as work_directory:
        settings = Settings(
            work_directory=Path(work_directory),
            corpus_root=expand_path(root).absolute() if root else None,
            device=device,
            repeat_count=1 if quick else repeats,
            thread_count=threads,
            quick=quick,
        )
        print(f"{_format_caption(settings, float32)}\n\n{HEADER}", flush=True)
        for name in row_names:
            try:
                for row in ROWS[name](settings):
                    print(format_row(replace(row, clock="cpu") if cpu_time else row), flush=True)
            except UserError as error:
                failures.append(f"Row `{name}`: {error}")
    if failures:
        raise UserError("\n".join(failures))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(main)
    app()
