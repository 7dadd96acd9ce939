"""The ONNX model that mirrors `Model.predict` on one recording.

Format 1 has the input `waveform`, or else the extractor's arrays, and the output `probabilities` or `values`. Each
value of its metadata is JSON.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from sser_hpc import __version__
from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import UserError
from sser_hpc.features import audio
from sser_hpc.features.combination import EXTRA_VECTOR, read_vector
from sser_hpc.features.graphs.trimming import build_trimmed_waveform
from sser_hpc.graphs.array import GraphArray
from sser_hpc.graphs.builder import GraphBuilder
from sser_hpc.inference.ensemble import EnsemblePredictor
from sser_hpc.inference.ensemble_format import split_members
from sser_hpc.inference.model import Model
from sser_hpc.inference.recordings import InMemoryFeatureStore
from sser_hpc.label_types.calibration import apply_temperature
from sser_hpc.methods.graph_context import GraphContext
from sser_hpc.spec.features import FeaturesConfig

EXPORT_FORMAT = 1
WAVEFORM_INPUT = "waveform"


def accepts_waveform(features: FeaturesConfig) -> bool:
    """Return whether a graph can compute every set of `features`."""
    return all(part.extractor.build_graph for part in features.parts.values())


def _build_features(wave: GraphArray, features: FeaturesConfig) -> dict[str, Any]:
    parts = list(features.parts.values())
    arrays, *extra_arrays = (part.extractor.build_graph(wave, part) for part in parts if part.extractor.build_graph)
    vectors = [
        read_vector(extra.__getitem__, part.extractor) for extra, part in zip(extra_arrays, parts[1:], strict=True)
    ]
    return {**arrays, EXTRA_VECTOR: np.concatenate(vectors, axis=1)} if vectors else arrays


def _add_feature_inputs(graph: GraphBuilder, example_arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    arrays = {}
    for name, example in example_arrays.items():
        row_count: int | str = 1 if len(example) == 1 else f"{name}_row_count"
        arrays[name] = graph.add_input(name, example.dtype, [row_count, *example.shape[1:]]).astype(np.float32)
    return arrays


def _build_outputs(model: Model, context: GraphContext) -> np.ndarray:
    """Mirror `Model.predict_probabilities`."""
    members = model.predictor.members if isinstance(model.predictor, EnsemblePredictor) else [model.predictor]
    class_mask = np.isin(model.classes, model.corpora.get(context.clip.corpus, model.classes))
    outputs = []
    for member, (description, _) in zip(members, split_members(model.description, {}), strict=True):
        if not hasattr(member, "build_graph"):
            raise UserError(
                f"This model cannot be exported: the predictor of the method `{model.description['method']}`, "
                f"{type(member).__name__}, has no `build_graph` method."
            )
        member_context = replace(context, architecture=description.get("architecture"))
        outputs.append(model.label_type.mask_classes(member.build_graph(member_context), class_mask))
    return apply_temperature(np.concatenate(outputs).mean(axis=0, keepdims=True), model.temperature)


def _build_metadata(model: Model, corpus: str) -> dict[str, str]:
    """Select fields one by one, since model.json also has speaker ids and an encoder's directory."""
    metadata = {
        "format": EXPORT_FORMAT,
        "sser_hpc_version": __version__,
        "method": model.description["method"],
        "label_type": model.label_type.name,
        "classes": model.classes,
        "corpus": corpus or None,
        "input": WAVEFORM_INPUT if accepts_waveform(model.features) else "features",
        "sample_rate": audio.SAMPLE_RATE,
        "min_seconds": audio.MIN_SECONDS,
        "max_seconds": audio.MAX_SECONDS,
        "temperature": model.temperature,
        "synthetic": model.description["synthetic"],
        "privacy": model.privacy,
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def build_onnx_model(model: Model, corpus: str, example_arrays: Mapping[str, np.ndarray]) -> ir.Model:
    """Return the graph of `model` with the scaling and classes of `corpus`, which may be empty.

    `example_arrays` are the features of any recording of more than one frame.
    """
    graph = GraphBuilder()
    is_usable = graph.add_constant(True)
    if accepts_waveform(model.features):
        samples = graph.add_input(WAVEFORM_INPUT, np.float32, ["sample_count"])
        wave, is_usable = build_trimmed_waveform(samples, model.features.trim_db)
        arrays = _build_features(wave, model.features)
    else:
        arrays = _add_feature_inputs(graph, example_arrays)
    clip = Clip(corpus, "", "", "", digest="0")
    store = InMemoryFeatureStore({clip.digest: arrays})
    example_store = InMemoryFeatureStore({clip.digest: dict(example_arrays)})
    outputs = _build_outputs(model, GraphContext(graph, clip, store, example_store))
    return graph.build_model(
        "probabilities" if model.label_type.has_classes else "values",
        np.where(is_usable, outputs[0], np.nan),
        [len(model.classes)],
        _build_metadata(model, corpus),
    )
