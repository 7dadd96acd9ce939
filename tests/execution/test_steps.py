import os
from typing import get_args, get_type_hints

import pytest

from sser_hpc.execution.steps.extract import count_gpu_processes
from sser_hpc.execution.steps.registry import STEP_DEFINITIONS
from sser_hpc.planning.plan import Step


def test_every_step_kind_has_a_definition():
    assert set(STEP_DEFINITIONS) == set(get_args(get_type_hints(Step)["kind"]))


@pytest.mark.parametrize(
    ("gpu_description", "core_count", "memory_gb", "expected_count"),
    [
        ("Default, 81559", 4, 16, 4),
        ("Default, 81559", 3, 16, 2),
        ("Default, 81559", 4, 8, 2),
        ("Default, 8192", 4, 16, 2),
        ("Default, [N/A]", 4, 16, 2),
        ("Exclusive_Process, 81559", 4, 16, 2),
    ],
)
def test_two_processes_share_a_gpu_only_if_resources_allow(
    tmp_path, monkeypatch, gpu_description, core_count, memory_gb, expected_count
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpu_description}'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert count_gpu_processes(2, core_count, memory_gb) == expected_count
