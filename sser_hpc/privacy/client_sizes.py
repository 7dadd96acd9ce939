"""Runs that release 0.2.0's code began. Their sample rates, step counts, noise and exact ε follow from client sizes."""

import math
from typing import Any

from sser_hpc.privacy.schedule import get_sampling_schedule
from sser_hpc.spec.privacy import DEFAULT_EPSILON
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace.records import PrivacyStatement

PUBLIC_SIZES_WARNING = (
    "release 0.2.0's code began this run, so its guarantee assumes that each client's clip count is public. "
    "model.json omits the values that reveal those counts; the weights may still depend on them."
)
_SIZES_NOT_COVERED = "each client's clip count, which this run treated as public"


def assumes_public_sizes(statement: PrivacyStatement, spec: Spec) -> bool:
    """Return whether `statement`, of a run of `spec`, has a schedule that does not follow from `spec` alone."""
    if not spec.privacy or spec.method_definition.releases_once:
        return False
    schedule = get_sampling_schedule(spec)
    return any((client.sample_rate, client.allowed_steps) != schedule for client in statement.clients)


def redact_statement(statement: dict[str, Any], spec: Spec | None) -> dict[str, Any]:
    """Return `statement` without values that depend on client sizes.

    Its ε becomes the budget of `spec`. Without a `spec` or a budget, it is rounded up to a power of two.
    """
    privacy = spec.privacy if spec else None
    epsilon = 2.0 ** math.ceil(math.log2(statement["epsilon"])) if statement["epsilon"] else statement["epsilon"]
    if privacy and (privacy.epsilon or not privacy.noise_multiplier):
        epsilon = privacy.epsilon or DEFAULT_EPSILON
    return {
        "unit": statement["unit"],
        "epsilon": epsilon,
        "delta": statement["delta"],
        "not_covered": [*statement.get("not_covered", ()), _SIZES_NOT_COVERED],
    }
