import os

import numpy  # noqa: F401  # as after a local launch's extraction stage
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from sser_hpc.execution.worker import set_thread_count


@pytest.mark.parametrize(("earlier_count", "thread_count"), [(1, 2), (2, 1)])
def test_a_stage_does_not_inherit_the_blas_threads_of_an_earlier_stage(monkeypatch, earlier_count, thread_count):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with threadpool_limits(earlier_count, user_api="blas"):
        set_thread_count(thread_count)
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {thread_count}
