"""The GPU check. Only the test with the `cuda` marker has a real GPU."""

import re

import pytest
import torch

from sser_hpc.errors import NonRetryableError, UserError
from sser_hpc.execution.diagnostics import check_gpu
from sser_hpc.training import gpu_check
from sser_hpc.training.cuda_wheels import WHEELS, GpuDescription, describe_remedy
from sser_hpc.training.devices import choose_device

CU130_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
NO_KERNEL_MESSAGE = "CUDA error: no kernel image is available for execution on the device\nSearch for it."


@pytest.fixture
def x86_host(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


@pytest.fixture
def install_failing_gpu(monkeypatch, x86_host):
    """Return a function that makes torch 2.14.1 for CUDA 13.0 find one GPU, on which a kernel raises `error`."""

    def install(name, capability, error):
        def raise_error(*_, **__):
            raise error

        monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "ones", raise_error)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CU130_ARCHITECTURES)
        gpu_check.check_kernels.cache_clear()

    return install


@pytest.mark.parametrize("check", [check_gpu, lambda: choose_device(1)], ids=["doctor", "run"])
def test_a_v100_is_refused_with_the_wheel_to_install(install_failing_gpu, check):
    install_failing_gpu("Tesla V100", (7, 0), RuntimeError(NO_KERNEL_MESSAGE))
    with pytest.raises(UserError, match=r"no kernels for Tesla V100 .*'torch==2\.14\.\*' torchaudio .*/cu126$") as info:
        check()
    assert not isinstance(info.value, NonRetryableError)


def test_a_fault_on_a_supported_gpu_names_no_wheel(install_failing_gpu):
    install_failing_gpu("A100", (8, 0), RuntimeError("CUDA error: uncorrectable ECC error encountered\nmore"))
    with pytest.raises(UserError, match=r"cannot run a kernel on A100 .*ECC error encountered$"):
        choose_device(1)


def test_an_allocation_failure_keeps_its_type(install_failing_gpu):
    install_failing_gpu("A100", (8, 0), torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(torch.OutOfMemoryError):
        choose_device(1)


def test_an_old_driver_is_reported_with_a_wheel_that_runs_on_it(monkeypatch, tmp_path, x86_host):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 8.0, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"A100-SXM4-40GB .* driver 535\. Install the cu126 wheel"):
        check_gpu()


@pytest.mark.parametrize(
    ("capability", "driver_version", "torch_version", "cuda_version", "expected_pattern"),
    [
        ((6, 1), None, "2.13.0", "13.0", r"==2\.13\.\*.*cu126$"),
        ((7, 0), 580, "2.16.0", "13.2", r"==2\.14\.\*.*cu126$"),
        ((12, 0), None, "2.14.1+cu126", "12.6", "cu130$"),
        ((8, 9), 590, "2.14.1+cpu", None, "cu130$"),
        ((10, 0), 570, "2.14.1", "13.0", "needs NVIDIA driver 580"),
        ((9, 0), 580, "2.14.1", "13.0", "check the driver"),
        ((3, 7), 470, "2.14.1", "13.0", "Request another GPU"),
    ],
)
def test_the_remedy_suits_the_gpu_and_driver(
    x86_host, capability, driver_version, torch_version, cuda_version, expected_pattern
):
    remedy = describe_remedy(GpuDescription("GPU", capability, driver_version), torch_version, cuda_version)
    assert re.search(expected_pattern, remedy), remedy


def test_the_wheels_match_the_table_in_torch():
    expected = {f"cu{cuda.replace('.', '')}": hosts for cuda, hosts in torch.cuda.PYTORCH_RELEASES_CODE_CC.items()}
    actual = {wheel.tag: {host: set(numbers) for host, numbers in wheel.architectures.items()} for wheel in WHEELS}
    shared_tags = expected.keys() & actual.keys()  # a later torch lists other builds
    assert shared_tags
    assert {tag: actual[tag] for tag in shared_tags} == {tag: expected[tag] for tag in shared_tags}


def test_a_wrong_kernel_result_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CU130_ARCHITECTURES)
    gpu_check.check_libraries(torch.device("cpu"))
    monkeypatch.setattr(torch.fft, "rfft", lambda values: values * 0j)
    with pytest.raises(UserError, match=r"returned 0\.0, not 16"):
        gpu_check.check_libraries(torch.device("cpu"))


@pytest.mark.cuda
def test_kernels_run_on_a_real_gpu():
    assert f"test kernels ran on {torch.cuda.get_device_name(0)}" in check_gpu(is_required=True)
