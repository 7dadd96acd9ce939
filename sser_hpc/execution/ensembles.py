"""The `ensemble` section: averaging a grid's seeds, or a sweep's best trials, at the end of a launch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sser_hpc.errors import describe_error
from sser_hpc.files import compute_key, hash_file, read_json, write_json
from sser_hpc.planning import step_outputs
from sser_hpc.planning.cache_keys import get_ensemble_versions
from sser_hpc.planning.plan import Plan
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import EnsembleResult, Results, RunResult, UnfinishedStep


def _drop_seed(params: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in params.items() if key != "seed"}


def _select_members(plan: Plan, ranked_runs: Sequence[RunResult]) -> list[list[RunResult]]:
    """Return the members of each ensemble whose candidates have all ended. A diverged run is not a member."""
    assert plan.spec.ensemble is not None
    if plan.spec.sweep:
        is_finished = step_outputs.is_step_done(plan.steps[0], plan.spec)
        return [[run for run in ranked_runs if run.is_done][: plan.spec.ensemble.trials]] if is_finished else []
    groups: dict[str, list[RunResult]] = {}
    for run in ranked_runs:
        groups.setdefault(compute_key(run.variant, _drop_seed(run.params)), []).append(run)
    return [
        [run for run in runs if run.is_done]
        for runs in groups.values()
        if all((plan.directory / run.id / paths.RUN_FILE).exists() for run in runs)
    ]


def _build_ensemble(directory: Path, members: Sequence[Path], privacy: dict[str, Any] | None) -> dict[str, Any]:
    """Return the scores and the temperature, after writing the ensemble unless it is up to date."""
    prediction_hashes = [hash_file(member / paths.PREDICTIONS_FILE) for member in members]
    input_key = compute_key(prediction_hashes, privacy, get_ensemble_versions())
    record = read_json(directory / paths.ENSEMBLE_FILE)
    if record is None or record["stamp"] != input_key:
        from sser_hpc.execution.averaging import write_average

        corpus_scores, temperature = write_average(directory, members, privacy)
        scores = {corpus: score.to_json() for corpus, score in corpus_scores.items()}
        record = {"format": 1, "stamp": input_key, "scores": scores, "temperature": temperature}
        write_json(directory / paths.ENSEMBLE_FILE, record)
    return {"scores": record["scores"], "temperature": record["temperature"]}


def _get_label(plan: Plan, members: Sequence[RunResult]) -> str:
    if plan.spec.sweep:
        return f"the {len(members)} best trials"
    group_label = (members[0].label or "").rpartition("seed ")[0]
    return f"{group_label}{len(members)} seeds"


def add_ensembles(plan: Plan, results: Results, ranked_runs: Sequence[RunResult]) -> Results:
    """Build the ensembles of `plan`, and return `results` with them. `ranked_runs` has a sweep's best trial first."""
    ensembles = []
    unfinished = list(results.unfinished)
    for members in _select_members(plan, ranked_runs):
        is_private = any(run.privacy for run in members)
        if len(members) < 2 or (is_private and not results.privacy):
            continue
        # The ids of runs without privacy are unsalted hashes of the clips, so no model may hold them.
        privacy = None
        if is_private and results.privacy:
            privacy = {key: value for key, value in results.privacy.to_json().items() if key != "unprotected_runs"}
        member_ids = [run.id for run in members]
        name = f"{paths.ENSEMBLE_PREFIX}{compute_key(member_ids)[:8]}"
        label = _get_label(plan, members)
        try:
            fields = _build_ensemble(plan.directory / name, [plan.directory / run_id for run_id in member_ids], privacy)
        except Exception as error:  # results.json must still be written
            unfinished.append(UnfinishedStep(step=f"ensemble of {label}", cause=describe_error(error)))
            continue
        entry = {
            "id": name,
            "label": label,
            "variant": members[0].variant,
            "params": {} if plan.spec.sweep else _drop_seed(members[0].params),
            "members": member_ids,
            **fields,
            "predictions": f"{name}/{paths.PREDICTIONS_FILE}",
            "model": f"{name}/{paths.MODEL_DIRECTORY}",
            "privacy": privacy,
        }
        ensembles.append(EnsembleResult.model_validate(entry))
    return results.replace(ensembles=ensembles, unfinished=unfinished)
