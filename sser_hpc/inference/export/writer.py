"""Writing an exported model: it appears only after it has been verified."""

import os
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sser_hpc.errors import UserError
from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.inference.model import Model

_EXTRA_PACKAGES = ("onnx", "onnx_ir", "onnxscript")
_SUFFIX = ".onnx"
_MAX_EMBEDDED_BYTES = 2_000_000_000  # a protobuf message is limited to 2 GiB


@dataclass(frozen=True)
class ExportResult:
    """The files of an exported model, and how it was verified."""

    path: Path
    data_path: Path | None  # the weights, if they exceed 2 GB; it must stay beside `path`
    input_names: list[str]
    accepts_waveform: bool  # or else the arrays of `Model.extract_features`
    corpus: str | None  # whose scaling and classes the graph has
    max_difference: float  # from `predict`, on generated speech


def check_export_request(path: Path) -> None:
    """Raise UserError if the `export` extra is missing, or if `path` cannot be the output file."""
    if not all(map(find_spec, _EXTRA_PACKAGES)):
        raise UserError("Exporting needs the `export` extra: pip install 'sser-hpc[export]'")
    # The suffix also keeps a model's, an encoder's and a corpus's files from being overwritten.
    if path.suffix.lower() != _SUFFIX or path.is_dir():
        raise UserError(f"The output {path} must be a file whose name ends in {_SUFFIX}.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write {path}: {path.parent} is not a writable directory.")


def export_model(model_directory: Path, path: Path, corpus: str | None) -> ExportResult:
    """Write the graph of the model in `model_directory`, with the scaling and classes of `corpus`, to `path`."""
    check_export_request(path)
    import onnx_ir as ir

    from sser_hpc.inference.export.graph import accepts_waveform, build_onnx_model
    from sser_hpc.inference.export.verification import generate_speech, verify_export

    model = Model(model_directory, force_float32=True)
    corpus = model.resolve_corpus_name(corpus) if corpus else model.default_corpus
    onnx_model = build_onnx_model(model, corpus, model.extract_features(generate_speech(1.0), SAMPLE_RATE))
    input_names = [str(value.name) for value in onnx_model.graph.inputs]
    byte_count = sum(
        value.const_value.nbytes for value in onnx_model.graph.initializers.values() if value.const_value is not None
    )
    data_path = path.with_name(f"{path.name}.data") if byte_count > _MAX_EMBEDDED_BYTES else None
    # The graph refers to its data file by name, so both are staged under their final names.
    with tempfile.TemporaryDirectory(prefix=".export-", suffix=".tmp", dir=path.parent) as staging_name:
        staging_directory = Path(staging_name)
        ir.save(
            onnx_model, staging_directory / path.name, "protobuf", external_data=data_path.name if data_path else None
        )
        del onnx_model  # frees the weights before onnxruntime loads them
        max_difference = verify_export(model, corpus, staging_directory / path.name)
        for staged_path in staging_directory.iterdir():
            with staged_path.open("rb") as file:
                os.fsync(file.fileno())
        if data_path:
            path.unlink(missing_ok=True)  # an earlier graph must never be paired with these weights
            (staging_directory / data_path.name).replace(data_path)
        (staging_directory / path.name).replace(path)
    return ExportResult(path, data_path, input_names, accepts_waveform(model.features), corpus or None, max_difference)
