"""The definition of each `Step.kind`."""

from sser_hpc.execution.steps import explain, extract, sweep, train
from sser_hpc.execution.steps.base import StepDefinition

STEP_DEFINITIONS: dict[str, StepDefinition] = {
    "shard": extract.DEFINITION,
    "run": train.DEFINITION,
    "sweep": sweep.DEFINITION,
    "explain": explain.DEFINITION,
}
