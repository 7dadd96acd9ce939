"""The agreement of each finished trial of a label-free sweep with the others, on the target."""

from pathlib import Path

from sser_hpc.planning.step_outputs import list_trial_directories
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace import paths
from sser_hpc.workspace.predictions import read_predictions
from sser_hpc.workspace.records import read_run_record


def read_target_probabilities(trial: Path) -> list[list[float]]:
    """Return the finished `trial`'s uncalibrated predictions for the target. No target label is read."""
    from sser_hpc.label_types import get_label_type
    from sser_hpc.workspace.uncalibrated import read_uncalibrated_outputs

    run = read_run_record(trial)
    assert run is not None
    table = read_predictions(trial / paths.PREDICTIONS_FILE)
    if outputs := read_uncalibrated_outputs(trial):
        predictions = outputs.predictions.tolist()
    else:
        predictions = table.get_predictions(get_label_type(run.label_type), run.classes)
    rows = zip(table.get_column("corpus"), predictions, strict=True)
    return [probabilities for corpus, probabilities in rows if corpus not in run.protocol.speakers.test]


def compute_agreement_scores(spec: Spec, experiment_directory: Path) -> dict[str, dict[str, float]]:
    """Return more results.json fields for each finished trial in `experiment_directory`, by trial name.

    The result is empty unless the objective of `spec` is the nuclear norm. A collapsed trial is excluded from the
    consensus, and its agreement is 0.
    """
    if not (spec.adapts and spec.sweep and spec.sweep.select == "label_free"):
        return {}
    import numpy as np

    from sser_hpc.label_types import get_label_type
    from sser_hpc.training.metrics import compute_agreement, compute_nuclear_norm, find_collapsed_class

    records = {trial: read_run_record(trial) for trial in list_trial_directories(experiment_directory)}
    objectives = {
        trial: record.objective
        for trial, record in records.items()
        if record and record.is_done and record.objective is not None and get_label_type(record.label_type).has_classes
    }
    probabilities = {trial: np.array(read_target_probabilities(trial)) for trial in objectives}
    uncollapsed = {
        trial: values
        for trial, values in probabilities.items()
        if find_collapsed_class(values.argmax(axis=1), values.shape[1]) is None
    }
    agreements = {}
    if uncollapsed:
        agreements = dict(
            zip(uncollapsed, compute_agreement(np.array(list(uncollapsed.values()))).tolist(), strict=True)
        )
    scores = {}
    for trial, values in probabilities.items():
        fields = {"nuclear_norm": compute_nuclear_norm(values), "agreement": agreements.get(trial, 0.0)}
        if spec.sweep.use_agreement:
            fields["selection_score"] = (objectives[trial] + fields["agreement"]) / 2
        scores[trial.name] = fields
    return scores
