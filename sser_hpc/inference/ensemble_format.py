"""Model format 2: several models whose predictions are averaged. Writing one does not import torch.

`members` in model.json has the member-specific fields. The tensors of member i have the prefix `members/i/`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy

from sser_hpc.errors import UserError
from sser_hpc.files import read_json, write_bytes, write_json
from sser_hpc.label_types import get_model_label_type
from sser_hpc.label_types.calibration import add_temperature
from sser_hpc.workspace import paths

ENSEMBLE_FORMAT = 2
_SHARED_FIELDS = (
    *("method", "synthetic", "classes", "corpus_classes", "merge", "target", "target_speakers"),
    *("adapted_to", "public", "features"),
)
_ENSEMBLE_FIELDS = (
    "format",
    "sources",
    "privacy",
    "calibration",
    "members",
    "label_type",
    "primary_metric",
    *_SHARED_FIELDS,
)
Array = TypeVar("Array")
Description = dict[str, Any]


def split_members(description: Description, tensors: Mapping[str, Array]) -> list[tuple[Description, dict[str, Array]]]:
    """Split a model's `description` and `tensors` by member. A model without `members` has one."""
    if description["format"] < ENSEMBLE_FORMAT or "members" not in description:
        return [(description, dict(tensors))]
    shared_fields = {key: value for key, value in description.items() if key != "members"}
    members = []
    for index, fields in enumerate(description["members"]):
        prefix = f"members/{index}/"
        member_tensors = {
            name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
        }
        members.append((shared_fields | fields, member_tensors))
    return members


def _merge_sources(descriptions: Sequence[Description]) -> dict[str, dict[str, list[str] | None]]:
    """Merge `sources`: a speaker is `seen` if any member lists it. `seen` stays null for private models."""
    sources = {}
    for corpus in descriptions[0]["sources"]:
        entries = [description["sources"][corpus] for description in descriptions]
        is_private = any(entry["seen"] is None for entry in entries)
        sources[corpus] = {
            "seen": None if is_private else sorted({speaker for entry in entries for speaker in entry["seen"]}),
            "unseen": sorted(set.intersection(*(set(entry["unseen"]) for entry in entries))),
        }
    return sources


def check_members(model_directories: Sequence[Path]) -> None:
    """Raise UserError unless the models in `model_directories` can be averaged."""
    descriptions = [
        description
        for path in model_directories
        for description, _ in split_members(read_json(path / paths.MODEL_FILE), {})
    ]
    for field in (*_SHARED_FIELDS, "scaling"):
        if any(description.get(field) != descriptions[0].get(field) for description in descriptions):
            raise UserError(f"the models differ in `{field}`, so their predictions cannot be averaged.")
    if len(set(map(get_model_label_type, descriptions))) > 1:
        raise UserError("the models differ in `label_type`, so their predictions cannot be averaged.")


def write_ensemble_model(
    directory: Path, model_directories: Sequence[Path], privacy: Description | None, temperature: float | None = None
) -> None:
    """Write the ensemble of `model_directories`, which pass `check_members`, to `directory` with their `privacy`.

    A model that is itself an ensemble contributes each of its members. `temperature` applies to the mean of their
    uncalibrated probabilities: their own temperatures are dropped, since those could change the mean's top class.
    """
    members = [
        member
        for path in model_directories
        for member in split_members(
            read_json(path / paths.MODEL_FILE), safetensors.numpy.load_file(path / paths.WEIGHTS_FILE)
        )
    ]
    descriptions = [description for description, _ in members]
    label_type = get_model_label_type(descriptions[0])
    tensors = {
        f"members/{index}/{name}": tensor
        for index, (_, member_tensors) in enumerate(members)
        for name, tensor in member_tensors.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    write_bytes(directory / paths.WEIGHTS_FILE, safetensors.numpy.save(tensors))
    ensemble_description = {
        "format": max(ENSEMBLE_FORMAT, *(description["format"] for description in descriptions)),
        "label_type": label_type.name,
        "primary_metric": descriptions[0].get("primary_metric", label_type.primary_metric),
        **{field: descriptions[0][field] for field in _SHARED_FIELDS},
        "sources": _merge_sources(descriptions),
        "privacy": privacy,
        "members": [
            {key: value for key, value in description.items() if key not in _ENSEMBLE_FIELDS}
            for description in descriptions
        ],
    }
    write_json(directory / paths.MODEL_FILE, add_temperature(ensemble_description, temperature))
