"""This host's IPv4 addresses, as other hosts reach them."""

import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

from sser_hpc.errors import UserError

LOOPBACK_ADDRESS = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. It is not resolved."""
    return host == "localhost" or host.startswith("127.")


def get_interface_address(interface: str) -> str:
    """Return the address of `interface`. Raises UserError if it has none."""
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)  # so that an interface's first address is kept
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        raise UserError(
            f"The site's interface `{interface}` has no IPv4 address on {socket.gethostname()}. "
            f"These have one: {', '.join(sorted(addresses))}."
        )
    return addresses[interface]


def find_source_address(destinations: Iterable[str]) -> str | None:
    """Return this host's address on its route to the first of `destinations` that has a route other than loopback."""
    for destination in destinations:
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((destination, 1))  # on a UDP socket, this selects the route and sends nothing
            address = probe.getsockname()[0]
            if not is_loopback(address):
                return address
    return None
