"""A benchmark's result, and its row in the Markdown table."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from benchmarks.measure import Sample

Clock = Literal["wall", "cpu"]
_COLUMNS = "Work", "Beside", "Clock", "Ours", "Theirs", "Ratio", "Peak MiB: ours, theirs"
HEADER = f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}"


@dataclass(frozen=True)
class Row:
    """The samples of one workload: ours and, if it has a peer, the peer's."""

    workload: str
    peer: str
    clock: Clock
    our_samples: Sequence[Sample]
    peer_samples: Sequence[Sample] = ()
    caveat: str = ""  # a respect other than speed in which ours is worse, such as "more memory"


def _get_seconds(samples: Sequence[Sample], clock: Clock) -> list[float]:
    return [sample.cpu_seconds if clock == "cpu" else sample.wall_seconds for sample in samples]


def compute_median_seconds(samples: Sequence[Sample], clock: Clock) -> float:
    """Return the median duration of `samples` on `clock`."""
    return median(_get_seconds(samples, clock))


def compute_peak_memory(samples: Sequence[Sample]) -> int:
    """Return the highest memory usage of `samples`, in bytes."""
    return max(sample.peak_memory_bytes for sample in samples)


def _format_duration(samples: Sequence[Sample], clock: Clock) -> str:
    """Format the median, and half the range as a percentage of it."""
    if not samples:
        return ""
    seconds = _get_seconds(samples, clock)
    median_seconds = median(seconds)
    text = f"{1000 * median_seconds:.3g} ms" if median_seconds < 0.9995 else f"{median_seconds:.3g} s"
    if median_seconds >= 999.5:  # three significant digits would need an exponent
        text = f"{median_seconds:,.0f} s"
    if len(seconds) > 1 and median_seconds:
        text += f" ± {(max(seconds) - min(seconds)) / 2 / median_seconds:.0%}"
    return text


def _format_ratio(row: Row) -> str:
    if not row.peer_samples:
        return ""
    our_seconds = max(compute_median_seconds(row.our_samples, row.clock), 1e-9)
    return f"{compute_median_seconds(row.peer_samples, row.clock) / our_seconds:.2f}x"


def format_row(row: Row) -> str:
    """Format `row` as a line of the table under `HEADER`."""
    sides = row.our_samples, row.peer_samples
    cells = [
        f"{row.workload}, **but {row.caveat}**" if row.caveat else row.workload,
        row.peer,
        "CPU" if row.clock == "cpu" else "wall",
        *(_format_duration(samples, row.clock) for samples in sides),
        _format_ratio(row),
        ", ".join(f"{compute_peak_memory(samples) / 2**20:,.0f}" for samples in sides if samples),
    ]
    return f"| {' | '.join(cells)} |"
