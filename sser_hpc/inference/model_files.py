"""A model on disk.

Format 1: a directory with `weights.safetensors` and `model.json`. It contains no code or paths, so it can be moved.
Format 2 is that of an ensemble: see `ensemble_format`. Format 3 is either of them with something that release 0.2.0
would misread: a `label_type` other than classification, `class_aware_scaling`, or a `calibration`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from sser_hpc.corpora.task import Task
from sser_hpc.errors import UserError
from sser_hpc.features.extractors.registry import get_extractor
from sser_hpc.federated.partitioning import get_source_names
from sser_hpc.files import check_format, write_bytes, write_json
from sser_hpc.inference.ensemble import EnsemblePredictor
from sser_hpc.inference.ensemble_format import split_members
from sser_hpc.label_types import get_label_type, get_model_label_type
from sser_hpc.label_types.calibration import add_temperature, read_temperature
from sser_hpc.methods.interface import Predictor, TrainingResult
from sser_hpc.methods.registry import get_method
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.spec.schema import Spec
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import read_results

LATEST_FORMAT = 3
_CLASS_AWARE_FORMAT = 3


def _describe_sources(spec: Spec, task: Task) -> dict[str, dict[str, list[str] | None]]:
    """List each source's `seen` and `unseen` speakers. A private model must not reveal its training speakers."""
    sources = {}
    for corpus in sorted(get_source_names(spec, task)):
        seen = {clip.speaker for clip in task.train + task.validation if clip.corpus == corpus}
        unseen = {clip.speaker for clip in task.test if clip.corpus == corpus} - seen
        sources[corpus] = {"seen": None if spec.privacy else sorted(seen), "unseen": sorted(unseen)}
    return sources


def describe_public_corpora(task: Task) -> str | None:
    """Return the names of the public corpora of `task`, separated by commas, or None if it has none."""
    return ", ".join(dict.fromkeys(clip.corpus for clip in task.public)) or None


def save_model(
    directory: Path,
    spec: Spec,
    task: Task,
    result: TrainingResult,
    *,
    synthetic: bool,
    is_adapted: bool = False,
    temperature: float | None = None,
) -> None:
    """Write the model in `result`, trained on `task` under `spec`, to `directory`.

    `synthetic` marks generated data. `is_adapted` marks a use of the target's audio that `spec` does not show.
    `temperature` calibrates the probabilities.
    """
    directory.mkdir(exist_ok=True)
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in result.tensors.items()}
    write_bytes(directory / paths.WEIGHTS_FILE, safetensors.torch.save(tensors))
    description = {
        "format": get_label_type(task.label_type).model_format,
        "method": spec.method,
        "synthetic": synthetic,
        "label_type": task.label_type,
        "primary_metric": spec.data.metric or get_label_type(task.label_type).primary_metric,
        "classes": task.classes,
        "corpus_classes": task.corpus_classes,
        "merge": spec.data.merge,
        "sources": _describe_sources(spec, task),
        "target": task.target[0].corpus if task.target else None,
        # The run checked that these are not its sources' speakers, unless it is leaky.
        "target_speakers": [] if spec.data.leaky else sorted({clip.speaker for clip in task.target}),
        "adapted_to": task.target[0].corpus if spec.adapts or is_adapted else None,
        "public": describe_public_corpora(task),
        "features": spec.features.model_dump(),
        "privacy": None,
        **result.description,
    }
    if any("class_reference/" in name for name in tensors):
        description |= {"format": _CLASS_AWARE_FORMAT, "class_aware_scaling": True}
    write_json(directory / paths.MODEL_FILE, add_temperature(description, temperature))


def has_class_aware_scaling(description: Mapping[str, Any]) -> bool:
    """Return whether the model of `description`, or each of its members, can scale a clip without its speaker."""
    return all(member.get("class_aware_scaling") for member in description.get("members", [description]))


def find_model(path: Path) -> Path:
    """Return the model directory for `path`: a model, a run, or an experiment with one ensemble or best run."""
    if path.name in (paths.MODEL_FILE, paths.WEIGHTS_FILE):
        path = path.parent
    for directory in path, path / paths.MODEL_DIRECTORY:
        if (directory / paths.MODEL_FILE).is_file():
            return directory
    results = read_results(path) if path.is_dir() else None
    if results is None:
        raise UserError(
            f"{path} is not a model: give a directory that contains {paths.MODEL_FILE}, or a finished experiment."
        )
    ensembles = [path / ensemble.model for ensemble in results.ensembles or []]
    if len(ensembles) > 1:
        raise UserError(
            f"{path} has {len(ensembles)} ensembles: select one by variant or fold, or name one model, "
            f"such as {ensembles[0]}."
        )
    if ensembles:
        return ensembles[0]
    models = {run.id: path / run.model for run in results.runs if run.model}
    if not models:
        raise UserError(f"The experiment {path} has no trained model.")
    if results.best is None:
        raise UserError(
            f"{path} is a grid: select a run by variant, seed and fold, or name one run's model, "
            f"such as {next(iter(models.values()))}."
        )
    return models[results.best]


def _load_predictor(description: dict[str, Any], tensors: Mapping[str, Tensor], device: torch.device) -> Predictor:
    get_extractor(description["features"]["set"])  # raises if its package is not installed
    members = [
        get_method(member_description["method"]).load(member_description, weights, device)
        for member_description, weights in split_members(description, tensors)
    ]
    if not members:
        raise ValueError("`members` is empty")
    return members[0] if len(members) == 1 else EnsemblePredictor(members, get_model_label_type(description))


def _select_float32(_: str, part: FeaturesConfig) -> FeaturesConfig:
    return part.model_copy(update={"encoder": part.encoder.model_copy(update={"precision": "float32"})})


def read_model(
    directory: Path, device: torch.device, *, force_float32: bool = False
) -> tuple[dict[str, Any], Predictor]:
    """Return the description of the model in `directory`, and its predictor on `device`.

    `force_float32` overrides the `precision` of its encoders.
    """
    try:
        description = json.loads((directory / paths.MODEL_FILE).read_bytes())
        check_format(directory / paths.MODEL_FILE, description["format"], LATEST_FORMAT)
        read_temperature(description)  # raises if it is invalid
        if force_float32:
            features = FeaturesConfig.model_validate(description["features"])
            description["features"] = features.replace_parts(_select_float32).model_dump()
        with torch.random.fork_rng(devices=[]):  # building a network draws from the caller's generator
            return description, _load_predictor(
                description, safetensors.torch.load_file(directory / paths.WEIGHTS_FILE), device
            )
    except torch.OutOfMemoryError:
        raise
    except (FileNotFoundError, safetensors.SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line}"
        raise UserError(f"The model in {directory} is damaged or incomplete ({cause}). Copy it again.") from None
