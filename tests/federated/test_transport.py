from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sser_hpc.cluster.machine import TaskGroup
from sser_hpc.errors import UserError
from sser_hpc.federated.transport import DistributedTransport


def test_packed_clients_arrive_in_order_on_every_task(tmp_path):
    def run_task(rank):
        transport = DistributedTransport(5, 2, TaskGroup(rank, 3, tmp_path, "127.0.0.1"))
        stacked = transport.stack(lambda client: torch.tensor([client * 1.5]), torch.zeros(1))
        return list(transport.local_clients), stacked.flatten().tolist()

    expected = [(clients, [0, 1.5, 3, 4.5, 6]) for clients in ([0, 1], [2, 3], [4])]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_task, range(3))) == expected


def test_a_peer_without_the_secret_is_refused_by_both_sides(tmp_path):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    (other_directory / "secret").write_bytes(b"wrong secret")
    (tmp_path / "rendezvous").mkdir()
    (other_directory / "rendezvous").symlink_to(tmp_path / "rendezvous")
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(DistributedTransport, 2, 1, TaskGroup(rank, 2, directory, "127.0.0.1"))
            for rank, directory in enumerate([tmp_path, other_directory])
        ]
        for future in futures:
            with pytest.raises(UserError, match="does not know this run's secret"):
                future.result()
