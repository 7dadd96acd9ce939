"""Digests of Python source that ignore comments, docstrings and layout, and the static import closure of modules."""

import ast
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from sser_hpc.errors import UserError
from sser_hpc.files import compute_key, expand_path, hash_file, write_bytes

Sources = Mapping[str, bytes]  # file contents by POSIX path relative to an import root, such as `sser_hpc/files.py`
_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class SourceSummary:
    """A file's digest and imports: `module` for `import module`, and `module:name` for `from module import name`."""

    digest: str
    module_imports: list[str]
    function_imports: list[str]


@dataclass(frozen=True)
class ImportClosure:
    """The source files and external packages that some entry modules import, directly or indirectly."""

    digests: dict[str, str]  # by path in `Sources`
    external_packages: set[str]  # top-level names that are imported and not in `Sources`


def _serialize_node(node: Any) -> Any:
    """Convert a syntax tree to JSON values that are equal on Python 3.11 and 3.12, which `ast.dump` is not."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node if not _is_metadata(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some 3.12 releases add empty strings to format specifications
        parts = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return ["JoinedStr", *map(_serialize_node, parts)]
    if isinstance(node, ast.AST):
        # Fields that a later Python adds, such as `type_params`, are empty in code that does not use them.
        fields = {name: _serialize_node(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]
    return node


def _is_metadata(node: Any) -> bool:
    """Match a docstring, or an assignment to `__version__`: a release that changes no code keeps every key."""
    if isinstance(node, ast.Assign):
        return [getattr(target, "id", None) for target in node.targets] == ["__version__"]
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _iter_imports(node: ast.AST, in_function: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each import that can execute, and whether it is inside a function."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, in_function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((f"{'.' * node.level}{node.module or ''}:{alias.name}", in_function) for alias in node.names)
    elif not isinstance(node, ast.expr):
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            children = node.orelse
        for child in children:
            yield from _iter_imports(child, in_function or isinstance(node, _FUNCTION_NODES))


def _parse_source(content: bytes) -> SourceSummary:
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):
        return SourceSummary(hash_bytes(content), [], [])
    imports = sorted(set(_iter_imports(tree)))
    return SourceSummary(
        compute_key(_serialize_node(tree)),
        module_imports=[name for name, in_function in imports if not in_function],
        function_imports=[name for name, in_function in imports if in_function],
    )


def hash_bytes(content: bytes) -> str:
    """Return a truncated SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:32]


@cache
def _get_memo_directory() -> Path:
    """Return the directory of stored summaries. Its name is this file's hash, since this code determines them."""
    user_cache = expand_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return user_cache / "sser_hpc" / "source-summaries" / hash_file(__file__)


@cache
def summarize_source(content: bytes) -> SourceSummary:
    """Parse `content`, or read the summary that an earlier process stored. The memo may be absent or read-only."""
    memo_file = _get_memo_directory() / f"{hash_bytes(content)}.json"
    with suppress(OSError, ValueError, TypeError):
        return SourceSummary(**json.loads(memo_file.read_bytes()))
    summary = _parse_source(content)
    if memo_file.is_absolute():  # false for a user with no home directory
        with suppress(OSError):
            memo_file.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(memo_file, json.dumps(asdict(summary)).encode(), flush=False)
    return summary


def hash_source(path: str, content: bytes) -> str:
    """Hash `content` by its syntax tree if `path` is a Python file, and otherwise by its bytes."""
    return summarize_source(content).digest if path.endswith(".py") else hash_bytes(content)


def find_module_path(sources: Sources, module: str) -> str | None:
    """Return the path of `module` in `sources`, or None if it is absent."""
    stem = module.replace(".", "/")
    for path in f"{stem}/__init__.py", f"{stem}.py":
        if path in sources:
            return path
    return None


def require_module_path(sources: Sources, module: str) -> str:
    """Return the path of `module` in `sources`. Raises UserError if it is absent."""
    if path := find_module_path(sources, module):
        return path
    raise UserError(f"Cannot compute a cache key: the module `{module}` does not exist.")


def _resolve_import(sources: Sources, importer_path: str, statement: str) -> str:
    """Return the absolute name of the module that `statement`, an import of a `SourceSummary`, refers to."""
    module, _, name = statement.partition(":")
    if module.startswith("."):
        with suppress(ImportError):  # a relative import beyond the top-level package fails when it executes
            module = resolve_name(module, importer_path.rpartition("/")[0].replace("/", "."))
    return f"{module}.{name}" if name and find_module_path(sources, f"{module}.{name}") else module


def compute_import_closure(
    sources: Sources, entry_modules: Iterable[str], skipped_imports: Collection[tuple[str, str]] = ()
) -> ImportClosure:
    """Follow the imports of `entry_modules` through `sources`, function-level ones included.

    `skipped_imports` holds (importer, imported) pairs that are not followed. Any other importer still adds the module.
    A parent package contributes only its module-level imports, unless it is itself imported.
    """
    skipped_paths = {
        (require_module_path(sources, importer), require_module_path(sources, imported))
        for importer, imported in skipped_imports
    }
    internal_packages = {path.partition("/")[0].removesuffix(".py") for path in sources}
    pending = [(require_module_path(sources, module), True) for module in entry_modules]
    visited: set[tuple[str, bool]] = set()
    closure = ImportClosure({}, set())
    while pending:
        path, is_imported = pending.pop()
        if (path, is_imported) in visited:
            continue
        visited.add((path, is_imported))
        summary = summarize_source(sources[path])
        closure.digests[path] = summary.digest
        parts = path.split("/")
        parents = ("/".join([*parts[:depth], "__init__.py"]) for depth in range(1, len(parts)))
        pending += [(parent, False) for parent in parents if parent in sources]
        for statement in summary.module_imports + (summary.function_imports if is_imported else []):
            module = _resolve_import(sources, path, statement)
            package = module.partition(".")[0]
            if imported_path := find_module_path(sources, module):
                if (path, imported_path) not in skipped_paths:
                    pending.append((imported_path, True))
            elif package == __package__:
                raise UserError(f"Cannot compute a cache key: {path} imports `{module}`, which does not exist.")
            elif package and package not in internal_packages:
                closure.external_packages.add(package)
    return closure
