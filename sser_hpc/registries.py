"""Entry points and lazy functions for the registries of methods, feature extractors and corpus readers."""

import difflib
import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sser_hpc.errors import UserError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")
_FROZEN_METADATA_DIRECTORY = "sser_hpc_frozen_{group}_{name}-0.dist-info"
_loaded_entries: dict[tuple[str, str], tuple["EntryPoint", Any]] = {}  # by group and name


@dataclass(frozen=True)
class LazyFunction:
    """The function `name` of `module`, which is imported on the first call."""

    module: str
    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*arguments, **keywords)


def _load_entry_point(group: str, name: str) -> tuple["EntryPoint", Any] | None:
    """Return the first entry point `name` of `group` on sys.path, and its object. A job's frozen copy comes first."""
    if (group, name) not in _loaded_entries:
        from importlib.metadata import entry_points

        entry_point = next((entry for entry in entry_points(group=group) if entry.name.lower() == name), None)
        if entry_point is None:
            return None
        try:
            _loaded_entries[group, name] = entry_point, entry_point.load()
        except Exception as error:  # importing another package can raise anything
            raise UserError(
                f"The entry point `{name} = {entry_point.value}` of `{group}` cannot be loaded: "
                f"{type(error).__name__}: {error}"
            ) from None
    return _loaded_entries[group, name]


def find_entry(registry: Mapping[str, T], group: str, entry_type: type[T], name: str) -> T | None:
    """Return `registry[name]`, or else the `entry_type` that the entry point `name` of `group` names, or else None."""
    if name in registry:
        return registry[name]
    loaded = _load_entry_point(group, name)
    if loaded is None:
        return None
    entry_point, entry = loaded
    if not isinstance(entry, entry_type):
        raise UserError(
            f"The entry point `{name} = {entry_point.value}` of `{group}` must be a {entry_type.__name__}, "
            f"not a {type(entry).__name__}."
        )
    return entry


def describe_unknown_name(kind: str, name: str, known_names: Iterable[str], group: str) -> str:
    """Return the error message for a `kind` of entry whose `name` is in neither `known_names` nor `group`."""
    known_names = list(known_names)
    close_names = difflib.get_close_matches(name, known_names, 1)
    suggestion = f" Did you mean `{close_names[0]}`?" if close_names else ""
    return (
        f"unknown {kind} `{name}`.{suggestion} Give one of {', '.join(known_names)}, "
        f"or install the package that adds it to the entry point group `{group}`."
    )


@dataclass(frozen=True)
class ExternalEntry:
    """A registry entry that comes from another package."""

    group: str
    name: str
    reference: str  # package.module:attribute

    def create_metadata_files(self) -> dict[str, bytes]:
        """Return a dist-info directory's files, by path, so that jobs find this entry point in their frozen code."""
        directory = _FROZEN_METADATA_DIRECTORY.format(group=self.group, name=self.name.encode().hex())
        return {
            f"{directory}/METADATA": f"Name: {directory.partition('-')[0]}\nVersion: 0\n".encode(),
            f"{directory}/entry_points.txt": f"[{self.group}]\n{self.name} = {self.reference}\n".encode(),
        }


def find_external_entry(registry: Mapping[str, Any], group: str, name: str) -> ExternalEntry | None:
    """Return the entry point `name` of `group`, or None if there is none or `name` is built into `registry`."""
    loaded = None if name in registry else _load_entry_point(group, name)
    return ExternalEntry(group, name, loaded[0].value) if loaded else None
