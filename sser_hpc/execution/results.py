"""Gathering an experiment's outputs into results.json."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from sser_hpc.cluster import slurm
from sser_hpc.corpora.screening import screen_clips
from sser_hpc.errors import UserError
from sser_hpc.execution import launch_state
from sser_hpc.execution.ensembles import add_ensembles
from sser_hpc.execution.privacy_totals import account_experiment, update_model_statements
from sser_hpc.execution.speaker_redaction import hides_excluded_clip
from sser_hpc.execution.tuning.agreement import compute_agreement_scores
from sser_hpc.features.cache import SHARD_FILE
from sser_hpc.files import read_json, write_json
from sser_hpc.planning import step_outputs
from sser_hpc.planning.plan import LaunchInputs, Plan, read_cluster, resolve_manifest_paths
from sser_hpc.reasons import FailureCode
from sser_hpc.spec.loader import apply_overrides, write_spec
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import (
    ExcludedClipRecord,
    Provenance,
    Results,
    RunRecord,
    RunResult,
    RunStatus,
    UnfinishedStep,
    read_run_record,
)


def _build_run_result(run_directory: Path, params: dict[str, Any], cause: str, **fields: Any) -> RunResult:
    """Return the entry of the run in `run_directory`, plus `fields`. Without a record its error is `cause`."""
    record = read_run_record(run_directory)
    record = record or RunRecord(status=RunStatus.FAILED, error=cause, error_code=FailureCode.UNFINISHED)
    run_id = run_directory.name
    entry = {
        "id": run_id,
        "params": params,
        "scores": {},
        "predictions": f"{run_id}/{paths.PREDICTIONS_FILE}" if record.is_done else None,
        "model": f"{run_id}/{paths.MODEL_DIRECTORY}" if record.is_done else None,
        "privacy": None,
        **record.to_json(),
        **fields,
    }
    entry.pop("format", None)
    return RunResult(**entry)


def _summarize_extraction(plan: Plan, inputs: LaunchInputs) -> dict[str, Any]:
    from sser_hpc.features.store import FeatureStore

    files = [step.output / SHARD_FILE for step in plan.steps if step_outputs.is_step_done(step, plan.spec)]
    extraction_index = FeatureStore(files).extraction_index
    corpora = {}
    excluded_clips = []
    for corpus in inputs.corpora.values():
        usable_clips, rejected_clips = screen_clips(corpus.clips, extraction_index)
        corpora[corpus.name] = {"clips": len(usable_clips), "speakers": len({clip.speaker for clip in usable_clips})}
        excluded_clips += [asdict(item) for item in corpus.left_out + rejected_clips]
    return {"corpora": corpora, "shards": [str(file) for file in files], "left_out": excluded_clips}


def _get_objective(trial: RunResult) -> float:
    assert trial.objective is not None  # only a failed trial has none
    return trial.objective


def _get_epsilon(trial: RunResult) -> float:
    return trial.privacy.epsilon if trial.privacy else 0


def _get_ranking_key(trial: RunResult) -> tuple[float, float]:
    score = _get_objective(trial) if trial.selection_score is None else trial.selection_score
    return score, -_get_epsilon(trial)


def _find_pareto_front(trials: list[RunResult]) -> list[str]:
    """Return the ids of the finished `trials` that no other dominates in ε and objective, by increasing ε."""
    finished_trials = [trial for trial in trials if trial.is_done]
    front: list[RunResult] = []
    for trial in sorted(finished_trials, key=lambda trial: (_get_epsilon(trial), -_get_objective(trial))):
        if not front or _get_objective(trial) > _get_objective(front[-1]):
            front.append(trial)
    return [trial.id for trial in front]


def _read_provenance(plan: Plan) -> Provenance:
    stored_provenance = read_json(plan.directory / paths.PROVENANCE_FILE)
    return Provenance(
        spec=plan.spec.model_dump(mode="json"),
        versions=stored_provenance["versions"],
        # A hash of private clips would let anyone test a guess at them.
        data=None if stored_provenance["private"] else stored_provenance["corpora"],
        jobs=[read_json(file) for file in sorted(plan.launch.parent.glob(f"*/{paths.JOBS_FILE}"))],
    )


def _read_excluded_clips(plan: Plan, runs: list[RunResult]) -> list[ExcludedClipRecord]:
    """Return each distinct exclusion of `runs`."""
    clips = []
    for run in runs:
        run_clips = read_json(plan.directory / run.id / paths.EXCLUDED_CLIPS_FILE) or ()
        corpora = {clip["corpus"] for clip in run_clips}
        hidden_corpora = {corpus for corpus in corpora if hides_excluded_clip(plan.spec, run, corpus)}
        clips += [clip for clip in run_clips if clip["corpus"] not in hidden_corpora]
    key_fields = "corpus", "path", "start", "end", "channel", "reason"
    distinct_clips = {tuple(map(clip.get, key_fields)): clip for clip in clips}
    return [ExcludedClipRecord(**clip) for clip in distinct_clips.values()]


def _collect_trials(plan: Plan, causes: dict[str, str]) -> list[RunResult]:
    agreement_scores = compute_agreement_scores(plan.spec, plan.directory)
    return [
        _build_run_result(
            directory,
            step_outputs.read_trial_params(directory),
            causes.get(directory.name, causes.get(paths.SWEEP_DIRECTORY, "")),
            **agreement_scores.get(directory.name, {}),
        )
        for directory in step_outputs.list_trial_directories(plan.directory)
    ]


def _collect_grid_runs(plan: Plan, causes: dict[str, str]) -> list[RunResult]:
    return [
        _build_run_result(
            step.output, step.params, causes.get(step.output.name, ""), variant=step.variant, label=step.label
        )
        for step in plan.steps
        if step.kind == "run"
    ]


def collect_results(plan: Plan, inputs: LaunchInputs, causes: dict[str, str]) -> Results:
    """Return the results that exist so far.

    Args:
        plan: The experiment's latest launch.
        inputs: That launch's corpora.
        causes: Why each unfinished step has no output, by output name.
    """
    spec = plan.spec
    pending_steps = [step for step in plan.steps if not step_outputs.is_step_done(step, spec)]
    unfinished = [UnfinishedStep(step=step.label, cause=causes.get(step.output.name, "")) for step in pending_steps]
    if spec.sweep:
        runs = _collect_trials(plan, causes)
        best_run = max((run for run in runs if run.is_done), key=_get_ranking_key, default=None)
    else:
        runs = _collect_grid_runs(plan, causes)
        best_run = runs[0] if len(runs) == 1 and runs[0].is_done else None
    try:
        privacy_total, runs = account_experiment(plan, inputs, runs)
    except UserError as error:
        privacy_total = best_run = None
        unfinished.append(UnfinishedStep(step="privacy accounting", cause=str(error)))
    explanations = (step.output.name for step in plan.steps if step.kind == "explain" and step not in pending_steps)
    fields: dict[str, Any] = {
        "format": max((run.format_number for run in runs), default=1),
        "name": spec.name,
        "method": spec.method,
        "synthetic": plan.synthetic,
        "selection": spec.sweep.select if spec.sweep else None,
        "best": best_run.id if best_run else None,
        "privacy": privacy_total,
        "unfinished": unfinished,
        "runs": runs,
        "explanation": next((f"{name}/{paths.EXPLANATION_FILE}" for name in explanations), None),
        "provenance": _read_provenance(plan),
        "left_out": _read_excluded_clips(plan, runs),
    }
    if spec.sweep and spec.sweep.has_privacy_objective:
        fields["front"] = _find_pareto_front(runs)
    if not spec.trains:
        fields |= _summarize_extraction(plan, inputs)
    return Results(**fields)


def write_final_results(plan: Plan, inputs: LaunchInputs) -> Results:
    """Write and return the results of the launch `plan` on `inputs`, whether or not its steps finished."""
    job_ids = list(launch_state.read_job_ids(plan.launch).values())
    has_failed_jobs = bool(job_ids) and not all(step_outputs.is_step_done(step, plan.spec) for step in plan.steps)
    final_states = slurm.get_final_states(job_ids, read_cluster(plan.launch)) if has_failed_jobs else {}
    causes = launch_state.find_failure_causes(plan, final_states)
    results = collect_results(plan, inputs, causes)
    update_model_statements(plan, results.runs, results.privacy)
    if plan.spec.ensemble:
        ranked_runs = results.runs
        if plan.spec.sweep:
            ranked_runs = sorted((run for run in results.runs if run.is_done), key=_get_ranking_key, reverse=True)
        results = add_ensembles(plan, results, ranked_runs)
    write_json(plan.directory / paths.RESULTS_FILE, results.to_json())
    best_run = results.best_run
    if plan.spec.sweep and best_run:
        changes = {**best_run.params, "name": f"{plan.spec.name}-winner"[-100:], "ensemble": None}
        write_spec(
            plan.directory / paths.WINNER_FILE, apply_overrides(resolve_manifest_paths(plan.spec, inputs), changes)
        )
    if plan.launch.exists():
        for name in causes.keys() - step_outputs.read_failures(plan).keys():
            step_outputs.record_failure(plan.launch, Path(name), causes[name])
        (plan.launch / paths.FINISHED_MARKER).touch()
    return results
