"""Only workspace/paths.py defines the names of a workspace's files."""

import ast
import re

import pytest

from sser_hpc.workspace import paths
from tests.helpers import ROOT

PACKAGE = ROOT / "sser_hpc"
NAMES = {name: value for name, value in vars(paths).items() if name.isupper()}
# Names with an extension, and the variable parts of the names that functions build.
FILE_NAMES = {value for value in NAMES.values() if "." in value}
NAME_PREFIXES = ("ledger-", "checkpoint-", "checkpoint*", "selection-", "trial-")


def find_literal_names(source):
    """Return the string literals of `source` that name a workspace's file or directory. Sentences may mention one."""
    literals = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and not re.search(r"\s", node.value):
            if any(part in FILE_NAMES or part.startswith(NAME_PREFIXES) for part in node.value.split("/")):
                literals.append(node.value)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and isinstance(node.right, ast.Constant):
            # A plain word such as "model" is a name only where it is joined to a path.
            literals += {node.right.value} & set(NAMES.values()) - FILE_NAMES
    return literals


@pytest.mark.parametrize(
    "source", ['x / "run.json"', 'x.glob("*/plan.json")', 'x / "launches"', 'f"ledger-{index}.json"']
)
def test_the_scan_finds_a_literal_name(source):
    assert find_literal_names(source)


def test_file_names_appear_only_in_paths():
    modules = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    literals = {module: find_literal_names(file.read_text()) for module, file in modules.items()}
    assert {module: names for module, names in literals.items() if names and module != "workspace/paths.py"} == {}
