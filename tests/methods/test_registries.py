"""Only a registry knows the names of methods and feature sets."""

import ast
import re
import subprocess
import sys

import pytest

from sser_hpc.features.extractors.registry import EXTRACTORS
from sser_hpc.methods.registry import METHODS
from tests.helpers import ROOT

NAMES = {*METHODS, *EXTRACTORS}
# These also name a stage or a spec section, so they count only beside an operand that holds a method or feature set.
AMBIGUOUS_NAMES = {"extract"}
NAME_OPERAND = re.compile(r"method|\bset\b|feature_set")


def get_literal_names(node):
    """Return the registered names in `node`, if it is a string or a collection of them or a dict with such keys."""
    elements = getattr(node, "elts", None) or getattr(node, "keys", None) or [node]
    return {element.value for element in elements if isinstance(element, ast.Constant)} & NAMES


def find_name_comparisons(source):
    """Return the comparisons, match cases and constant tables of `source` that depend on a registered name."""
    matches = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            names = set().union(*map(get_literal_names, [node.left, *node.comparators]))
            is_match = names - AMBIGUOUS_NAMES or (names and NAME_OPERAND.search(ast.unparse(node)))
        elif isinstance(node, ast.MatchValue):
            is_match = get_literal_names(node.value) - AMBIGUOUS_NAMES
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            # A table whose entries are all names. A list of spec sections has others, such as `network`.
            entries = getattr(node.value, "elts", None) or getattr(node.value, "keys", None) or []
            is_match = len(entries) > 1 and len(get_literal_names(node.value)) == len(entries)
        else:
            continue
        if is_match:
            matches.append(ast.unparse(node))
    return matches


@pytest.mark.parametrize(
    "source",
    [
        "spec.method == 'extract'",
        "name in ('hda', 'federated')",
        "features['set'] != 'encoder'",
        "LOSSES = {'dan': f, 'dsan': g}",
        "match name:\n    case 'tca': pass",
    ],
)
def test_the_scan_finds_a_name_comparison(source):
    assert find_name_comparisons(source)


def test_no_code_outside_a_registry_compares_a_name():
    files = [file for file in (ROOT / "sser_hpc").rglob("*.py") if file.name != "registry.py"]
    comparisons = {str(file.relative_to(ROOT)): find_name_comparisons(file.read_text()) for file in files}
    assert {path: matches for path, matches in comparisons.items() if matches} == {}


def test_the_registries_import_no_numerical_library():
    script = "import sys, sser_hpc.spec.schema, sser_hpc.corpora.readers.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"numpy", "torch", "scipy", "ray"} & set(modules)
