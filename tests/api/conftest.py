import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest


def read_process_state():
    umask = os.umask(0o022)
    os.umask(umask)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return umask, handlers, dict(os.environ), list(logging.getLogger().handlers)


@pytest.fixture(params=["main thread", "other thread"])
def call(request, call_in_thread, call_checked):
    return call_checked if request.param == "main thread" else call_in_thread


@pytest.fixture
def call_checked(capfd):
    """Call a function under a permissive umask, and assert that it prints nothing and changes no process state."""

    def call_checked(function, *arguments, **options):
        capfd.readouterr()
        state_before = read_process_state()
        try:
            return function(*arguments, **options)
        finally:
            assert read_process_state() == state_before
            assert capfd.readouterr() == ("", "")

    original_umask = os.umask(0o002)
    yield call_checked
    os.umask(original_umask)


@pytest.fixture
def call_in_thread(call_checked):
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments, **options: call_checked(
            lambda: pool.submit(function, *arguments, **options).result()
        )
