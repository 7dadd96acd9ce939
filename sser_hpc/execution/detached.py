"""Calling a function in a new interpreter that may outlive the caller.

The Python API launches and cancels this way. The umask, signal handlers, environment, logging configuration and
per-process caches that those operations involve are then never the caller's.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from sser_hpc.errors import UserError

Reply = Callable[[Any], None]
# The caller's sys.path comes first, so that the same copy of this package and the same plug-ins are imported.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve_call; serve_call(int(sys.argv[1]))"


def call_detached(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(reply, *arguments)` in a new session, and return the first value that it passes to `reply`.

    The function continues after its reply. If it makes none, its return value is returned. A UserError or OSError
    before the reply is raised here.
    """
    connection, child_connection = multiprocessing.Pipe()
    with connection, tempfile.TemporaryFile() as output_file:
        with child_connection:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(child_connection.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # reaps the process
        try:
            connection.send((function, arguments))
            value = connection.recv()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            raise
        except (EOFError, ConnectionError):
            exit_status = process.wait()
            output_file.seek(0)
            output = output_file.read().decode(errors="replace")
            raise RuntimeError(f"The launcher process exited with status {exit_status}:\n{output}") from None
    if isinstance(value, Exception):
        raise value
    return value


def serve_call(file_descriptor: int) -> None:
    """Run the call that `call_detached` sends through `file_descriptor`."""
    os.umask(0o077)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may ignore SIGINT, which is inherited
    connection = Connection(file_descriptor)
    function, arguments = connection.recv()

    def reply(value: Any) -> None:
        if not connection.closed:
            with connection, suppress(ConnectionError):  # the caller may have exited
                connection.send(value)

    try:
        reply(function(reply, *arguments))
    except (UserError, OSError) as error:
        if connection.closed:
            raise
        reply(error)
