"""`ray start --block`, as a process that exits with its parent. Ray's daemons in turn exit with it."""

import os
import signal
from types import SimpleNamespace

from sser_hpc.cluster.machine import exit_with_parent
from sser_hpc.cluster.memory import tune_memory

if __name__ == "__main__":
    exit_with_parent(lambda: os.killpg(0, signal.SIGKILL))
    tune_memory()
    from ray._private.node import Node
    from ray.scripts import scripts

    # With the dashboard off, its server only sends usage reports, and Ray would still wait for it to start.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    # Wherever grpcio is installed, the unused Ray Client server would listen on the fixed port 10001.
    Node.start_ray_client_server = lambda *_, **__: None  # type: ignore[method-assign]

    # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 also makes this command refuse a second node.
    constants = {**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True}
    scripts.ray_constants = SimpleNamespace(**constants)  # type: ignore[assignment]
    scripts.main()
