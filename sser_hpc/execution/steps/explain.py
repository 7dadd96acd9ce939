"""The step that explains one run's model."""

from pathlib import Path

from sser_hpc.execution.steps.base import StepDefinition, WorkerContext
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import Step


def _explain_model(context: WorkerContext, step: Step, slot: int) -> None:
    from sser_hpc.execution.steps.explanation_writer import write_explanation

    def write_output(partial_directory: Path) -> None:
        write_explanation(context.plan, step, partial_directory, context.thread_count)

    step_outputs.produce_output(step.output, context.plan.launch, lambda: context.is_done(step), write_output)


DEFINITION = StepDefinition(_explain_model, count_processes=lambda context, stacks: 1)
