"""The base class of the sections of a spec or site profile, and the formatting of validation errors."""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sser_hpc.errors import UserError
from sser_hpc.spec.limits import MAX_MAGNITUDE

_MAX_MESSAGE_COUNT = 10
_MAX_DISPLAYED_KEY_LENGTH = 100

T = TypeVar("T")
# A list that also accepts a single value as a one-item list.
OneOrMany = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])]


def _convert_to_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


RegistryName = Annotated[str, BeforeValidator(_convert_to_lower_case)]
# Options whose schema is a registry entry's. They are omitted from a dump while there are none.
EntryOptions = Annotated[
    dict[str, Any], BeforeValidator(lambda value: value or {}), Field(exclude_if=lambda value: not value)
]


def option(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a field with a `default`, a `description` for the reference page, and pydantic `constraints`."""
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    """An immutable group of options that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, values: Any) -> Any:
        """Treat a null section as empty, and make the values of Literal fields case-insensitive."""
        if values is None:
            return {}
        if not isinstance(values, dict):
            return values
        literal_keys = {name for name, field in cls.model_fields.items() if get_origin(field.annotation) is Literal}
        return {key: _convert_to_lower_case(value) if key in literal_keys else value for key, value in values.items()}

    @model_validator(mode="after")
    def _check_magnitudes(self) -> Self:
        for key, value in vars(self).items():
            if isinstance(value, int | float) and abs(value) > MAX_MAGNITUDE:
                raise ValueError(f"the magnitude of `{key}` exceeds {MAX_MAGNITUDE:g}.")
        return self


SectionT = TypeVar("SectionT", bound=Section)


def subsection(section: type[Section], description: str) -> Any:
    """Declare a field that defaults to the defaults of `section`. Validating those would slow every command's start."""
    return option(section.model_construct(), description)


def iterate_options(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key under `section`, starting with `prefix`, and its pydantic field."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, Section):
                yield from iterate_options(annotation, f"{prefix}{name}.")


def describe_unknown_key(key: str, section: type[Section]) -> str:
    """Return an error message for the unknown `key` that suggests the most similar key of `section`."""
    key = key[:_MAX_DISPLAYED_KEY_LENGTH]  # difflib takes quadratic time

    def compute_similarity(known_key: str) -> float:
        pairs = (key, known_key), (key.rpartition(".")[2], known_key.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, actual.lower(), expected).ratio() for actual, expected in pairs)

    closest_key = max(dict(iterate_options(section)), key=compute_similarity, default=None)
    return f"unknown key `{key}`. Did you mean `{closest_key}`?" if closest_key else f"unknown key `{key}`."


def validate_section(section: type[SectionT], values: dict[str, Any], origin: str) -> SectionT:
    """Return `values` as a `section`, or raise a UserError with up to 10 lines that each start with `origin`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        messages: dict[str, str] = {}
        for item in error.errors():
            # Pydantic adds the branch of a union, such as "list[str]", to the location.
            key = ".".join(str(part) for part in item["loc"] if "[" not in str(part) and part != "int")
            if item["type"] == "extra_forbidden":
                message = describe_unknown_key(key, section)
            elif item["type"] == "value_error":
                cause = str(item["ctx"]["error"])
                message = f"{key}: {cause}" if key else cause
            elif item["type"] == "missing":
                message = f"`{key}` is missing."
            elif item["type"] == "too_long":
                message = f"`{key}` has more than {item['ctx']['max_length']:,} items."
            elif item["type"] == "model_type":
                message = f"`{key}` is a section: it takes keys and values, not {item['input']!r:.60}."
            elif item["input"] is None and ":" in key:
                message = f"`{key}` needs a space after its colon."
            else:
                message = f"`{key}`: {item['msg']}, not {item['input']!r:.60}."
            messages.setdefault(key, message)
            if len(messages) == _MAX_MESSAGE_COUNT:
                break
        raise UserError("\n".join(f"{origin}: {message}" for message in messages.values())) from None


def validate_entry_options(
    config: type[Section] | None, values: dict[str, Any], key: str, entry_name: str
) -> dict[str, Any]:
    """Return `values`, the options at `key`, validated by `config`, the schema of the registry entry `entry_name`.

    Defaults are not filled in, so a grid's variant can change the entry without inheriting them.
    """
    if config is None:
        if values:
            raise ValueError(f"`{entry_name}` takes no `{key}`, and `{min(values)}` is given. Set `{key}: null`.")
        return values
    try:
        options = validate_section(config, values, f"options of `{entry_name}`")
    except UserError as error:
        raise ValueError(str(error)) from None
    return options.model_dump(mode="json", exclude_unset=True)
