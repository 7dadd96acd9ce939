"""What a kind of step defines, and the context that its functions receive."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sser_hpc.cluster import machine, slurm
from sser_hpc.cluster.heartbeat import WorkerState, report_state
from sser_hpc.cluster.machine import ProcessIdentity, TaskGroup
from sser_hpc.execution.launch_state import describe_task_clients
from sser_hpc.files import read_json
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import Plan, Stage, Step
from sser_hpc.workspace import paths


@dataclass(frozen=True)
class WorkerContext:
    """One task of one job. It runs steps in `process_count` child processes."""

    plan: Plan
    stage: Stage
    rank: int
    rank_count: int
    gpu_count: int
    process_count: int = 1

    @property
    def thread_count(self) -> int:
        """The number of threads of each child process."""
        return max(1, machine.get_cpu_count() // self.process_count)

    @property
    def attempt(self) -> str:
        """The job's id and restart count. A requeued job keeps its id."""
        process = ProcessIdentity.get_current()
        return f"{process.job or 'local'}-{process.restart}"

    def create_group(self, step: Step) -> TaskGroup:
        """Return this task's membership of the tasks that work on `step` together."""
        directory = self.plan.launch / paths.RENDEZVOUS_DIRECTORY / f"{step.output.name}-{self.attempt}"
        interface = self.stage.request.resolve_site(self.plan.site).interface if self.rank_count > 1 else None
        return TaskGroup(self.rank, self.rank_count, directory, slurm.get_node_address(interface))

    def wait_for_leader(self, step: Step) -> bool:
        """Return True once rank 0 has claimed `step` and created its rendezvous directory, or False if it is done."""
        directory = self.create_group(step).directory
        with report_state(WorkerState.POLLING):
            machine.wait_until(lambda: directory.exists() or self.is_done(step))
        return directory.exists()

    def is_done(self, step: Step) -> bool:
        """Return whether the output of `step` is published."""
        return step_outputs.is_step_done(step, self.plan.spec)

    def has_failed(self, step: Step) -> bool:
        """Return whether `step` has failed in this attempt."""
        failure = read_json(paths.get_failure_file(self.plan.launch, step.output.name))
        return failure is not None and failure["attempt"] == self.attempt

    def record_failure(self, step: Step, cause: str, *, names_task: bool = False) -> None:
        """Log that `step` failed for `cause`, and store the first cause of this attempt.

        This task's clients are prefixed to `cause`, unless `names_task` says that it names the task at fault.
        """
        if self.rank_count > 1 and step.kind == "run" and not names_task:
            if self.is_done(step):  # it diverged, and rank 0 left the group to record that
                return
            cause = f"{describe_task_clients(self.plan, self.rank)}: {cause}"
        print(f"{step.label} failed: {cause}", flush=True)
        if not self.has_failed(step):
            with suppress(OSError):  # on a full disk, the log may still have the cause
                step_outputs.record_failure(self.plan.launch, step.output, cause, self.attempt)

    def clear_earlier_failure(self, step: Step) -> None:
        """Delete the failure that an earlier attempt recorded for `step`."""
        if not self.has_failed(step):
            paths.get_failure_file(self.plan.launch, step.output.name).unlink(missing_ok=True)


@dataclass(frozen=True)
class StepDefinition:
    """How a worker executes one kind of step. A `slot` argument is the index of the child process.

    Attributes:
        run: `run(context, step, slot)` produces the step's output, on rank 0.
        count_processes: `count_processes(context, stacks)` returns the number of child processes for a task's stacks.
        join: `join(context, step, slot)` does the part of a rank above 0, for steps that have several ranks.
        run_stack: `run_stack(context, steps, slot)` produces several outputs together, for steps that can be stacked.
        preloaded_modules: Imported once, before the child processes are forked.
    """

    run: Callable[[WorkerContext, Step, int], None]
    count_processes: Callable[[WorkerContext, list[list[Step]]], int]
    join: Callable[[WorkerContext, Step, int], None] | None = None
    run_stack: Callable[[WorkerContext, list[Step], int], None] | None = None
    preloaded_modules: tuple[str, ...] = ()
