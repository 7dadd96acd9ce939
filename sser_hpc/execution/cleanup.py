"""Measuring a workspace's disk use, and deleting what can be recomputed."""

import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sser_hpc.cluster.claims import is_claimed
from sser_hpc.execution import discovery
from sser_hpc.features.cache import get_shard_directory
from sser_hpc.files import expand_path, read_json
from sser_hpc.planning.plan import load_inputs
from sser_hpc.planning.planner import get_cache_directory
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import read_results

# Only paths with such names are matched: the workspace and the cache may also hold the user's own files.
_KEY_PATTERN = "[0-9a-f]" * 16


@dataclass(frozen=True)
class DiskUsage:
    """The size and the paths of one category of files."""

    category: str
    byte_count: int
    retention: Literal["deletable", "in_use", "kept"]
    paths: list[Path]


def _count_bytes(roots: Iterable[Path]) -> int:
    """Hard links to one file are counted once."""
    files = (file for path in roots for file in (path.rglob("*") if path.is_dir() else [path]))
    return sum({stat.st_ino: stat.st_size for stat in (file.lstat() for file in files)}.values())


def _find_resumable_launches(experiments: Iterable[Path]) -> list[Path]:
    """Return the latest launch of each of `experiments` that is unfinished."""
    launches = []
    for directory in experiments:
        for launch in discovery.list_launches(directory)[-1:]:
            results = read_results(directory)
            if not (launch / paths.FINISHED_MARKER).exists() or not results or results.unfinished:
                launches.append(launch)
    return launches


def _find_private_shards(launches: Iterable[Path]) -> set[tuple[str, ...]]:
    """Return (extractor, shard) directory names for the private ones of `launches`, which must not restart."""
    names = set()
    for launch in launches:
        if not (read_json(launch.parent.parent / paths.PROVENANCE_FILE) or {}).get("private"):
            continue
        for directory, shard in load_inputs(launch).shards.items():
            replacement = get_shard_directory(directory.parent, (item.id for item in shard.items))
            names |= {directory.parts[-2:], replacement.parts[-2:]}
    return names


def _find_unused_shards(output_directory: Path, site: SiteConfig, cutoff_time: float) -> list[Path]:
    """Return this user's unclaimed shards. In a site's cache, return only those last used before `cutoff_time`.

    Other workspaces may be using a site's cache, even one under `output_directory`.
    """
    return [
        shard
        for shard in get_cache_directory(output_directory, site).glob(
            f"{paths.FEATURES_DIRECTORY}/*-{_KEY_PATTERN}/{_KEY_PATTERN}*"
        )
        if shard.stat().st_uid == os.getuid()
        and (site.cache is None or shard.stat().st_mtime < cutoff_time)
        and not is_claimed(shard.with_suffix(""))
    ]


def _find_old_checkpoints(experiments: Iterable[Path], cutoff_time: float) -> list[Path]:
    """Return the checkpoints of unfinished runs, trials and their repeats that were written before `cutoff_time`.

    A checkpoint beside a ledger is excluded, since repeating private rounds would spend their budget again.
    """
    run_directories = []
    for directory in experiments:
        for partial_directory in directory.glob(f"*{paths.PARTIAL_SUFFIX}"):
            if not is_claimed(partial_directory.with_suffix("")):
                run_directories += [partial_directory, *partial_directory.glob(f"{paths.REPEAT_PREFIX}*")]
    return [
        file
        for run_directory in run_directories
        if not any(run_directory.glob(paths.LEDGER_PATTERN))
        for file in run_directory.glob(paths.CHECKPOINT_PATTERN)
        if file.stat().st_mtime < cutoff_time
    ]


def measure_disk_usage(output_directory: Path, site: SiteConfig, retention_days: float) -> list[DiskUsage]:
    """Return the disk use of `output_directory` and of the cache of `site`, by category.

    Checkpoints and a site's features that were used within `retention_days` are not deletable.
    """
    output_directory = expand_path(output_directory).resolve()
    experiments = discovery.list_experiments(output_directory)
    launches = [launch for directory in experiments for launch in discovery.list_launches(directory)]
    live_experiments = {launch.parent.parent for launch in discovery.find_live_launches(launches)[0]}
    cutoff_time = time.time() - retention_days * 86400
    resumable_launches = _find_resumable_launches(experiments)
    resumable_code = {Path(read_json(launch / paths.PLAN_FILE)["code"]).name for launch in resumable_launches}
    private_shards = _find_private_shards(resumable_launches)
    unused_shards = _find_unused_shards(output_directory, site, cutoff_time)
    caches = {
        "features": [shard for shard in unused_shards if shard.parts[-2:] not in private_shards],
        "synthetic audio and file hashes": [
            *output_directory.glob(f"{paths.CACHE_DIRECTORY}/{paths.SYNTHETIC_DIRECTORY}/synthetic-*"),
            *output_directory.glob(f"{paths.CACHE_DIRECTORY}/{paths.INDEX_DIRECTORY}/{_KEY_PATTERN}.json"),
        ],
        "frozen code": [
            path
            for path in output_directory.glob(f"{paths.CODE_DIRECTORY}/{_KEY_PATTERN}")
            if path.name not in resumable_code
        ],
    }
    idle_experiments = [directory for directory in experiments if directory not in live_experiments]
    checkpoints = _find_old_checkpoints(idle_experiments, cutoff_time)
    checkpoint_bytes = _count_bytes(checkpoints)
    return [
        *(
            DiskUsage(category, _count_bytes(entries), "in_use" if live_experiments else "deletable", entries)
            for category, entries in caches.items()
        ),
        DiskUsage("old checkpoints", checkpoint_bytes, "deletable", checkpoints),
        DiskUsage("results, models and logs", _count_bytes(experiments) - checkpoint_bytes, "kept", experiments),
    ]


def free_disk_space(usages: Iterable[DiskUsage]) -> None:
    """Delete the paths of the deletable categories in `usages`."""
    for path in (path for usage in usages if usage.retention == "deletable" for path in usage.paths):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
