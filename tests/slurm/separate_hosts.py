"""A private cluster whose login host and three nodes each have their own network, UTS, PID, IPC and mount namespaces.

    host   eth0 (SLURM)  ib0          its name resolves, on itself, to
    login  10.77.0.254   10.78.0.254  eth0
    n1     10.77.0.1     10.78.0.1    127.0.1.1, as Debian's installer sets it
    n2     10.77.0.2     10.78.0.2    127.0.1.1
    n3     10.77.0.3     10.78.0.3    10.79.0.3, on an interface that no other host reaches

The login host's eth0 and ib0 are the bridges. There is no DNS and no route out, and nothing changes outside the
namespaces. Each host has its own /tmp and /dev/shm, and sees only the shared directories in this machine's /tmp.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.helpers import ROOT
from tests.slurm.private_cluster import find_missing_requirement

SUBNETS = {"eth0": "10.77.0", "ib0": "10.78.0"}
_HOST_NUMBERS = {"login": 254, "n1": 1, "n2": 2, "n3": 3}
_NODES = ("n1", "n2", "n3")
_UNREACHABLE_ADDRESS = "10.79.0.3"
_NAMESPACE_OPTIONS = ("--net", "--uts", "--pid", "--ipc", "--mount")
_UNSHARE_COMMAND = ("unshare", *_NAMESPACE_OPTIONS, "--fork", "--kill-child", "--mount-proc")
# Process 1 of a host. It exits when its stdin closes, even if the tests are killed, and the kernel then ends the rest.
_INIT_SCRIPT = """
hostname "$1"
mount --bind "$2/$1.hosts" /etc/hosts
mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mount -t tmpfs tmpfs /dev/shm
local_tmp=$(mktemp -d -p /dev/shm)
chmod 1777 "$local_tmp"
for path in "${@:3}"; do
  mkdir -p "$local_tmp/${path#/tmp/}"
  mount --rbind "$path" "$local_tmp/${path#/tmp/}"
done
mount --rbind "$local_tmp" /tmp
ip link set lo up
echo ready
read -r _
"""


def get_address(host, interface="eth0"):
    return f"{SUBNETS[interface]}.{_HOST_NUMBERS[host]}"


def find_missing_namespace_requirement():
    """Return what the separate hosts need and this machine lacks as text, which is empty if they can start."""
    missing = find_missing_requirement() or ", ".join(
        name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)
    )
    if missing:
        return missing
    script = "ip link add name br0 type bridge && ip link add name v0 type veth peer name v1"
    process = subprocess.run([*_UNSHARE_COMMAND, "sh", "-c", script], capture_output=True, text=True)
    return f"namespaces, bridges and veth ({process.stderr.strip()})" if process.returncode else ""


def _run_command(environment, *command):
    process = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_on_host(cluster, host, *command):
    """Run `command` on `host` of `cluster`, assert that it succeeds, and return its output."""
    return _run_command(cluster, Path(cluster["HOSTS_DIRECTORY"], host), *command)


@contextmanager
def cut_link(cluster, node, interface):
    """Detach `interface` of `node` from its bridge within the block. Packets are dropped, and no socket is closed."""
    run_on_host(cluster, "login", "ip", "link", "set", f"{node}-{interface}", "nomaster")
    try:
        yield
    finally:
        run_on_host(cluster, "login", "ip", "link", "set", f"{node}-{interface}", "master", interface)


def _format_hosts_file(host):
    addresses = {name: get_address(name) for name in _HOST_NUMBERS} | {"n3": _UNREACHABLE_ADDRESS}
    if host in ("n1", "n2"):
        addresses[host] = "127.0.1.1"
    return "127.0.0.1 localhost\n" + "".join(f"{address} {name}\n" for name, address in addresses.items())


def _list_shared_paths(shared_directories):
    """Return those of `shared_directories`, the project and Python's directories that a host's own /tmp would hide."""
    candidates = map(Path, [*shared_directories, ROOT, sys.prefix, sys.base_prefix, *sys.path])
    paths = {path for candidate in candidates for path in (candidate, candidate.resolve())}
    return sorted(path for path in paths if Path("/tmp") in path.parents and path.is_dir())


@contextmanager
def _start_host(host, directory, shared_paths):
    """Create the namespaces of `host`, and `directory`/`host`, which runs a command in them. Yield their init's pid."""
    (directory / f"{host}.hosts").write_text(_format_hosts_file(host))
    command = [*_UNSHARE_COMMAND, "bash", "-euc", _INIT_SCRIPT, "init", host, directory, *shared_paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n", f"the namespaces of {host} could not be set up"
        [init] = psutil.Process(process.pid).children()
        addresses = [get_address(name, interface) for name in _HOST_NUMBERS for interface in SUBNETS]
        # The guard allows these addresses only to processes inside the namespaces.
        allowed_hosts = " ".join([*_HOST_NUMBERS, *addresses, _UNREACHABLE_ADDRESS])
        enter_command = shlex.join(["nsenter", f"--target={init.pid}", *_NAMESPACE_OPTIONS])
        (directory / host).write_text(
            f'#!/bin/sh\nexec {enter_command} env --chdir="$PWD" NETWORK_GUARD_ALLOWED_HOSTS="{allowed_hosts}" "$@"\n'
        )
        (directory / host).chmod(0o755)
        yield init.pid


def _connect_hosts(cluster, init_pids):
    def run_ip(host, *commands):
        run_on_host(cluster, host, "sh", "-ec", "\n".join(f"ip {command}" for command in commands))

    def assign_address(host, interface, address):
        run_ip(host, f"address add {address}/24 dev {interface}", f"link set {interface} up")

    run_ip("n3", "link add name mgmt0 type bridge")  # first, so that it is also n3's first interface
    assign_address("n3", "mgmt0", _UNREACHABLE_ADDRESS)
    for interface in SUBNETS:
        run_ip("login", f"link add name {interface} address 02:00:00:00:00:01 type bridge")
        assign_address("login", interface, get_address("login", interface))
        for node in _NODES:
            # Only this machine's PID namespace has the pids of both ends.
            port = f"{node}-{interface}"
            enter_login = "nsenter", f"--target={init_pids['login']}", "--net"
            add_link = f"ip link add name {port} type veth peer name {interface} netns {init_pids[node]}"
            subprocess.run([*enter_login, *add_link.split()], check=True)
            run_ip("login", f"link set {port} master {interface} up")
            assign_address(node, interface, get_address(node, interface))


@contextmanager
def start_separate_hosts(*shared_directories):
    """Start the cluster, with `shared_directories` on every host, and yield its clients' environment."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        (directory / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        cluster = {name: str(directory) for name in ("HOME", "HOSTS_DIRECTORY")}
        cluster["SLURM_CONF"] = str(directory / "slurm.conf")
        shared_paths = _list_shared_paths([directory, *shared_directories])
        init_pids = {host: stack.enter_context(_start_host(host, directory, shared_paths)) for host in _HOST_NUMBERS}
        _connect_hosts(cluster, init_pids)
        settings = {"CONTROLLER_ADDRESS": get_address("login"), "NODE_ADDRESSES": f"n1 n2 {get_address('n3')}"}
        _run_command(cluster | settings, Path(__file__).with_name("mini-slurm"), "start", directory)
        yield cluster
