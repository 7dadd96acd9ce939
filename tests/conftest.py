import gc
import os

import pytest
from hypothesis import settings

from tests.helpers import ROOT
from tests.slurm.private_cluster import find_missing_requirement, start_private_cluster
from tests.slurm.separate_hosts import find_missing_namespace_requirement, start_separate_hosts

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import onnxruntime themselves
for name in list(os.environ):
    if name.startswith(("SSER_HPC_", "SLURM_", "SBATCH_")):
        del os.environ[name]
# Tests run concurrently, and a run with two threads is very slow when one of them competes for a core.
os.environ["SLURM_CPUS_PER_TASK"] = "1"
# librosa takes half a minute to compile, so the tests that call it share the xdist group `librosa`.
# Workers that compile librosa's functions at once corrupt a shared cache, and loading it then crashes them.
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".pytest_cache" / "numba" / os.environ.get("PYTEST_XDIST_WORKER", "main"))
# A forked child that collected an earlier test's gloo group would wait forever for that group's threads.
os.register_at_fork(after_in_child=gc.freeze)


@pytest.fixture(scope="session", autouse=True)
def network_guard(tmp_path_factory):
    """Load tests/guard in every Python subprocess, and fail if it blocked a connection."""
    log_file = tmp_path_factory.mktemp("guard") / "blocked-connections"
    search_path = filter(None, [str(ROOT / "tests" / "guard"), os.environ.get("PYTHONPATH")])
    os.environ.update(PYTHONPATH=os.pathsep.join(search_path), NETWORK_GUARD_LOG=str(log_file))
    yield
    assert not log_file.exists(), log_file.read_text()


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    """Keep the records of launched plug-ins out of the user's home directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    from sser_hpc.training.devices import choose_device

    return choose_device(gpus=request.param == "cuda").type


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("cuda") or item.get_closest_marker("namespaces")
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def cluster():
    """The environment for a private cluster whose arrays have at most four tasks."""
    if missing := find_missing_requirement():
        pytest.skip(f"a private SLURM cluster needs {missing}")
    with start_private_cluster(max_array_size=4) as environment:
        yield environment


@pytest.fixture(scope="module")
def separate_hosts(tmp_path_factory):
    """The environment for a private cluster whose nodes are separate hosts. Its tests have the marker `namespaces`."""
    if missing := find_missing_namespace_requirement():
        pytest.skip(f"separate hosts need {missing}")
    with start_separate_hosts(tmp_path_factory.getbasetemp()) as environment:
        yield environment
