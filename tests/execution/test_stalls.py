"""Real supervisors and worker processes, with steps that hang or are only slow."""

import ctypes
import hashlib
import multiprocessing
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from sser_hpc.cluster import claims
from sser_hpc.cluster.heartbeat import WorkerState, report_state
from sser_hpc.cluster.pool import run_pool
from sser_hpc.cluster.sbatch import JobRequest
from sser_hpc.cluster.slurm import QueuedJob
from sser_hpc.errors import ConnectionLostError
from sser_hpc.execution.heartbeats import StallTimeouts, read_stall_notices, start_worker_heartbeats
from sser_hpc.execution.launch_state import get_step_states
from sser_hpc.execution.steps.base import WorkerContext
from sser_hpc.execution.steps.train import _report_disconnection
from sser_hpc.execution.supervisor import Supervisor
from sser_hpc.files import replace_atomically, write_json
from sser_hpc.planning.plan import Plan, Stage, Step, _write_plan
from sser_hpc.planning.step_outputs import read_failures
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.workspace import paths
from tests.helpers import ROOT, wait_until

pytestmark = pytest.mark.xdist_group("stalls")
TIMEOUT_SECONDS = 2
SLOW_SECONDS = 4


def create_plan(directory, step_names=("run",), *, backend="local", timeout_seconds=TIMEOUT_SECONDS):
    overrides = [f"resources.stall_minutes={timeout_seconds / 60:f}"] if timeout_seconds else []
    spec = load_spec(ROOT / "jobs/federated.yaml", overrides)
    steps = [Step("run", name, directory / name) for name in step_names]
    stage = Stage("train", steps, JobRequest(cpus=1, gpus=0, memory_gb=1, minutes=1))
    launch = directory / "launches/launch"
    launch.mkdir(parents=True)
    plan = Plan(spec, SiteConfig(max_requeues=2), backend, launch, directory, True, steps, [stage])
    _write_plan(plan)
    return plan


@contextmanager
def start_task(plan, functions, rank=0, rank_count=1):
    """Yield a supervisor process whose workers each call one of `functions` with their context and step."""
    context = WorkerContext(plan, plan.stages[0], rank, rank_count, gpu_count=0)

    def run_step(stack, _):
        start_worker_heartbeats(plan)
        functions[plan.steps.index(stack[0])](context, stack[0])

    def supervise_steps():
        stacks = [[step] for step in plan.steps]
        with Supervisor(context, 0) as supervisor:
            assert list(run_pool(stacks, run_step, len(stacks), supervisor.select_workers_to_stop)) == []

    process = multiprocessing.get_context("fork").Process(target=supervise_steps)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_tasks(plan, functions_by_rank):
    """Run a supervisor for each list in `functions_by_rank`, and return their exit codes."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_task(plan, functions, rank, len(functions_by_rank)))
            for rank, functions in enumerate(functions_by_rank)
        ]
        wait_until(lambda: not any(process.is_alive() for process in processes))
        return [process.exitcode for process in processes]


def stop_process(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_during_checkpoint(_, step):
    with replace_atomically(step.output) as path, path.open("w"):
        stop_process()


def deadlock_main_thread(*_):
    threading.Event().wait()


def deadlock_with_gil(*_):
    ctypes.PyDLL(None).pause()


def poll_forever(*_):
    while True:
        time.sleep(0.5)


def take_slow_steps(*_):
    for _ in range(2 * SLOW_SECONDS):
        time.sleep(0.5)


def compute_in_other_thread(*_):
    """The main thread executes no Python code, as during one large matrix operation."""
    deadline = time.monotonic() + SLOW_SECONDS

    def compute_hashes():
        while time.monotonic() < deadline:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)

    thread = threading.Thread(target=compute_hashes)
    thread.start()
    thread.join()


def write_slow_checkpoint(_, step):
    with replace_atomically(step.output) as path, path.open("w"):
        time.sleep(SLOW_SECONDS)


def wait_for_claim(_, step):
    """The claim is held for longer than the timeout of a single operation."""
    earlier_claim = ExitStack()
    earlier_claim.enter_context(claims.acquire_claim(step.output, "other"))
    threading.Timer(6 * TIMEOUT_SECONDS + 2, earlier_claim.close).start()
    with claims.acquire_claim(step.output, "launch"):
        pass


EXPECTED_SYMPTOMS = {
    stop_process: "has been stopped",
    stop_during_checkpoint: "has been stopped",
    deadlock_main_thread: "has made no progress",
    deadlock_with_gil: "has made no progress",
    poll_forever: "has been in one operation",
}
SLOW_FUNCTIONS = [take_slow_steps, compute_in_other_thread, write_slow_checkpoint, wait_for_claim]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    functions = [*EXPECTED_SYMPTOMS, *SLOW_FUNCTIONS]
    plan = create_plan(tmp_path_factory.mktemp("steps"), [function.__name__ for function in functions])
    assert run_tasks(plan, [functions]) == [0]
    return read_failures(plan)


@pytest.mark.parametrize("function", EXPECTED_SYMPTOMS)
def test_a_hung_local_step_fails_with_its_symptom(failures, function):
    assert EXPECTED_SYMPTOMS[function] in failures[function.__name__]


@pytest.mark.parametrize("function", SLOW_FUNCTIONS)
def test_a_step_that_is_slower_than_the_timeout_finishes(failures, function):
    assert function.__name__ not in failures


def test_by_default_a_stall_is_shown_within_two_minutes_and_ends_after_ten(tmp_path):
    timeouts = StallTimeouts.from_plan(create_plan(tmp_path, timeout_seconds=None))
    assert timeouts.warning_seconds + 3 * timeouts.interval_seconds < 120
    assert timeouts.timeout_seconds == 600


def block_on_peer(peer_rank, seconds=1000):
    def block_main_thread(*_):
        with report_state(WorkerState.BLOCKED, peer_rank):
            time.sleep(seconds)

    return block_main_thread


def lose_connection(context, step):
    with _report_disconnection(context, step):
        raise ConnectionLostError("lost contact", peer_rank=2)


@pytest.mark.parametrize(
    ("functions", "expected_cause"),
    [
        ([block_on_peer(2), block_on_peer(0), deadlock_main_thread], "client 2 has stalled: it has made no progress"),
        ([block_on_peer(2), block_on_peer(0), block_on_peer(0)], "client 2 has stalled: its network link"),
        ([lose_connection, block_on_peer(0), block_on_peer(0)], "client 2 has stalled: its connection"),
        ([block_on_peer(None)] * 3, "the run has stalled: its tasks have been unable to connect"),
    ],
    ids=["deadlock", "cut link", "closed connection", "rendezvous"],
)
def test_a_stall_in_a_group_ends_all_tasks_and_names_the_client(tmp_path, functions, expected_cause):
    plan = create_plan(tmp_path)
    assert run_tasks(plan, [[function] for function in functions]) == [0, 0, 0]
    assert read_failures(plan)["run"].startswith(expected_cause)


def test_tasks_wait_for_a_slow_client(tmp_path):
    plan = create_plan(tmp_path)
    assert run_tasks(plan, [[block_on_peer(2, SLOW_SECONDS)], [block_on_peer(0, SLOW_SECONDS)], [take_slow_steps]]) == [
        0,
        0,
        0,
    ]
    assert read_failures(plan) == {}


def test_the_server_names_a_client_whose_task_sends_no_heartbeat(tmp_path):
    plan = create_plan(tmp_path)
    with start_task(plan, [block_on_peer(0)], 1, 2) as client, start_task(plan, [poll_forever], 0, 2):
        heartbeat_file = paths.get_task_heartbeat_file(plan.launch, "train", 0, 1)
        wait_until(lambda: heartbeat_file.exists() and heartbeat_file.read_text())
        os.kill(client.pid, signal.SIGSTOP)
        cause = wait_until(lambda: read_failures(plan))["run"]
    assert cause.startswith("client 1 has stalled: its task has sent no heartbeat")


def test_status_shows_a_stall_until_the_step_continues(tmp_path):
    def hold_claim(_, step):
        with claims.acquire_claim(step.output, "launch"), report_state(WorkerState.POLLING):
            poll_forever()

    def get_run_state():
        return get_step_states(plan, [], is_live=True)[0]

    plan = create_plan(tmp_path, timeout_seconds=6)
    with start_task(plan, [hold_claim]) as supervisor:
        wait_until(lambda: get_run_state().state == "running")
        [worker] = psutil.Process(supervisor.pid).children()
        worker.suspend()
        detail = wait_until(lambda: get_run_state().detail)
        worker.resume()
        wait_until(lambda: (get_run_state().state, get_run_state().detail) == ("running", ""), timeout=30)
    assert detail.startswith("the step has stalled")
    assert detail.endswith("The step fails at 6 s.")


@pytest.fixture
def scontrol_log(tmp_path, monkeypatch):
    """The arguments that a substitute for scontrol receives, in task 3 of the job array 7."""
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/scontrol.log\nexit ${{EXIT_STATUS:-0}}\n')
    (tmp_path / "scontrol").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sser_hpc.execution.requeueing._SIGTERM_TIMEOUT_SECONDS", 0)
    return tmp_path / "scontrol.log"


def run_stalled_job(directory):
    plan = create_plan(directory, backend="slurm", timeout_seconds=1)
    run_tasks(plan, [[stop_process]])
    return plan


def test_a_stalled_job_requeues_its_array_task(tmp_path, monkeypatch, scontrol_log):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    plan = run_stalled_job(tmp_path)
    assert (scontrol_log.read_text(), read_failures(plan)) == ("requeue 7_3\n", {})
    assert read_stall_notices(plan)["run"].startswith("requeued, because the step has stalled")


def test_a_stalled_job_fails_after_max_requeues(tmp_path, monkeypatch, scontrol_log):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert "max_requeues=2" in read_failures(run_stalled_job(tmp_path))["run"]
    assert not scontrol_log.exists()


def test_a_stalled_job_fails_if_slurm_refuses_to_requeue_it(tmp_path, monkeypatch, scontrol_log):
    monkeypatch.setenv("EXIT_STATUS", "1")
    assert "could not be requeued" in read_failures(run_stalled_job(tmp_path))["run"]


@pytest.mark.parametrize(("job_state", "expected"), [("RUNNING", "stalled"), ("SUSPENDED", "SLURM has suspended")])
def test_a_silent_job_is_stalled_unless_it_is_suspended(tmp_path, monkeypatch, job_state, expected):
    plan = create_plan(tmp_path, backend="slurm")
    write_json(plan.launch / paths.JOBS_FILE, {"train": "7"})
    monkeypatch.setattr("sser_hpc.execution.launch_state.read_stall_notices", lambda _: {"run": "stalled"})
    [state] = get_step_states(plan, [QueuedJob("7", job_state, "None")], is_live=True)
    assert state.detail.startswith(expected)
