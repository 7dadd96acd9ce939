"""A sweep's seeded sequence of distinct random parameter sets. It depends on the spec alone, never on a result."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sser_hpc.errors import UserError
from sser_hpc.files import compute_key
from sser_hpc.spec.expansion import resolve_search_space
from sser_hpc.spec.limits import MAX_INVALID_PARAMETER_SETS
from sser_hpc.spec.loader import apply_overrides
from sser_hpc.spec.schema import Spec
from sser_hpc.spec.search import SearchRange

_MAX_CONSECUTIVE_INVALID = 2000
_MAX_CONSECUTIVE_DUPLICATES = 1000


def _count_values(search_range: SearchRange) -> float:
    if search_range.choices is not None:
        return len({compute_key(choice) for choice in search_range.choices})
    if isinstance(search_range.low, int) and isinstance(search_range.high, int):
        return search_range.high - search_range.low + 1
    return math.inf


def _draw_value(search_range: SearchRange, rng: random.Random) -> Any:
    if search_range.choices is not None:
        return rng.choice(search_range.choices)
    assert search_range.low is not None
    assert search_range.high is not None
    is_integer = isinstance(search_range.low, int)
    margin = 0.5 if is_integer else 0  # so that rounding gives each bound a full unit interval
    low, high = search_range.low - margin, search_range.high + margin
    value = math.exp(rng.uniform(math.log(low), math.log(high))) if search_range.log else rng.uniform(low, high)
    return min(max(round(value) if is_integer else value, search_range.low), search_range.high)


def _count_combinations(space: Mapping[str, SearchRange]) -> float:
    return math.prod(_count_values(search_range) for search_range in space.values())


def _list_values(search_range: SearchRange) -> Sequence[Any]:
    if search_range.choices is not None:
        return list({compute_key(choice): choice for choice in search_range.choices}.values())
    assert isinstance(search_range.low, int)
    assert isinstance(search_range.high, int)
    return range(search_range.low, search_range.high + 1)


def _draw_distinct_sets(space: Mapping[str, SearchRange], rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yield each parameter set of `space` once. When draws keep repeating, the remaining sets are enumerated."""
    combination_count = _count_combinations(space)
    seen_keys: set[str] = set()
    duplicate_count = 0
    while duplicate_count < _MAX_CONSECUTIVE_DUPLICATES:
        if len(seen_keys) == combination_count:
            return
        params = {key: _draw_value(search_range, rng) for key, search_range in space.items()}
        params_key = compute_key(params)
        if params_key in seen_keys:
            duplicate_count += 1
            continue
        duplicate_count = 0
        seen_keys.add(params_key)
        yield params
    if combination_count == math.inf:
        raise UserError(f"sweep.space: its ranges gave only {len(seen_keys):,} distinct parameter sets. Widen them.")
    for values in itertools.product(*map(_list_values, space.values())):
        params = dict(zip(space, values, strict=True))
        if compute_key(params) not in seen_keys:
            yield params


def generate_parameter_sets(spec: Spec, *, max_invalid_count: float = math.inf) -> Iterator[dict[str, Any]]:
    """Yield distinct parameter sets that are valid overrides of `spec`, until the search space is exhausted.

    Values that are each valid may be invalid together, such as a width that the head count does not divide. Such sets
    are skipped. Raises UserError after more than `max_invalid_count` of them.
    """
    space = dict(sorted(resolve_search_space(spec).items()))
    max_consecutive_count = min(_count_combinations(space), _MAX_CONSECUTIVE_INVALID)
    invalid_count = 0
    consecutive_count = 0
    for params in _draw_distinct_sets(space, random.Random(spec.seed)):
        try:
            apply_overrides(spec, params, "sweep.space")
        except UserError as error:
            invalid_count += 1
            consecutive_count += 1
            if consecutive_count == max_consecutive_count:
                raise
            if invalid_count > max_invalid_count:
                raise UserError(
                    f"{error}\nMore than {max_invalid_count:,} parameter sets are invalid. Narrow sweep.space."
                ) from None
            continue
        consecutive_count = 0
        yield params


def count_trials(spec: Spec) -> int:
    """Return `spec.sweep.trials`, or the number of valid parameter sets if the search space has fewer."""
    assert spec.sweep is not None
    if _count_combinations(resolve_search_space(spec)) == math.inf:
        return spec.sweep.trials
    parameter_sets = generate_parameter_sets(spec, max_invalid_count=MAX_INVALID_PARAMETER_SETS)
    return sum(1 for _ in itertools.islice(parameter_sets, spec.sweep.trials))
