"""Imported by every Python subprocess of the tests. It blocks and logs connections to non-loopback hosts."""

import os
import socket
import sys

# Set only inside the namespaces of tests/slurm/separate_hosts.py, which have no route out.
_CLUSTER_HOSTS = os.environ.get("NETWORK_GUARD_ALLOWED_HOSTS", "").split()


def _block_external_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    allowed_hosts = None, "", "localhost", "::1", socket.gethostname(), *_CLUSTER_HOSTS
    if host not in allowed_hosts and not str(host).startswith("127."):
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log_file:  # noqa: PTH123
            log_file.write(f"{sys.argv[0]} tried to reach {host}\n")
        raise PermissionError(f"tests may not reach {host}")


sys.addaudithook(_block_external_hosts)
