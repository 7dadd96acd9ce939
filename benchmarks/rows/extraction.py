"""Feature extraction from audio files to HDF5, as complete commands."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Command, Sample, build_module_command, time_commands
from benchmarks.settings import Settings
from benchmarks.table import Row
from sser_hpc.errors import UserError


def _build_our_command(
    settings: Settings, feature_set: str, clip_count: int, output_directory: Path, core_count: int = 1
) -> Command:
    manifest = settings.write_mixed_manifest(clip_count)
    overrides = f"data.source=[{manifest}]", "data.target=null", f"features.set={feature_set}"
    return settings.build_launch_command("jobs/extract.yaml", output_directory, *overrides, core_count=core_count)


def _build_librosa_command(settings: Settings, feature_set: str, clip_count: int, output_directory: Path) -> Command:
    arguments = feature_set, settings.write_mixed_manifest(clip_count), output_directory / "features.h5"
    return build_module_command("benchmarks.peers.librosa_extract", *arguments)


def _compare_with_librosa(settings: Settings, feature_set: str, clip_count: int) -> list[list[Sample]]:
    if not settings.quick:  # fill numba's cache for librosa
        time_commands([partial(_build_librosa_command, settings, feature_set, 2)], 1, settings.work_directory)
    builders = [
        partial(build_command, settings, feature_set, clip_count)
        for build_command in (_build_our_command, _build_librosa_command)
    ]
    return time_commands(builders, settings.repeat_count, settings.work_directory)


def measure_fedemonet_features(settings: Settings) -> Iterator[Row]:
    """Compare the extraction of FedEmoNet's features with librosa."""
    clip_count = settings.choose_size(1000, 24)
    samples = _compare_with_librosa(settings, "fedemonet", clip_count)
    yield Row(f"FedEmoNet's features, {clip_count:,} clips", "librosa with one STFT and YIN", "cpu", *samples)


def measure_log_mel(settings: Settings) -> Iterator[Row]:
    """Compare the extraction of log-mel frames with librosa."""
    clip_count = settings.choose_size(10_000, 24)
    samples = _compare_with_librosa(settings, "logmel", clip_count)
    yield Row(f"Log-mel, {clip_count:,} clips", "librosa", "cpu", *samples)


def measure_two_core_speedup(settings: Settings) -> Iterator[Row]:
    """Compare our extraction on two cores with the same on one."""
    if settings.core_count < 2:
        raise UserError(f"It requires two cores, and {settings.core_count} is available.")
    clip_count = settings.choose_size(10_000, 24)
    builders = [partial(_build_our_command, settings, "fedemonet", clip_count, core_count=count) for count in (2, 1)]
    samples = time_commands(builders, settings.repeat_count, settings.work_directory)
    yield Row(f"FedEmoNet's features, {clip_count:,} clips, two cores", "one core", "wall", *samples)
