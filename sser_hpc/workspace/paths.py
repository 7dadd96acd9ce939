"""The name of every file and directory in a workspace.

OUT/NAME-KEY/                 an experiment, with a directory for each run or trial
OUT/NAME-KEY/launches/TIME/   one launch of it
OUT/NAME-KEY/RUN/model/       a run's model
OUT/code/KEY/                 the package as it was at submission
OUT/cache/                    corpus indexes, synthetic corpora and, unless the site moves them, features
"""

from pathlib import Path

# An output is written under this suffix, and published by renaming.
PARTIAL_SUFFIX = ".partial"

# In a workspace.
CACHE_DIRECTORY = "cache"
CODE_DIRECTORY = "code"
SALT_FILE = ".salt"
COMPARISON_FILE = "comparison.html"

# In a cache.
FEATURES_DIRECTORY = "features"
INDEX_DIRECTORY = "index"
SYNTHETIC_DIRECTORY = "synthetic"

# In an experiment.
SPEC_FILE = "spec.yaml"
PROVENANCE_FILE = "provenance.json"
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
WINNER_FILE = "winner.yaml"
STUDY_JOURNAL_FILE = "optuna-journal.log"
LAUNCHES_DIRECTORY = "launches"
SWEEP_DIRECTORY = "sweep"
EVENTS_DIRECTORY = "tensorboard"
EVENT_FILE_PREFIX = "events.out.tfevents."  # in a run's subdirectory of EVENTS_DIRECTORY
TRIAL_PREFIX = "trial-"
EXPLANATION_PREFIX = "explanation-"
ENSEMBLE_PREFIX = "ensemble-"

# In an ensemble's directory, beside PREDICTIONS_FILE and MODEL_DIRECTORY.
ENSEMBLE_FILE = "ensemble.json"

# In an explanation's directory.
EXPLANATION_FILE = "explanation.json"

# In an experiment's LAUNCHES_DIRECTORY, beside the launches.
CLIP_PATHS_FILE = "paths.json"
PRIVACY_ACCOUNTING_FILE = "privacy-accounting.json"
REPORT_STAMP_FILE = "report.json"
SUBMISSION_CLAIM = "submission"

# In a launch.
PLAN_FILE = "plan.json"
INPUTS_FILE = "inputs.json"
JOBS_FILE = "jobs.json"
ARGUMENTS_FILE = "arguments.json"
LAUNCHER_FILE = "launcher.json"
FINISHED_MARKER = "finished"
CANCELLED_MARKER = "cancelled"
FAILURES_DIRECTORY = "failures"
HEARTBEATS_DIRECTORY = "heartbeats"
RENDEZVOUS_DIRECTORY = "meetings"
USAGE_DIRECTORY = "usage"
LOGS_DIRECTORY = "logs"
LOCAL_LOG_FILE = "local.out"  # in LOGS_DIRECTORY

# In a run or trial.
RUN_FILE = "run.json"
TRIAL_FILE = "trial.json"
REPEAT_PREFIX = "repeat-"
METRICS_FILE = "metrics.jsonl"
PREDICTIONS_FILE = "predictions.csv"
EXCLUDED_CLIPS_FILE = "left_out.json"
UNCALIBRATED_FILE = "uncalibrated.npz"
EMBEDDINGS_FILE = "embeddings.npz"
AUDIT_FILE = "audit.json"
MODEL_DIRECTORY = "model"
CHECKPOINT_FILE = "checkpoint.safetensors"
SERVER_CHECKPOINT_FILE = "checkpoint-server.safetensors"
PRETRAINING_CHECKPOINT_FILE = "checkpoint-pretraining.safetensors"
REPEAT_PROGRESS_MARKER = "checkpoint-repeats"  # matches CHECKPOINT_PATTERN, so a restart counts it as progress
CHECKPOINT_PATTERN = "checkpoint*"
LEDGER_PATTERN = "ledger-*.json"

# In a model.
MODEL_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"


def get_partial_directory(output_directory: Path) -> Path:
    """Return the directory in which `output_directory` is written until it is published."""
    return output_directory.with_name(output_directory.name + PARTIAL_SUFFIX)


def get_trial_directory(experiment_directory: Path, trial_index: int) -> Path:
    """Return the published directory of trial `trial_index` in `experiment_directory`."""
    return experiment_directory / f"{TRIAL_PREFIX}{trial_index:03}"


def get_trial_index(trial_name: str) -> int:
    """Return the index of the trial whose directory is named `trial_name`."""
    return int(trial_name.removeprefix(TRIAL_PREFIX))


def get_failure_file(launch_directory: Path, output_name: str) -> Path:
    """Return the file in `launch_directory` that records why the output named `output_name` failed."""
    return launch_directory / FAILURES_DIRECTORY / f"{output_name}.json"


def get_process_heartbeat_file(launch_directory: Path, process_key: str) -> Path:
    """Return the heartbeat file in `launch_directory` of the worker process that `process_key` identifies."""
    return launch_directory / HEARTBEATS_DIRECTORY / f"process-{process_key}.json"


def get_task_heartbeat_file(launch_directory: Path, stage_name: str, task_index: int, rank: int) -> Path:
    """Return the heartbeat file in `launch_directory` of `rank` in the array task `task_index` of `stage_name`."""
    return launch_directory / HEARTBEATS_DIRECTORY / f"task-{stage_name}-{task_index}-{rank}.json"


def list_task_heartbeat_files(launch_directory: Path) -> list[Path]:
    """Return the heartbeat files of all tasks in `launch_directory`."""
    return sorted((launch_directory / HEARTBEATS_DIRECTORY).glob("task-*.json"))


def get_assignment_file(rendezvous_directory: Path, worker_id: str, index: int) -> Path:
    """Return the file in `rendezvous_directory` for assignment `index` of the sweep worker `worker_id`."""
    return rendezvous_directory / f"assignment-{worker_id}-{index}.json"


def get_client_checkpoint_file(run_directory: Path, client_index: int) -> Path:
    """Return the checkpoint of client `client_index` in `run_directory`."""
    return run_directory / f"checkpoint-client-{client_index}.safetensors"


def get_selection_file(run_directory: Path, client_index: int) -> Path:
    """Return the feature selection of client `client_index` in `run_directory`."""
    return run_directory / f"selection-{client_index}.json"


def get_ledger_file(run_directory: Path, client_index: int) -> Path:
    """Return the privacy ledger of client `client_index` in `run_directory`."""
    return run_directory / LEDGER_PATTERN.replace("*", str(client_index))


def find_ledger_files(run_directory: Path) -> dict[int, Path]:
    """Return the privacy ledgers that exist in `run_directory`, by client index."""
    return {int(file.stem.rpartition("-")[2]): file for file in run_directory.glob(LEDGER_PATTERN)}
