"""Complete runs in this process, on small synthetic corpora whose features are extracted once."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from sser_hpc.corpora.index import index_corpus
from sser_hpc.corpora.speech_synthesis import write_audio
from sser_hpc.corpora.task import build_task
from sser_hpc.execution import runs
from sser_hpc.features.extraction import extract_entries
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.store import FeatureStore, write_shard
from sser_hpc.label_types.calibration import apply_temperature
from sser_hpc.methods.interface import TrainingContext, restrict_to_corpus_classes
from sser_hpc.methods.registry import get_method
from sser_hpc.spec.loader import load_spec
from tests.helpers import ROOT, SMALL_DATA, read_csv

CPU = torch.device("cpu")


@dataclass
class FinishedRun:
    context: TrainingContext

    @property
    def record(self):
        return json.loads((self.context.directory / "run.json").read_text())

    @property
    def predictor(self):
        description = json.loads((self.context.directory / "model/model.json").read_text())
        tensors = safetensors.torch.load_file(self.context.directory / "model/weights.safetensors")
        return get_method(description["method"]).load(description, tensors, CPU)

    def assert_saved_model_matches_predictions(self):
        """Assert that the saved model gives the probabilities in predictions.csv."""
        task = self.context.task
        store = self.context.store
        rows = {row["path"]: row for row in read_csv(self.context.directory / "predictions.csv")}
        for clips in filter(None, [task.test, task.target]):
            expected = [[float(rows[clip.path][f"p_{name}"]) for name in task.classes] for clip in clips]
            actual = restrict_to_corpus_classes(task, clips, self.predictor.predict_probabilities(clips, store))
            actual = apply_temperature(actual.astype(float), self.record["temperature"])
            np.testing.assert_allclose(actual, expected, atol=1e-4)
            assert len(self.predictor.compute_embeddings(clips, store)) == len(clips)


@pytest.fixture(scope="session")
def create_context(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("cache")
    shards = {}

    def extract_shard(corpus, features, copy_index):
        key = (corpus.name, features.model_dump_json(), copy_index)
        if key not in shards:
            shards[key] = cache_directory / f"{len(shards)}.h5"
            write_audio(corpus, 0)
            items = [
                ExtractionItem.from_degraded_clip(clip, copy_index) if copy_index else ExtractionItem.from_clip(clip)
                for clip in corpus.clips
            ]
            write_shard(shards[key], extract_entries(items, features))
        return shards[key]

    def create_context(spec_path, *overrides):
        spec = load_spec(ROOT / Path(spec_path), [*SMALL_DATA, *overrides])
        corpora = {name: index_corpus(name, name, spec.data, cache_directory) for name in spec.corpora}
        store = FeatureStore(
            [
                extract_shard(corpus, spec.features, copy_index)
                for corpus in corpora.values()
                for copy_index in range(1 + max(spec.probe.copies, spec.feature_copies.degraded_count))
            ]
        )
        return TrainingContext(
            spec, build_task(spec, corpora, store.extraction_index), store, tmp_path_factory.mktemp("run"), CPU, 1e9
        )

    return create_context


@pytest.fixture(scope="session")
def run_spec(create_context):
    def run_spec(spec_path, *overrides):
        context = create_context(spec_path, *overrides)
        list(runs.perform_run_alone(context, synthetic=True))
        return FinishedRun(context)

    return run_spec


@pytest.fixture(scope="session")
def small_encoder(tmp_path_factory):
    """Overrides for an untrained HuBERT in a local directory."""
    from tests.features.test_encoder import save_small_model

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    save_small_model(directory, "hubert", num_conv_pos_embeddings=16)
    return ["features.set=encoder", f"features.encoder.model={directory}", "features.encoder.precision=float32"]
