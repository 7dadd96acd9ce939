"""A private slurmdbd, which enforces accounts and QOS limits and lets clusters reach each other."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.helpers import wait_until
from tests.slurm.private_cluster import find_free_port_range


def find_missing_programs():
    """Return the missing programs as text. Debian has them in slurmdbd and mariadb-server-core."""
    return ", ".join(name for name in ("slurmdbd", "mariadbd") if not shutil.which(name))


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _run_daemon(directory, *command, **variables):
    with (directory / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, env={**os.environ, **variables}, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def _create_system_tables(directory, server_options):
    script = "CREATE DATABASE mysql;\nUSE mysql;\n" + Path("/usr/share/mysql/mysql_system_tables.sql").read_text()
    (directory / "data").mkdir()
    subprocess.run(["mariadbd", *server_options, "--bootstrap"], input=script, text=True, check=True)


@contextmanager
def start_accounting_database():
    """Start MariaDB and slurmdbd, and yield the settings for `start_private_cluster`."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurmdbd-", dir="/tmp")))
        key_file = directory / "munge.key"
        munge_socket = directory / "munge.sock"
        subprocess.run(["mungekey", "--create", f"--keyfile={key_file}"], check=True)
        munge_options = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        stack.enter_context(
            _run_daemon(directory, "munged", "--foreground", "--force", f"--socket={munge_socket}", *munge_options)
        )

        database_socket = directory / "mariadb.sock"
        server_options = [
            "--no-defaults",
            "--user=root",
            f"--datadir={directory}/data",
            f"--socket={database_socket}",
            "--skip-networking",
            "--skip-grant-tables",
            "--innodb-log-file-size=8M",
        ]
        _create_system_tables(directory, server_options)
        stack.enter_context(_run_daemon(directory, "mariadbd", *server_options))
        wait_until(lambda: database_socket.exists() and munge_socket.exists(), timeout=60)

        port = find_free_port_range()
        configuration_file = directory / "slurmdbd.conf"
        configuration_file.touch(mode=0o600)
        configuration_file.write_text(
            f"AuthInfo=socket={munge_socket}\nCommunicationParameters=NoInAddrAny\nDbdHost=localhost\nDbdPort={port}\n"
            f"PidFile={directory}/slurmdbd.pid\nStorageType=accounting_storage/mysql\nStorageHost=localhost\n"
        )
        variables = {"SLURM_CONF": str(directory / "slurm.conf"), "MYSQL_UNIX_PORT": str(database_socket)}
        stack.enter_context(_run_daemon(directory, "slurmdbd", "-D", **variables))
        wait_until(lambda: _is_listening(port), timeout=60)
        yield {
            "MUNGE_KEY": str(key_file),
            "EXTRA_CONFIG": (
                "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n"
                f"AccountingStoragePort={port}\nAccountingStoragePass={munge_socket}\n"
                "AccountingStorageEnforce=associations,limits,qos\nAccountingStorageTRES=gres/gpu"
            ),
        }
