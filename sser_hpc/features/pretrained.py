"""Locating a pretrained encoder's files, and pinning its revision so that different weights never share a cache key."""

import json
import math
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from sser_hpc.errors import UserError
from sser_hpc.files import compute_key, expand_path, hash_file
from sser_hpc.spec.encoder import EncoderConfig

FAMILIES = ("whisper", "wav2vec2", "hubert", "wavlm")
_MODEL_CONFIG_FILE = "config.json"
# A feature extractor saves the first. Since transformers 5, a processor saves only the second.
_PREPROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
# In order of preference. transformers reads the second format with `weights_only`, so neither can run code.
_WEIGHT_FILE_PATTERNS = [
    ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"],
]


def _is_local_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or model.count("/") > 1 or Path(model).is_dir()


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files of the preferred weight format in `directory`, including any index of its shards."""
    files_by_format = (
        sorted(file for pattern in patterns for file in directory.glob(pattern)) for patterns in _WEIGHT_FILE_PATTERNS
    )
    return next(filter(None, files_by_format), [])


def _list_preprocessor_files(directory: Path) -> list[Path]:
    return [directory / name for name in _PREPROCESSOR_FILES if (directory / name).is_file()]


def _has_model_files(directory: Path) -> bool:
    has_config = (directory / _MODEL_CONFIG_FILE).is_file()
    return has_config and bool(list_weight_files(directory)) and bool(_list_preprocessor_files(directory))


@cache
def _hash_file_version(file: Path, *_: int) -> str:
    return hash_file(file)


def _hash_file(file: Path) -> str:
    """Memoised by size and change time, so that a long-lived process sees a file that was rewritten."""
    stat = file.stat()
    return _hash_file_version(file, stat.st_size, stat.st_ctime_ns)


def _hash_model_files(directory: Path) -> str:
    if not _has_model_files(directory):
        raise UserError(
            f"features.encoder.model: {directory} is not a directory with {_MODEL_CONFIG_FILE}, model.safetensors and "
            f"{' or '.join(_PREPROCESSOR_FILES)}. Call `save_pretrained` on the model, and on its feature extractor "
            "or processor."
        )
    files = [directory / _MODEL_CONFIG_FILE, *_list_preprocessor_files(directory), *list_weight_files(directory)]
    return compute_key([_hash_file(file) for file in files])


@cache
def _find_snapshot(model: str, revision: str | None, download: bool) -> Path | None:
    """Return the snapshot directory of `model`. One in the Hugging Face cache is used without a request to the hub."""
    from huggingface_hub import snapshot_download

    failure_reason = "the repository has no speech encoder files"
    offline_modes = (True, False) if download else (True,)
    for offline in offline_modes:
        for patterns in _WEIGHT_FILE_PATTERNS:
            try:
                required_patterns = [_MODEL_CONFIG_FILE, *_PREPROCESSOR_FILES, *patterns]
                directory = Path(
                    snapshot_download(
                        model, revision=revision, allow_patterns=required_patterns, local_files_only=offline
                    )
                )
            except Exception as error:  # hub, HTTP and file system errors have no common base class
                failure_reason = str(error).strip().partition("\n")[0]
                if not offline:
                    break
            else:
                if _has_model_files(directory):
                    return directory
    if download:
        raise UserError(
            f"features.encoder.model: cannot fetch `{model}` from Hugging Face ({failure_reason:.200}). "
            "Check the name, or copy the model here and give its directory."
        )
    return None


def read_config(directory: Path) -> dict[str, Any]:
    """Return the configuration of the model in `directory`, which must be of one of `FAMILIES`."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
        family = config["model_type"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{directory / 'config.json'} is not a model configuration: expected JSON with `model_type`."
        ) from None
    if family not in FAMILIES:
        raise UserError(
            f"features.encoder.model: {directory} holds a `{family}` model. Give one of: {', '.join(FAMILIES)}."
        )
    return config


def check_missing_weights(directory: Path, missing_keys: Collection[str]) -> None:
    """Raise UserError if loading the model in `directory` left `missing_keys` without values."""
    if missing_keys:
        raise UserError(f"the encoder in {directory} lacks {len(missing_keys)} weights, such as {min(missing_keys)}.")


def _resolve_frozen_layers(settings: EncoderConfig, last_layer: int) -> int | None:
    if settings.output != "states":
        return None
    frozen_layers = settings.frozen_layers or max(1, last_layer // 2)
    if frozen_layers > last_layer:
        raise UserError(
            f"features.encoder.frozen_layers is {frozen_layers}, but features.encoder.layers ends at {last_layer}."
        )
    return frozen_layers


def pin_encoder(settings: EncoderConfig, *, download: bool) -> EncoderConfig:
    """Return `settings` with the exact revision and the layers filled in.

    If the model is not available locally, it is downloaded if `download` is true. Otherwise `settings` is returned
    unchanged.
    """
    model = settings.model
    if _is_local_path(model):
        directory = expand_path(model).resolve()
        model = str(directory)
        revision = _hash_model_files(directory)
        if settings.revision not in (None, revision):
            raise UserError(
                f"The encoder in {directory} has changed: its revision is {revision}, not {settings.revision}."
            )
    else:
        snapshot_directory = _find_snapshot(model, settings.revision, download)
        if snapshot_directory is None:
            return settings
        directory = snapshot_directory
        revision = directory.name
    config = read_config(directory)
    layer_count = config.get("encoder_layers") or config.get("num_hidden_layers", 12)
    layers = settings.layers or list(range(math.ceil(layer_count / 3), math.ceil(2 * layer_count / 3) + 1))
    if max(layers) > layer_count:
        raise UserError(
            f"features.encoder.layers: `{settings.model}` has layers 1 to {layer_count}, but not {max(layers)}."
        )
    pinned = {"model": model, "revision": revision, "layers": layers}
    return settings.model_copy(update={**pinned, "frozen_layers": _resolve_frozen_layers(settings, max(layers))})


def get_encoder_directory(settings: EncoderConfig) -> Path:
    """Return the directory of the model in the pinned `settings`, downloading it if necessary."""
    directory = (
        Path(settings.model)
        if _is_local_path(settings.model)
        else _find_snapshot(settings.model, settings.revision, True)
    )
    assert directory is not None
    return directory
