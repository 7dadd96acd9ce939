"""Generate spec.md from the schema: `python docs/spec_reference.py`."""

import json
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from sser_hpc.spec.resources import SiteConfig
from sser_hpc.spec.schema import Spec
from sser_hpc.spec.search import CorpusPair, SearchRange
from sser_hpc.spec.section import Section, iterate_options

PAGE_FILE = Path(__file__).with_name("spec.md")
_TYPE_NAMES = {
    int: "integer",
    float: "number",
    str: "text",
    bool: "true or false",
    NoneType: "null",
    Any: "value",
    SearchRange: "range",
    CorpusPair: "pair",
}
_BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_HEADER = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]


def _format_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is None:
        return _TYPE_NAMES.get(annotation) or annotation.__name__.lower()
    if origin is Literal:
        return ", ".join(f"`{argument}`" for argument in arguments)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin in (list, dict):
        return f"{'list' if origin is list else 'mapping'} of {_format_type(arguments[-1])}"
    return " or ".join(map(_format_type, arguments))


def _is_section(annotation: Any) -> bool:
    return any(
        isinstance(argument, type) and issubclass(argument, Section) for argument in (annotation, *get_args(annotation))
    )


def _format_row(key: str, field: Any) -> str:
    bounds = [
        f"{symbol} {getattr(constraint, name):,}"
        for constraint in field.metadata
        for name, symbol in _BOUND_SYMBOLS.items()
        if hasattr(constraint, name)
    ]
    default = "" if field.is_required() or isinstance(field.default, Section) else f"`{json.dumps(field.default)}`"
    is_required_section = _is_section(field.annotation) and not get_origin(field.annotation)
    type_name = "section" if is_required_section else _format_type(field.annotation)
    return f"| `{key}` | {', '.join([type_name, *bounds])} | {default} | {field.description} |"


def _format_table(section: type[Section], prefix: str = "") -> list[str]:
    """Return the table of `section`, whose keys start with `prefix`. Keys in list items have a separate table."""
    fields = dict(iterate_options(section, prefix))
    container_prefixes = tuple(
        f"{key}." for key, field in fields.items() if get_origin(field.annotation) in (list, dict)
    )
    return [
        *_HEADER,
        *(_format_row(key, field) for key, field in fields.items() if not key.startswith(container_prefixes)),
        "",
    ]


def render_page() -> str:
    """Return the Markdown text of spec.md."""
    sections = {name: field for name, field in Spec.model_fields.items() if _is_section(field.annotation)}
    lines = ["# Spec reference", "", "`python docs/spec_reference.py` writes this page from the schema.", "", *_HEADER]
    lines += [*(_format_row(name, field) for name, field in Spec.model_fields.items() if name not in sections), ""]
    for name, field in sections.items():
        section = (get_args(field.annotation) or [field.annotation])[0]
        lines += [f"## {name}", "", str(field.description), "", *_format_table(section, f"{name}.")]
    lines += ["## A range in sweep.space", "", "A plain list stands for `choices`.", "", *_format_table(SearchRange)]
    lines += [
        "## A pair in grid.pairs",
        "",
        *_format_table(CorpusPair),
        "## Site profile",
        "",
        *_format_table(SiteConfig),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE_FILE.write_text(render_page(), encoding="utf-8")
