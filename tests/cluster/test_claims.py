import json
import multiprocessing
import os
import signal
import time

from sser_hpc.cluster import claims
from sser_hpc.cluster.pool import run_pool
from sser_hpc.errors import UserError
from sser_hpc.planning.step_outputs import produce_output


def test_concurrent_processes_produce_each_output_once(tmp_path):
    def produce_all_outputs(*_):
        for index in range(30):
            output = tmp_path / str(index)

            def write_output(partial_directory, index=index):
                with (tmp_path / "produced").open("a") as log_file:
                    log_file.write(f"{index}\n")
                (partial_directory / "file").touch()

            produce_output(output, tmp_path, output.exists, write_output)

    assert list(run_pool(range(4), produce_all_outputs, 4)) == []
    assert sorted(map(int, (tmp_path / "produced").read_text().split())) == list(range(30))


def test_a_step_that_is_killed_repeatedly_without_progress_fails(tmp_path):
    def kill_during_step(*_):
        produce_output(tmp_path / "out", tmp_path, lambda: False, lambda _: os.kill(os.getpid(), signal.SIGKILL))

    causes = [cause for _, cause in run_pool(range(6), kill_during_step, 1)]
    assert all("SIGKILL" in cause for cause in causes[:5])
    assert "restarted 5 times without progress" in causes[5]


def test_a_claim_from_another_machine_holds_until_its_heartbeat_stops(tmp_path):
    owner = {"host": "other_host", "pid": 1, "started": 0, "job": "", "restart": 0}
    (tmp_path / "out.partial").mkdir()
    claim_file = tmp_path / "out.partial/.claim-000000"
    claim_file.write_text(json.dumps({"owner": owner, "launch": ""}))
    assert claims.is_claimed(tmp_path / "out")
    os.utime(claim_file, (0, time.time() - claims.EXPIRY_SECONDS - 1))
    assert not claims.is_claimed(tmp_path / "out")


def test_a_failed_pool_item_does_not_affect_the_others(tmp_path):
    def process_item(item, _):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if item == "crash":
            os.kill(os.getpid(), signal.SIGHUP)
        if item == "invalid":
            raise UserError("invalid item")
        with open("/dev/full" if item == "full" else tmp_path / item, "w") as file:  # noqa: PTH123
            file.write("x")

    causes = dict(run_pool(["a", "crash", "b", "invalid", "full", "c"], process_item, 2))
    assert (causes["crash"], causes["invalid"]) == ("killed by SIGHUP", "invalid item")
    assert "disk or your quota is full" in causes["full"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "b", "c"]
    assert not multiprocessing.active_children()
