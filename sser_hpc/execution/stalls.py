"""Finding the stalls of a task's worker processes, and of the other tasks of its group.

No clocks are compared across hosts: each duration is the sum of the observing task's sampling intervals.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sser_hpc.cluster.heartbeat import WorkerState
from sser_hpc.cluster.process_monitor import ProcessMonitor
from sser_hpc.execution.heartbeats import StallTimeouts, TaskHeartbeat, read_task_heartbeat
from sser_hpc.report.messages import format_duration


@dataclass(frozen=True)
class Stall:
    """A condition that has lasted `seconds`, and that ends the attempt at `timeout_seconds`."""

    condition: str  # a sentence that the duration completes
    seconds: float
    timeout_seconds: float

    @property
    def remaining_seconds(self) -> float:
        """The time until the timeout."""
        return self.timeout_seconds - self.seconds

    def describe(self) -> str:
        """Return the condition and its duration."""
        return f"{self.condition} for {format_duration(self.seconds)}"


def iterate_process_stalls(monitor: ProcessMonitor, subject: str, timeouts: StallTimeouts) -> Iterator[Stall]:
    """Yield the stalls of the process of `monitor`, which `subject` names, however short they are."""
    symptom = "a process of it has been stopped" if monitor.is_stopped else "it has made no progress"
    yield Stall(f"{subject} has stalled: {symptom}", monitor.idle_seconds, timeouts.timeout_seconds)
    yield Stall(f"{subject} has been in one operation", monitor.operation_seconds, timeouts.long_timeout_seconds)


def get_blocked_seconds(monitor: ProcessMonitor) -> float:
    """Return how long the process of `monitor` has been in its current wait for another task."""
    return monitor.state_seconds if monitor.heartbeat.state == WorkerState.BLOCKED else 0.0


class GroupMonitor:
    """One task's view of its peers in `attempt`. Rank 0's peers are all other tasks, and theirs is rank 0.

    Args:
        heartbeat_files: The heartbeat file of each peer, by rank.
        attempt: The job's id and restart count.
        describe_rank: Returns a phrase that names a task.
        timeouts: The durations after which a stall ends the attempt.
    """

    def __init__(
        self,
        heartbeat_files: dict[int, Path],
        attempt: str,
        describe_rank: Callable[[int], str],
        timeouts: StallTimeouts,
    ) -> None:
        self._files = heartbeat_files
        self._describe_rank = describe_rank
        self._timeouts = timeouts
        self._heartbeats = dict.fromkeys(heartbeat_files, TaskHeartbeat(attempt))
        self._silent_seconds = dict.fromkeys(heartbeat_files, 0.0)

    def update(self, elapsed_seconds: float) -> None:
        """Read the peers' heartbeats, `elapsed_seconds` after the previous call."""
        for rank, previous in self._heartbeats.items():
            heartbeat = read_task_heartbeat(self._files[rank])
            if heartbeat and heartbeat.attempt == previous.attempt and heartbeat != previous:
                self._heartbeats[rank] = heartbeat
                self._silent_seconds[rank] = 0.0
            elif not previous.has_ended:
                self._silent_seconds[rank] += elapsed_seconds

    def iterate_silent_peers(self) -> Iterator[Stall]:
        """Yield how long each peer has sent no heartbeat. The first may be late, as when a container is pulled."""
        for rank, seconds in self._silent_seconds.items():
            subject = self._describe_rank(rank)
            if self._heartbeats[rank].sequence_number:
                condition = f"{subject} has stalled: its task has sent no heartbeat"
                yield Stall(condition, seconds, self._timeouts.timeout_seconds)
            else:
                yield Stall(f"{subject} has been starting", seconds, self._timeouts.long_timeout_seconds)

    def iterate_link_stalls(self, monitor: ProcessMonitor, rank: int) -> Iterator[Stall]:
        """Yield the network stalls of the task `rank`, whose worker is that of `monitor`.

        The protocol has no deadlock, so the server and a client wait for each other only while data is in transit.
        """
        peer_rank = monitor.heartbeat.peer_rank
        subject = self._describe_rank(rank or peer_rank or 0)
        if monitor.heartbeat.state == WorkerState.DISCONNECTED:
            # If the peer has died, its supervisor records the cause first. The server knows best which link failed.
            timeout_seconds = self._timeouts.warning_seconds * (1 if rank == 0 else 2)
            condition = f"{subject} has stalled: its connection to the server has been lost"
            yield Stall(condition, monitor.state_seconds, timeout_seconds)
        elif rank == 0:
            awaited_ranks = self._heartbeats if peer_rank is None else [peer_rank]
            peer_seconds = [self._heartbeats[awaited_rank].blocked_seconds for awaited_rank in awaited_ranks]
            if peer_rank is None:
                condition = "the run has stalled: its tasks have been unable to connect to each other"
            else:
                condition = f"{subject} has stalled: its network link to the server has delivered no message"
            seconds = min([get_blocked_seconds(monitor), *peer_seconds])
            yield Stall(condition, seconds, self._timeouts.timeout_seconds)
