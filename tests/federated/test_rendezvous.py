import errno
import fcntl
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from sser_hpc.federated.rendezvous import DirectoryStore
from tests.federated.tasks import create_group, run_task
from tests.without_file_locks import disable_file_locks


@pytest.fixture
def pool_without_locks():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork"), disable_file_locks) as pool:
        yield pool


def lock_file(path, function_name):
    with path.open("w") as file:
        getattr(fcntl, function_name)(file, fcntl.LOCK_EX)


@pytest.mark.parametrize("function_name", ["flock", "lockf"])
def test_the_filter_makes_locks_fail_with_enosys(tmp_path, pool_without_locks, function_name):
    assert pool_without_locks.submit(lock_file, tmp_path / "file", function_name).exception().errno == errno.ENOSYS


def test_tasks_without_file_locks_compute_the_same_weights_as_one_process(
    tmp_path, tmp_path_factory, pool_without_locks
):
    tasks = [
        pool_without_locks.submit(run_task, tmp_path, create_group(rank, 2, tmp_path / "group")) for rank in range(2)
    ]
    expected_weights = run_task(tmp_path_factory.mktemp("in-process"))[0]
    assert [task.result(timeout=60)[0] for task in tasks] == [expected_weights] * 2


def test_native_code_reads_the_binary_value_that_another_store_set(tmp_path):
    stores = [DirectoryStore(tmp_path / "store", timedelta(seconds=60)) for _ in range(2)]
    writer, reader = (dist.PrefixStore("group/0", store) for store in stores)
    assert not reader.check(["0:1"])
    writer.set("0:1", bytes(range(256)))
    assert reader.clone().get("0:1") == bytes(range(256))


def test_a_key_that_is_never_set_times_out(tmp_path):
    with pytest.raises(TimeoutError, match="no task set the keys"):
        DirectoryStore(tmp_path / "store", timedelta(milliseconds=20)).get("absent")
