import subprocess
import sys

import pytest

from benchmarks.sizes.__main__ import Workspace, build_command, load_rows
from benchmarks.sizes.inputs import Inputs
from sser_hpc.spec.loader import load_spec
from tests.helpers import ROOT


def test_a_row_requires_only_earlier_launches():
    earlier_launches = set()
    for row in load_rows().values():
        assert set(row.required_rows.split()) <= earlier_launches, row.name
        if row.is_launch:
            earlier_launches.add(row.name)


@pytest.mark.slow
def test_every_launch_row_is_a_valid_spec(tmp_path):
    workspace = Workspace(Inputs(tmp_path, scale=1, seed=0), "cli")
    rows = [row for row in load_rows().values() if row.is_launch]
    assert rows
    for row in rows:
        _, _, spec_file, *arguments = build_command(row, workspace).arguments
        overrides = [argument for argument in arguments if not argument.startswith("--")]
        assert load_spec(ROOT / spec_file, overrides).name == row.name


@pytest.mark.slow
def test_the_command_prints_the_selected_rows():
    command = [sys.executable, "-m", "benchmarks.sizes", "plan-*"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    [row] = output.splitlines()[2:]
    assert row.startswith("| `plan-msp-podcast` | 2,000, 20,000 rows | ")
