"""Mutual exclusion on an output: one process at a time writes `<output>.partial`, and publishes it by renaming.

File locks are unreliable on cluster file systems, so a claim is a numbered file that is created exclusively. The
highest number holds the claim. Numbers are never reused, so two processes cannot both replace a dead owner.
"""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from sser_hpc.cluster.heartbeat import WorkerState, report_state
from sser_hpc.cluster.machine import ProcessIdentity, wait_until
from sser_hpc.workspace import paths

HEARTBEAT_SECONDS = 10.0
EXPIRY_SECONDS = 90.0  # seconds without a heartbeat, for an owner on another machine
_CLAIM_PREFIX = ".claim-"


def get_partial_directory(output: Path) -> Path:
    """Return the directory in which `output` is written until it is published."""
    return paths.get_partial_directory(output)


def _list_claim_files(output: Path) -> list[Path]:
    return sorted(get_partial_directory(output).glob(f"{_CLAIM_PREFIX}*"))


def _is_held(claim_file: Path) -> bool:
    try:
        heartbeat_time = claim_file.stat().st_mtime
        content = claim_file.read_bytes()
    except FileNotFoundError:
        return False
    if heartbeat_time == 0:  # released
        return False
    if not content:  # the owner has created the file, and not yet written it
        return time.time() - heartbeat_time < HEARTBEAT_SECONDS
    is_alive = ProcessIdentity(**json.loads(content)["owner"]).is_alive()
    if is_alive is None:
        return time.time() - heartbeat_time < EXPIRY_SECONDS
    return is_alive


def is_claimed(output: Path) -> bool:
    """Return whether a live process holds the claim on `output`."""
    claim_files = _list_claim_files(output)
    return bool(claim_files) and _is_held(claim_files[-1])


def is_claimed_by(output: Path, launch_name: str) -> bool:
    """Return whether a live process of the launch `launch_name` holds the claim on `output`."""
    claim_files = _list_claim_files(output)
    if not claim_files:
        return False
    try:
        return _is_held(claim_files[-1]) and json.loads(claim_files[-1].read_bytes())["launch"] == launch_name
    except (FileNotFoundError, ValueError):  # the output was just published, or the claim is not yet written
        return False


def count_deaths_since(output: Path, launch_name: str, timestamp: float) -> int:
    """Count the earlier owners of `output` in `launch_name` that died after `timestamp` without releasing it."""
    contents = [file.read_bytes() for file in _list_claim_files(output)[:-1] if file.stat().st_mtime > timestamp]
    return sum(json.loads(content)["launch"] == launch_name for content in contents if content)


def _try_claim(output: Path, launch_name: str) -> Path | None:
    """Create and return the next claim file of `output`, or return None if another process holds the claim."""
    claim_files = _list_claim_files(output)
    if claim_files and _is_held(claim_files[-1]):
        return None
    number = int(claim_files[-1].name.removeprefix(_CLAIM_PREFIX)) + 1 if claim_files else 0
    claim_file = get_partial_directory(output) / f"{_CLAIM_PREFIX}{number:06}"
    try:
        claim_file.parent.mkdir(parents=True, exist_ok=True)
        with claim_file.open("x") as file:
            file.write(json.dumps({"owner": asdict(ProcessIdentity.get_current()), "launch": launch_name}))
    except (FileExistsError, FileNotFoundError):
        return None
    return claim_file


@contextmanager
def acquire_claim(output: Path, launch_name: str) -> Iterator[Path]:
    """Block until this process holds the claim on `output` for `launch_name`, and yield the partial directory.

    The previous owner may have published `output` in the meantime.
    """
    while (claim_file := _try_claim(output, launch_name)) is None:
        with report_state(WorkerState.POLLING):
            wait_until(lambda: not is_claimed(output))
    partial_directory = claim_file.parent
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            if any(other_file > claim_file for other_file in _list_claim_files(output)):
                print(f"Another job took over {output} while this one was stalled.", file=sys.stderr, flush=True)
                os._exit(1)
            with suppress(OSError):
                os.utime(claim_file)

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        # Temporary files of `replace_atomically` and of safetensors.
        for stale_file in [*partial_directory.glob(".*.tmp"), *partial_directory.glob(".tmp*")]:
            stale_file.unlink(missing_ok=True)
        yield partial_directory
    finally:
        released.set()
        heartbeat_thread.join()
        with suppress(FileNotFoundError):
            os.utime(claim_file, (0, 0))


def publish_output(output: Path) -> None:
    """Rename the partial directory to `output`, replacing a corrupt one, and delete its claims and checkpoints."""
    shutil.rmtree(output, ignore_errors=True)
    get_partial_directory(output).rename(output)
    for stale_file in [*output.glob(".*"), *output.glob(paths.CHECKPOINT_PATTERN)]:
        stale_file.unlink()
