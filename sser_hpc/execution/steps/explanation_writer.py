"""Explaining one run's model, on clips that it was not trained on."""

from pathlib import Path

from sser_hpc.analysis.explanation.clips import explain_clips, sample_clips
from sser_hpc.errors import UserError
from sser_hpc.execution import results, training_context
from sser_hpc.files import write_json
from sser_hpc.inference.model import Model
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import Plan, Step, load_inputs
from sser_hpc.workspace import paths


def write_explanation(plan: Plan, step: Step, directory: Path, thread_count: int) -> None:
    """Write the explanation of `step` of `plan` to `directory`, using `thread_count` CPU threads."""
    assert plan.spec.explain is not None
    partial_results = results.collect_results(plan, load_inputs(plan.launch), {})
    if not plan.spec.sweep:
        run = next(run for run in partial_results.runs if (run.variant, run.params) == (step.variant, step.params))
    elif partial_results.best and step_outputs.is_step_done(plan.steps[0], plan.spec):
        run = next(run for run in partial_results.runs if run.id == partial_results.best)
    else:
        raise UserError("the sweep has no best trial yet.")
    if run.model is None:
        raise UserError(f"its run, {run.id}, has no model.")
    context = training_context.prepare_training_context(
        plan, step, run.params, directory, slot=0, slot_count=1, thread_count=thread_count
    )
    model = Model(plan.directory / run.model, str(context.device))
    settings = plan.spec.explain
    clips = (context.task.test + context.task.target) or context.task.validation
    explanation = explain_clips(model, sample_clips(clips, settings.clips), clips, context.store, settings.samples)
    write_json(directory / paths.EXPLANATION_FILE, {**explanation, "of": run.label or run.id})
