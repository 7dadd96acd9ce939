"""One run: a method trains on a task without held-out labels, and its predictions are then scored and written."""

import json
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from sser_hpc.analysis.embeddings import write_embeddings
from sser_hpc.cluster import slurm
from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.errors import NonRetryableError, UserError
from sser_hpc.execution.calibration import collect_uncalibrated_outputs
from sser_hpc.execution.objectives import compute_validation_loss, evaluate_check
from sser_hpc.execution.scoring import score_corpora, score_groups, write_run_predictions
from sser_hpc.execution.speaker_redaction import redact_run_record
from sser_hpc.federated.sites import select_site_clips
from sser_hpc.files import write_bytes, write_json
from sser_hpc.inference.model_files import describe_public_corpora, read_model, save_model
from sser_hpc.label_types import get_label_type
from sser_hpc.label_types.calibration import apply_temperature, fit_temperature
from sser_hpc.methods.interface import (
    DivergenceError,
    Progress,
    TrainingContext,
    TrainingGenerator,
    TrainingResult,
    restrict_to_corpus_classes,
)
from sser_hpc.planning.cache_keys import get_run_versions
from sser_hpc.planning.step_outputs import read_metrics
from sser_hpc.plugins import check_options_used
from sser_hpc.reasons import FailureCode, RunWarning, WarningCode
from sser_hpc.spec.schema import Spec
from sser_hpc.training import metrics
from sser_hpc.training.network_run import StepRequest
from sser_hpc.training.stack_scheduler import map_reports, train_alone
from sser_hpc.workspace import paths
from sser_hpc.workspace.metrics_log import summarize_check
from sser_hpc.workspace.records import RunProtocol, RunRecord, RunStatus, SplitSpeakers, write_run_record
from sser_hpc.workspace.scores import Scores
from sser_hpc.workspace.uncalibrated import write_uncalibrated_outputs


def _reads_target(spec: Spec, select: str | None) -> bool:
    """A trial that does not adapt, such as one with λ = 0, is still selected by its predictions on the target."""
    return spec.adapts or select in ("label_free", "oracle")


def _train_with_logging(
    context: TrainingContext, select: str | None
) -> Generator[dict | StepRequest, None, TrainingResult]:
    """Append each report to metrics.jsonl, after dropping the lines that a resumed run is about to repeat."""
    log_file = context.directory / paths.METRICS_FILE
    reads_target = _reads_target(context.spec, select)
    start_time = time.monotonic()
    earlier_seconds: float | None = None  # of training before this process; None until the first report

    def log_progress(progress: Progress) -> dict[str, Any]:
        nonlocal earlier_seconds
        if earlier_seconds is None:
            earlier_lines = [line for line in read_metrics(context.directory) if line["step"] < progress.step]
            write_bytes(log_file, "".join(json.dumps(line) + "\n" for line in earlier_lines).encode())
            earlier_seconds = earlier_lines[-1]["seconds"] if earlier_lines else 0.0
        line: dict[str, Any] = {"step": progress.step, "steps": progress.steps}
        if progress.probabilities is not None:
            line |= evaluate_check(context.task, progress.probabilities, select, reads_target, context.spec.data.metric)
            if context.task.validation and not context.spec.privacy:
                line["validation_loss"] = compute_validation_loss(context.task, progress.probabilities["validation"])
        line |= {key: value for key, value in progress.metrics.items() if key not in line}
        line["seconds"] = round(earlier_seconds + time.monotonic() - start_time, 3)
        with log_file.open("a") as file:
            file.write(json.dumps(line) + "\n")
        return line

    return map_reports(start_training(context), log_progress)


def _list_speakers(clips: Sequence[Clip]) -> dict[str, list[str]]:
    speakers: dict[str, list[str]] = {}
    for corpus, speaker in sorted({(clip.corpus, clip.speaker) for clip in clips}):
        speakers.setdefault(corpus, []).append(speaker)
    return speakers


def _build_protocol(context: TrainingContext, select: str | None) -> RunProtocol:
    spec = context.spec
    task = context.task
    target_protocol = "adaptation" if _reads_target(spec, select) else "zero-shot"
    return RunProtocol(
        target=target_protocol if spec.data.target else None,
        target_speaker_ids=spec.uses_target_speakers,
        public=describe_public_corpora(task),
        canaries=bool(task.canaries),
        closed_set=spec.data.closed_set,
        leaky=spec.data.leaky,
        speakers=SplitSpeakers(
            train=_list_speakers(task.train), validation=_list_speakers(task.validation), test=_list_speakers(task.test)
        ),
    )


def _write_diagnostics(context: TrainingContext, result: TrainingResult) -> dict[str, str]:
    """Write the embeddings and any audit, which need the model and the features. Return more fields for run.json."""
    spec = context.spec
    load_predictor = cache(lambda: read_model(context.directory / paths.MODEL_DIRECTORY, context.device)[1])
    embed_clips = result.embed or (lambda clips: load_predictor().compute_embeddings(clips, context.store))
    write_embeddings(
        context.directory / paths.EMBEDDINGS_FILE,
        embed_clips,
        context.task,
        context.store,
        spec.features.set,
        spec.has_clients,
    )
    if not spec.audit:
        return {}
    from sser_hpc.analysis.audit import GUARANTEE_DISCLAIMER, audit_run

    write_json(context.directory / paths.AUDIT_FILE, audit_run(load_predictor(), context))
    return {"audit": f"In the run's {paths.AUDIT_FILE}. {GUARANTEE_DISCLAIMER}"}


def _build_collapse_warnings(task: Task, result: TrainingResult) -> list[RunWarning]:
    if not get_label_type(task.label_type).has_classes:
        return []
    warnings = []
    for split in "validation", "test", "target":
        predicted = restrict_to_corpus_classes(task, getattr(task, split), result.probabilities[split]).argmax(axis=1)
        class_index = metrics.find_collapsed_class(predicted, len(task.classes))
        if class_index is not None:
            text = f"collapsed: it predicts {task.classes[class_index]} for nearly every {split} clip"
            warnings.append(RunWarning(WarningCode.COLLAPSED, text))
    return warnings


def _score_sites(spec: Spec, task: Task, predictions: np.ndarray) -> dict[str, Scores]:
    """Score the `predictions` of the test clips of `task` by the federated site that holds each."""
    site_clips = select_site_clips(task.test, spec.federated)
    sites = {id(clip): name for name, clips in site_clips.items() for clip in clips}
    return score_groups(task, task.test, predictions, [sites[id(clip)] for clip in task.test])


def _validate_method_warnings(method: str, warnings: Sequence[object]) -> Iterator[RunWarning]:
    for warning in warnings:
        if not isinstance(warning, RunWarning):
            raise UserError(
                f"Method `{method}` returned {warning!r} in TrainingResult.warnings. "
                "Return sser_hpc.reasons.RunWarning(code, text) instead."
            )
        yield warning


def _calibrate_result(context: TrainingContext, result: TrainingResult) -> tuple[TrainingResult, float | None]:
    """Return `result` with calibrated probabilities and their temperature, or unchanged and with None."""
    task = context.task
    outputs = collect_uncalibrated_outputs(context.spec, task, result)
    if outputs is None:
        return result, None
    write_uncalibrated_outputs(context.directory, outputs)
    temperature = fit_temperature(
        outputs.fit_probabilities, outputs.fit_labels, has_target=bool(context.spec.data.target)
    )
    probabilities = {}
    for split in "validation", "test", "target":
        restricted = restrict_to_corpus_classes(task, getattr(task, split), result.probabilities[split].astype(float))
        probabilities[split] = apply_temperature(restricted, temperature)
    return replace(result, probabilities=probabilities), temperature


def start_training(context: TrainingContext) -> TrainingGenerator:
    """Return the training generator of the method of `context`. Test and target labels are hidden from it."""
    check_options_used(context.spec.plugins.named.values(), context.spec.plugins.options)
    generator = context.spec.method_definition.train(replace(context, task=context.task.hide_labels()))
    if not isinstance(generator, Generator):
        raise UserError(f"`train` of method `{context.spec.method}` must be a generator that yields `Progress`.")
    return generator


def perform_run_alone(
    context: TrainingContext, *, synthetic: bool, select: str | None = None
) -> Iterator[dict[str, Any]]:
    """Run `perform_run(context, synthetic, select)` outside any stack, yielding each line of metrics.jsonl."""
    return train_alone(perform_run(context, synthetic=synthetic, select=select))


def perform_run(
    context: TrainingContext, *, synthetic: bool, select: str | None = None
) -> Generator[dict[str, Any] | StepRequest, None, None]:
    """Train in `context.directory`, yielding each line of metrics.jsonl and `StepRequest`, and write run.json last.

    Args:
        context: The run's inputs, with all labels.
        synthetic: Whether to mark the model as trained on synthetic data.
        select: The sweep's selection rule, or None outside a sweep.
    """
    spec = context.spec
    task = context.task
    run_directory = context.directory
    common_fields: dict[str, Any] = {
        "method": spec.method,
        "label_type": task.label_type,
        "primary_metric": spec.data.metric or get_label_type(task.label_type).primary_metric,
        "classes": task.classes,
        "protocol": _build_protocol(context, select),
        "device": context.device.type,
        "gpu": torch.cuda.get_device_name(context.device) if context.device.type == "cuda" else None,
        "job": slurm.get_current_job_id(),
        "versions": get_run_versions(spec),  # in a container, these are not the launcher's
    }
    write_json(run_directory / paths.EXCLUDED_CLIPS_FILE, [asdict(item) for item in task.left_out])
    try:
        result = yield from _train_with_logging(context, select)
    except NonRetryableError as error:
        code = FailureCode.DIVERGED if isinstance(error, DivergenceError) else FailureCode.INVALID_SETTINGS
        record = RunRecord(status=RunStatus.FAILED, error=str(error), error_code=code, **common_fields)
        write_run_record(run_directory, redact_run_record(record, spec))
        return
    if spec.privacy and not result.details.get("privacy"):
        raise UserError(
            f"Method `{spec.method}` returned no `privacy` statement in TrainingResult.details, so no ε can be stated "
            "and its model was not saved. Set `privacy: null`."
        )
    method_warnings = list(_validate_method_warnings(spec.method, result.warnings))
    result, temperature = _calibrate_result(context, result)
    scored_clips = task.test + task.target
    probabilities = np.concatenate([result.probabilities["test"], result.probabilities["target"]])
    write_run_predictions(run_directory / paths.PREDICTIONS_FILE, task, scored_clips, probabilities)
    save_model(
        run_directory / paths.MODEL_DIRECTORY,
        spec,
        task,
        result,
        synthetic=synthetic,
        is_adapted=_reads_target(spec, select),
        temperature=temperature,
    )
    last_metrics = (read_metrics(run_directory) or [{}])[-1]
    warnings = [*task.warnings, *method_warnings, *_build_collapse_warnings(task, result)]
    fields = {
        **summarize_check(last_metrics),
        **common_fields,
        "status": RunStatus.DONE,
        "scores": score_corpora(task, scored_clips, probabilities),
        "temperature": temperature,
        "warnings": [warning.text for warning in warnings],
        "warning_codes": [warning.code for warning in warnings],
        **result.details,
        **_write_diagnostics(context, result),
    }
    if spec.has_clients and spec.federated.has_sites:
        fields["site_scores"] = _score_sites(spec, task, result.probabilities["test"])
    if task.is_official_split and task.validation:
        fields["validation_scores"] = score_corpora(task, task.validation, result.probabilities["validation"])
    write_run_record(run_directory, redact_run_record(RunRecord(**fields), spec))
