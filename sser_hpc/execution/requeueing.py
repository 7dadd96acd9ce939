"""Requeueing the current job after a fault that a new attempt may not have, such as a stall or a lost node."""

import os
import time
from collections.abc import Callable

from sser_hpc.cluster import slurm
from sser_hpc.cluster.machine import ProcessIdentity
from sser_hpc.errors import UserError
from sser_hpc.execution.steps.base import WorkerContext
from sser_hpc.planning.plan import Plan, Step

_SIGTERM_TIMEOUT_SECONDS = 5  # after a request to requeue, until SLURM terminates this task


def can_requeue(plan: Plan) -> bool:
    """Return whether this process is in a job of `plan` that is below the site's `max_requeues`."""
    return plan.backend != "local" and ProcessIdentity.get_current().restart < plan.site.max_requeues


def _requeue_and_exit() -> None:
    """Raises UserError if SLURM refuses."""
    try:
        slurm.requeue_current_job()
    finally:
        time.sleep(_SIGTERM_TIMEOUT_SECONDS)  # also after a refusal: another task may have requeued the job
    os._exit(1)  # a normal exit would wait for workers that a hung device keeps alive


def requeue_or_fail(
    context: WorkerContext,
    steps: list[Step],
    cause: str,
    advice: str = "Relaunch to resume.",
    publish_notice: Callable[[str], None] = lambda _: None,
) -> None:
    """Requeue the job of `context` for `cause` and exit, or else fail the unfinished `steps` with `cause` and `advice`.

    `publish_notice` is called with the line that is logged before a requeue.
    """
    if can_requeue(context.plan):
        notice = f"requeued, because {cause}."
        print(f"{steps[0].label}: {notice}", flush=True)
        publish_notice(notice)
        try:
            _requeue_and_exit()
        except UserError as error:
            advice = f"The job could not be requeued ({error}). {advice}"
    elif context.plan.backend != "local":
        advice = f"The job has reached the site's max_requeues={context.plan.site.max_requeues}. {advice}"
    for step in steps:
        if not context.is_done(step):
            context.record_failure(step, f"{cause}. {advice}", names_task=True)
