"""Cancelling the live launches of an experiment."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from sser_hpc.cluster import slurm
from sser_hpc.cluster.machine import wait_until
from sser_hpc.errors import UserError
from sser_hpc.execution import discovery, launch_state, results
from sser_hpc.planning.plan import load_inputs, load_plan, read_cluster
from sser_hpc.workspace import paths

_CANCEL_TIMEOUT = 120  # seconds; exceeds the heartbeat expiry, so a launcher that has just died is detected


def _stop_launcher(launch: Path) -> None:
    """Signal the launcher only if it is verified to run on this host. One elsewhere polls the `cancelled` file."""
    launcher = launch_state.read_launcher(launch)
    if launcher and launcher.is_alive():
        with suppress(ProcessLookupError):
            os.kill(launcher.pid, signal.SIGTERM)
    # After the signal, which would otherwise interrupt the launcher's shutdown.
    (launch / paths.CANCELLED_MARKER).touch()
    if launcher and not wait_until(lambda: not launch_state.is_launch_live(launch, []), _CANCEL_TIMEOUT):
        raise UserError(
            f"The launcher (pid {launcher.pid} on {launcher.host.rpartition('/')[0]}) did not stop within "
            f"{_CANCEL_TIMEOUT} s. Run `sser-hpc cancel` on that host, or end that process there."
        )


def cancel_experiment(directory: Path) -> bool:
    """Cancel the live launches in `directory`, and return whether there were any. Their finished steps are kept."""
    live_launches, _ = discovery.find_live_launches(discovery.list_launches(directory))
    for launch in live_launches:
        job_ids = launch_state.read_job_ids(launch)
        if job_ids:
            (launch / paths.CANCELLED_MARKER).touch()
            slurm.cancel_jobs(list(reversed(job_ids.values())), read_cluster(launch))
            results.write_final_results(load_plan(launch), load_inputs(launch))
        else:
            _stop_launcher(launch)
    return bool(live_launches)
