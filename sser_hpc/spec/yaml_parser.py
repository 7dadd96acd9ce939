"""Parsing YAML into text values, within the limits of an `InputBudget`."""

import itertools
from typing import Any, ClassVar

import yaml

from sser_hpc.errors import UserError
from sser_hpc.spec.limits import MAX_DEPTH, InputBudget

_MAX_TAGGED_NUMBER_LENGTH = 100  # PyYAML takes quadratic time to convert a base-60 number


class _TextLoader(yaml.SafeLoader):
    """A loader that leaves scalars as text for the schema to convert, so `1e-4` is a number and speaker `03` is not."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        """Stop at MAX_DEPTH. The scanner reads ahead of the parser, and each token costs time for each open bracket."""
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token_class)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def _check_size(node: yaml.Node, depth: int, budget: InputBudget, origin: str) -> None:
    """Add `node` to `budget`, with its aliases expanded. This precedes construction, which expands `<<` keys."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_TAGGED_NUMBER_LENGTH:
            raise UserError(f"{origin}: a number is longer than {_MAX_TAGGED_NUMBER_LENGTH} characters.")
        budget.add_value(len(node.value), origin)
        return
    budget.add_value(0, origin)
    children = itertools.chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
    for child in children:
        _check_size(child, depth + 1, budget, origin)


def parse_yaml(text: str | bytes, origin: str, budget: InputBudget) -> Any:
    """Return the document in `text`, and add its values to `budget`. Error messages start with `origin`."""
    try:
        loader = _TextLoader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_size(node, 0, budget, origin)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{origin}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not valid UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError):  # what PyYAML's constructors raise
        raise UserError(f"{origin}: a value does not match its `!!` tag. Remove the tag.") from None
    except RecursionError:
        raise UserError(f"{origin} nests deeper than {MAX_DEPTH} levels.") from None
