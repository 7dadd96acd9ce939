"""`evaluate` and `explain` read the feature cache and add to it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sser_hpc.cli.model_options import load_model
from sser_hpc.execution.model_cache import open_model_cache
from sser_hpc.features.cache import FeatureCache, is_shard_intact
from sser_hpc.features.extraction import extract_entries
from sser_hpc.inference import cached_features
from sser_hpc.inference.evaluation import evaluate_model, open_corpus
from sser_hpc.inference.model import Model
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, launch_spec, write_manifest, write_tone_corpus

pytestmark = pytest.mark.xdist_group("cached_features")


@pytest.fixture(scope="module")
def experiment_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workspace")
    source = write_manifest(directory / "source.csv", write_tone_corpus(directory / "audio", "abcd"))
    target = write_manifest(directory / "target.csv", write_tone_corpus(directory / "audio", "ef", base_frequency=230))
    (directory / "probe.yaml").write_text(
        f"method: probe\nfeatures: {{set: logmel}}\ndata: {{source: [{source}], target: {target}}}\n"
    )
    return launch_spec(directory / "probe.yaml", directory / "runs").directory


@pytest.fixture
def model(experiment_directory):
    return Model(experiment_directory)


@pytest.fixture
def manifest(tmp_path):
    return str(write_manifest(tmp_path / "new.csv", write_tone_corpus(tmp_path / "audio", "gh", base_frequency=310)))


@pytest.fixture
def extracted_paths(monkeypatch):
    paths = []

    def record_extraction(items, *arguments, **options):
        paths.extend(Path(item.path) for item in items)
        return extract_entries(items, *arguments, **options)

    monkeypatch.setattr(cached_features, "extract_entries", record_extraction)
    return paths


def open_cache(model, output_directory=None, **site_options):
    return open_model_cache(model.directory, model.features, output_directory, SiteConfig(**site_options))


def test_evaluate_reads_the_features_of_the_launch_that_trained_the_model(experiment_directory, model, extracted_paths):
    target = str(experiment_directory.parents[1] / "target.csv")
    evaluation = evaluate_model(model, target, cache=open_cache(model))
    assert extracted_paths == []
    np.testing.assert_array_equal(evaluation.probabilities, evaluate_model(model, target).probabilities)


def test_a_name_is_looked_up_in_the_given_output_directory(experiment_directory, model):
    named_model = load_model(Path("probe"), False, None, None, None, experiment_directory.parent)
    assert named_model.directory == model.directory


def test_launch_reads_the_features_that_evaluate_added(tmp_path, model, manifest):
    evaluate_model(model, manifest, cache=open_cache(model, tmp_path / "runs"))
    spec = load_spec(ROOT / "jobs/extract.yaml", [f"data={{source: {manifest}, target: null}}"])
    [step] = plan_experiment(spec, SiteConfig(), tmp_path / "runs", save=False).steps
    assert is_shard_intact(step.output)


def test_evaluate_replaces_a_corrupt_shard(tmp_path, model, manifest):
    expected = evaluate_model(model, manifest, cache=open_cache(model, tmp_path)).probabilities
    [file] = tmp_path.glob("cache/features/*/*/shard.h5")
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(
        evaluate_model(model, manifest, cache=open_cache(model, tmp_path)).probabilities, expected
    )


def test_evaluate_reads_an_unwritable_cache_and_extracts_the_rest(
    tmp_path, model, manifest, extracted_paths, monkeypatch
):
    rows = write_tone_corpus(tmp_path / "audio", "gh", base_frequency=310)
    evaluate_model(model, str(write_manifest(tmp_path / "part.csv", rows[1:])), cache=open_cache(model, tmp_path))
    expected = evaluate_model(model, manifest).probabilities
    extracted_paths.clear()
    cache = open_cache(model, tmp_path)
    publish_shard = FeatureCache._publish_shard

    def deny_cache_writes(self, shard_directory, entries):  # file modes do not restrict root
        if shard_directory.parent == cache.directory:
            raise PermissionError
        publish_shard(self, shard_directory, entries)

    monkeypatch.setattr(FeatureCache, "_publish_shard", deny_cache_writes)
    np.testing.assert_array_equal(evaluate_model(model, manifest, cache=cache).probabilities, expected)
    assert extracted_paths == [rows[0][0]]


@pytest.mark.parametrize("has_runs_directory", [False, True])
def test_copied_experiment_uses_the_runs_directory_if_it_exists(
    tmp_path, experiment_directory, monkeypatch, has_runs_directory
):
    model = Model(shutil.copytree(experiment_directory, tmp_path / "downloads/experiment"))
    monkeypatch.chdir(tmp_path)
    if has_runs_directory:
        (tmp_path / "runs").mkdir()
        assert open_cache(model).directory.parent == tmp_path / "runs/cache/features"
    else:
        assert open_cache(model) is None


def test_site_cache_takes_precedence_over_the_workspace(tmp_path, model):
    assert open_cache(model, cache=str(tmp_path)).directory.parent == tmp_path / "features"


def test_features_in_memory_equal_those_extracted_without_a_cache(tmp_path, model, manifest):
    soundfile.write(tmp_path / "audio/g-anger-0.wav", np.zeros(8000), 16_000)
    with open_corpus(model, manifest, None) as (corpus, _):
        clips = model.assign_corpora(corpus.clips)
    indexed_clips = {clip.digest: indexed for clip, indexed in zip(clips[1:], corpus.clips[1:], strict=True)}
    expected_clips, expected_features, expected_excluded = model.load_features(clips)
    usable_clips, features, excluded = cached_features.load_features_in_memory(
        model, clips, indexed_clips, open_cache(model, tmp_path)
    )
    assert (usable_clips, excluded) == (expected_clips, expected_excluded)
    np.testing.assert_equal(features, expected_features)
