"""Updating the clip paths in finished runs after a corpus has moved. Keys cover content, so a move keeps the runs."""

from collections.abc import Mapping
from pathlib import Path, PurePath

from sser_hpc.execution import discovery
from sser_hpc.files import read_json, write_json
from sser_hpc.planning.plan import LaunchInputs, load_inputs
from sser_hpc.workspace import paths
from sser_hpc.workspace.predictions import replace_clip_paths
from sser_hpc.workspace.records import ExcludedClipRecord

ClipPaths = dict[str, list[str]]  # by corpus name


def _list_clip_paths(inputs: LaunchInputs) -> ClipPaths:
    """Clips are ordered by content, so the lists of one corpus before and after a move correspond by index."""
    return {
        corpus.name: [clip.path for clip in corpus.clips] + [item.path for item in corpus.left_out]
        for corpus in inputs.corpora.values()
    }


def _pair_paths(old_paths: ClipPaths, new_paths: ClipPaths) -> dict[str, str]:
    return {
        old: new
        for corpus in old_paths.keys() & new_paths.keys()
        for old, new in zip(old_paths[corpus], new_paths[corpus], strict=False)
        if old != new and PurePath(old).name == PurePath(new).name
    }


def _find_moves(experiment_directory: Path, current_paths: ClipPaths) -> dict[str, str]:
    """Map each outdated path that the runs in `experiment_directory` may name to its current path."""
    paths_in_use = {path for corpus_paths in current_paths.values() for path in corpus_paths}
    moves: dict[str, str] = {}
    # A queued launch writes the paths that it was submitted with, possibly after the record has changed.
    for launch in discovery.list_launches(experiment_directory):
        pairs = _pair_paths(_list_clip_paths(load_inputs(launch)), current_paths)
        moves |= {old: new for old, new in pairs.items() if old not in paths_in_use}
    record = read_json(experiment_directory / paths.LAUNCHES_DIRECTORY / paths.CLIP_PATHS_FILE)
    return moves | (_pair_paths(record["paths"], current_paths) if record else {})


def _replace_trailing_path(text: str, moves: Mapping[str, str]) -> str:
    """A reason such as `the same audio as PATH` ends with a path."""
    for index in range(len(text)):
        if text[index - 1 : index] in ("", " ") and text[index:] in moves:
            return text[:index] + moves[text[index:]]
    return text


def _relocate_clip(clip: ExcludedClipRecord, moves: Mapping[str, str]) -> ExcludedClipRecord:
    changes = {"path": moves.get(clip.path, clip.path), "reason": _replace_trailing_path(clip.reason, moves)}
    return clip.model_copy(update=changes)


def _rewrite_run(run_directory: Path, moves: Mapping[str, str]) -> None:
    """Files are replaced and never written in place, since other experiments may hold hard links to them."""
    for repeat_directory in run_directory.glob(f"{paths.REPEAT_PREFIX}*"):
        _rewrite_run(repeat_directory, moves)
    predictions_file = run_directory / paths.PREDICTIONS_FILE
    if predictions_file.exists():
        replace_clip_paths(predictions_file, moves)
    excluded_clips_file = run_directory / paths.EXCLUDED_CLIPS_FILE
    if stored_clips := read_json(excluded_clips_file):
        excluded_clips = map(ExcludedClipRecord.model_validate, stored_clips)
        write_json(excluded_clips_file, [_relocate_clip(clip, moves).to_json() for clip in excluded_clips])


def update_clip_paths(experiment_directory: Path, inputs: LaunchInputs, linked_runs: Mapping[Path, Path]) -> None:
    """Make the finished runs in `experiment_directory` name the paths in `inputs`.

    `linked_runs` maps each run that was just linked from another experiment to its directory there.
    """
    run_directories = sorted(file.parent for file in experiment_directory.glob(f"*/{paths.RUN_FILE}"))
    current_paths = _list_clip_paths(inputs)
    record_file = experiment_directory / paths.LAUNCHES_DIRECTORY / paths.CLIP_PATHS_FILE
    record = {"paths": current_paths, "runs": [directory.name for directory in run_directories]}
    if read_json(record_file) == record and not linked_runs:
        return
    runs_by_origin: dict[Path, list[Path]] = {}
    for directory in run_directories:
        runs_by_origin.setdefault(linked_runs.get(directory, directory).parent, []).append(directory)
    for origin, directories in runs_by_origin.items():
        if moves := _find_moves(origin, current_paths):
            for directory in directories:
                _rewrite_run(directory, moves)
    record_file.parent.mkdir(exist_ok=True)
    write_json(record_file, record)
