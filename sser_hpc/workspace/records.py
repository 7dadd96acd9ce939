"""Typed records of run.json and results.json. docs/experiments.md describes their fields."""

import os
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import Field, model_validator

from sser_hpc.errors import UserError
from sser_hpc.files import check_format, expand_path, read_json, write_json
from sser_hpc.reasons import ExclusionCode, FailureCode, WarningCode
from sser_hpc.workspace import paths
from sser_hpc.workspace.migration import infer_reason_code
from sser_hpc.workspace.record import Record
from sser_hpc.workspace.scores import METRICS, Metric, Scores

if TYPE_CHECKING:
    import pandas as pd

# The newest formats. Format 2 has scores without a UAR, and only records of a regression are written in it.
RUN_FORMAT = 2
RESULTS_FORMAT = 2

# A code that a later version added stays a string.
_ENUM_FIRST = Field(union_mode="left_to_right")


class RunStatus(StrEnum):
    """The outcome of a run or trial."""

    DONE = "done"
    FAILED = "failed"
    PRUNED = "pruned"


RecordT = TypeVar("RecordT", bound=Record)


class ExcludedClipRecord(Record):
    """A clip that was excluded from training or scoring, with the reason."""

    corpus: str
    path: str
    reason: str
    code: Annotated[ExclusionCode | str, _ENUM_FIRST]
    start: float | None = None
    end: float | None = None
    channel: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _add_missing_code(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "code" not in fields:
            return {**fields, "code": infer_reason_code(ExclusionCode, fields.get("reason", ""))}
        return fields


class SplitSpeakers(Record):
    """The speakers of each split, by corpus."""

    train: dict[str, list[str]] = Field(default_factory=dict)
    validation: dict[str, list[str]] = Field(default_factory=dict)
    test: dict[str, list[str]] = Field(default_factory=dict)


class RunProtocol(Record):
    """The data that a run had access to."""

    target: Literal["adaptation", "zero-shot"] | None = None
    target_speaker_ids: bool = False
    public: str | None = None
    canaries: bool = False
    closed_set: bool = False
    leaky: bool = False
    speakers: SplitSpeakers = Field(default_factory=SplitSpeakers)


class ClientPrivacy(Record):
    """One client's privacy cost. The total of several runs has their schedules in `runs`."""

    client: int
    epsilon: float
    accountant: str | None = None
    noise_multiplier: float | None = None
    sample_rate: float | None = None
    steps: int | None = None
    allowed_steps: int | None = None
    runs: list[dict[str, Any]] = Field(default_factory=list)


class _PrivacyScope(Record):
    unit: str
    epsilon: float | None
    delta: float
    accountant: str | None = None
    clients: list[ClientPrivacy] = Field(default_factory=list)
    releases: list[dict[str, Any]] = Field(default_factory=list)
    not_covered: list[str] = Field(default_factory=list)
    colluding_clients: int | None = None  # that secure aggregation tolerates
    message_epsilon: float | None = None  # under secure aggregation, against a server that reads one message


class PrivacyStatement(_PrivacyScope):
    """The guarantee of one run."""

    epsilon: float


class PrivacyTotal(_PrivacyScope):
    """The guarantee of a whole experiment. `epsilon` is None if `unprotected_runs` used its clips without noise."""

    run_count: int | None = None  # None in a total of release 0.2.0, which is not a valid bound
    unprotected_runs: list[str] = Field(default_factory=list)
    private_training_epsilon: float | None = None


class ExecutionRecord(Record):
    """How a run's training steps were executed."""

    cuda_graph: bool
    eager_reason: str | None = None
    detail: str = ""
    stack_size: int = 1
    transport: str | None = None


class ClientRecord(Record):
    """A client's clip count, and without privacy its counts by corpus and by label."""

    clips: int | None  # None where speakers are protected
    corpus: dict[str, int] = Field(default_factory=dict)
    label: dict[str, int] = Field(default_factory=dict)


class RepeatRecord(Record):
    """One seed or validation fold of a trial."""

    id: str
    params: dict[str, Any]
    objective: float | None = None
    validation_uar: float | None = None
    validation_score: float | None = None  # in the primary metric; None in a record of release 0.2.0
    target_information: float | None = None
    seconds: float | None = None
    scores: dict[str, Scores]


class RunRecord(Record):
    """The content of run.json. A pruned or unfinished run has few of these fields."""

    status: RunStatus
    scores: dict[str, Scores] = Field(default_factory=dict)  # by corpus, or by `corpus/test set`
    site_scores: dict[str, Scores] = Field(default_factory=dict)  # on the test clips of each federated site
    validation_scores: dict[str, Scores] = Field(default_factory=dict)  # only of an official split
    temperature: float | None = None  # None unless the probabilities are calibrated
    privacy: PrivacyStatement | None = None
    method: str | None = None
    label_type: str = "classification"
    primary_metric: str = "uar"
    classes: list[str] = Field(default_factory=list)  # or the dimensions of a regression
    protocol: RunProtocol = Field(default_factory=RunProtocol)
    device: str | None = None
    gpu: str | None = None
    job: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    step: int | None = None  # at which it was pruned
    objective: float | None = None
    validation_uar: float | None = None
    validation_score: float | None = None  # in the primary metric; None in a record of release 0.2.0
    target_information: float | None = None
    seconds: float | None = None
    error: str | None = None
    error_code: Annotated[FailureCode | str | None, _ENUM_FIRST] = None
    warnings: list[str] = Field(default_factory=list)
    warning_codes: list[Annotated[WarningCode | str, _ENUM_FIRST]] = Field(default_factory=list)  # one per warning
    execution: ExecutionRecord | None = None
    clients: list[ClientRecord] = Field(default_factory=list)
    selected_features: list[str] = Field(default_factory=list)
    audit: str | None = None
    repeats: list[RepeatRecord] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _add_missing_codes(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("error") is not None and "error_code" not in fields:
            fields = {**fields, "error_code": infer_reason_code(FailureCode, fields["error"])}
        if fields.get("warnings") and "warning_codes" not in fields:
            fields = {**fields, "warning_codes": [infer_reason_code(WarningCode, text) for text in fields["warnings"]]}
        return fields

    @property
    def is_done(self) -> bool:
        return self.status is RunStatus.DONE

    @property
    def format_number(self) -> int:
        """The oldest format that holds this record."""
        return 1 if self.label_type == "classification" else RUN_FORMAT

    @property
    def metric(self) -> Metric:
        return METRICS[self.primary_metric]

    def get_score(self, corpus: str) -> float | None:
        """Return the primary metric on `corpus`, a key of `scores`, or None if the run has no score on it."""
        return getattr(self.scores[corpus], self.primary_metric) if corpus in self.scores else None

    def is_source(self, corpus: str) -> bool:
        """Return whether the run trained on `corpus`, a key of `scores`, or on the corpus of that test set."""
        name = (corpus in self.scores and self.scores[corpus].corpus) or corpus
        return name in self.protocol.speakers.train or name in self.protocol.speakers.test


def uses_privacy(params: Mapping[str, Any], *, default: bool) -> bool:
    """Return whether a run with the overrides `params` is private. `default` is whether its experiment's spec is."""
    if any(key.startswith("privacy.") for key in params):
        return True
    return params["privacy"] is not None if "privacy" in params else default


class RunResult(RunRecord):
    """An entry of `runs` in results.json: a run's record, and its position in the experiment."""

    id: str
    params: dict[str, Any] = Field(default_factory=dict)  # the spec keys that the grid or sweep varied
    predictions: str | None = None  # relative to the experiment's directory
    model: str | None = None  # relative to the experiment's directory
    variant: str | None = None
    label: str | None = None
    nuclear_norm: float | None = None
    agreement: float | None = None
    selection_score: float | None = None


class EnsembleResult(Record):
    """One model that averages the probabilities of the runs in `members`."""

    id: str
    label: str
    variant: str | None
    params: dict[str, Any]
    members: list[str]
    scores: dict[str, Scores]  # by corpus
    predictions: str  # relative to the experiment's directory
    model: str  # relative to the experiment's directory
    privacy: PrivacyTotal | None
    temperature: float | None = None  # None unless the probabilities are calibrated


class UnfinishedStep(Record):
    """A step without an output, with the cause."""

    step: str
    cause: str


class CorpusCounts(Record):
    """The clip and speaker counts of a corpus."""

    clips: int
    speakers: int


class Provenance(Record):
    """The spec, versions, data and jobs that produced an experiment's results."""

    spec: dict[str, Any]  # as stored, since it may have options that this version lacks
    versions: dict[str, str]
    data: dict[str, str] | None = None  # a digest of each corpus; None under privacy
    jobs: list[dict[str, str]] = Field(default_factory=list)  # for each launch, SLURM job ids by stage

    def get_spec_value(self, key: str) -> Any:
        """Return the value of the dotted `key` in `spec`, or None if it has none."""
        value: Any = self.spec
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value


class Results(Record):
    """The content of results.json."""

    format: int
    name: str
    method: str
    synthetic: bool
    selection: str | None  # a sweep's `select`
    best: str | None  # a run's id
    front: list[str] | None = None
    privacy: PrivacyTotal | None
    unfinished: list[UnfinishedStep]
    runs: list[RunResult]
    ensembles: list[EnsembleResult] | None = None  # None unless the spec has `ensemble`
    explanation: str | None = None  # relative to the experiment's directory
    provenance: Provenance
    left_out: list[ExcludedClipRecord]
    corpora: dict[str, CorpusCounts] = Field(default_factory=dict)  # for `method: extract`
    shards: list[str] = Field(default_factory=list)  # for `method: extract`

    @property
    def best_run(self) -> RunResult | None:
        """A sweep's winner, or the only run if it is done."""
        return next((run for run in self.runs if run.id == self.best), None)

    @property
    def metric(self) -> Metric:
        """The primary metric of the runs. Only the variants of a grid can differ in it, and then it is the first's."""
        scored_runs = (run for run in self.runs if "primary_metric" in run.model_fields_set)
        return next((run.metric for run in scored_runs), METRICS["uar"])

    @property
    def succeeded(self) -> bool:
        """Whether every step finished. A sweep may lose trials to divergence and still have a winner."""
        return not self.unfinished and (bool(self.best) or all(run.is_done for run in self.runs))

    @property
    def has_private_runs(self) -> bool:
        """Whether any run, finished or not, trains under privacy."""
        is_private_spec = self.provenance.get_spec_value("privacy") is not None
        if not self.runs:
            return is_private_spec
        return any(run.privacy or uses_privacy(run.params, default=is_private_spec) for run in self.runs)

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a row for each run and scored corpus, and one with missing scores for a run that has none.

        The columns are run_id, status, corpus, each score that a run has (uar, ..., or ccc, ..., ccc_arousal), clips,
        variant, each key that was varied, and speaker_overlap if an official split has any.
        """
        from sser_hpc.workspace.dataframe import build_dataframe  # pandas is slow to import

        return build_dataframe(self)


def parse_results(content: dict[str, Any]) -> Results:
    """Validate `content`, the JSON object of a results.json."""
    return Results.model_validate(content)


def _read_record(file: Path, record_type: type[RecordT], supported_format: int) -> RecordT | None:
    try:
        content = read_json(file)
        if content is None:
            return None
        if isinstance(content, dict):
            check_format(file, content.get("format", 1), supported_format)
        return record_type.model_validate(content)
    except ValueError as error:
        raise UserError(f"{file} is not a valid {file.name}: {error}") from None


def read_results(experiment_directory: Path) -> Results | None:
    """Return the results.json of `experiment_directory`, or None if it has none."""
    return _read_record(experiment_directory / paths.RESULTS_FILE, Results, RESULTS_FORMAT)


def load_results(directory: str | os.PathLike[str]) -> Results:
    """Return the results.json of the experiment in `directory`. Raises UserError if it has none."""
    results = read_results(expand_path(directory))
    if results is None:
        raise UserError(
            f"{directory} has no {paths.RESULTS_FILE}: it is not an experiment directory, "
            "or no launch of it has finished."
        )
    return results


def read_run_record(run_directory: Path) -> RunRecord | None:
    """Return the run.json of `run_directory`, or None if it has none."""
    return _read_record(run_directory / paths.RUN_FILE, RunRecord, RUN_FORMAT)


def write_run_record(run_directory: Path, record: RunRecord) -> None:
    """Write `record` as the run.json of `run_directory`."""
    write_json(run_directory / paths.RUN_FILE, {"format": record.format_number, **record.to_json()})
