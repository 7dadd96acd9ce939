import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


def find_missing_requirement():
    """Return the missing programs and privileges as text, which is empty if a cluster can start."""
    missing = [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name)]
    if os.geteuid() != 0:
        missing.append("root")
    return ", ".join(missing)


def find_free_port_range():
    """Return the first of four consecutive free loopback ports."""
    for first_port in range(16_000 + os.getpid() % 1000 * 4, 30_000, 4):
        try:
            for port in range(first_port, first_port + 4):
                socket.create_server(("127.0.0.1", port)).close()
            return first_port
        except OSError:
            continue


@contextmanager
def start_private_cluster(max_array_size, **settings):
    """Start a cluster whose arrays have at most `max_array_size` tasks, and yield its clients' environment.

    `settings` are more variables for mini-slurm.
    """
    directory = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
    script = Path(__file__).with_name("mini-slurm")
    settings |= {"PORT": str(find_free_port_range()), "MAX_ARRAY_SIZE": str(max_array_size)}
    with (directory / "start.log").open("w") as log:
        process = subprocess.run([script, "start", directory], env={**os.environ, **settings}, stdout=log, stderr=log)
    assert process.returncode == 0, (directory / "start.log").read_text()
    try:
        yield {"SLURM_CONF": str(directory / "slurm.conf"), "HOME": str(directory)}
    finally:
        subprocess.run([script, "stop", directory], check=True)
        shutil.rmtree(directory, ignore_errors=True)
