"""Combined feature sets, and extractors from the user's own module."""

import json
import sys
from functools import partial

import numpy as np
import pytest

from sser_hpc.errors import UserError
from sser_hpc.features.combination import CombinedStore
from sser_hpc.features.extraction import compute_features, extract_entries
from sser_hpc.features.extractors.registry import describe_features
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.store import FeatureStore, write_shard
from sser_hpc.inference.recordings import InMemoryFeatureStore
from sser_hpc.planning.shard_collector import get_extractor_directory
from sser_hpc.reasons import ExclusionCode
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.spec.loader import load_spec
from sser_hpc.training.vectors import read_clip_vector, read_column_weights
from tests.helpers import (
    ROOT,
    generate_tone,
    launch_spec,
    run_cli,
    write_manifest,
    write_tone,
    write_tone_corpus,
)

MODULE = """
import numpy as np
from sser_hpc.features.plugin import ExtractorPlugin

class Crossings(ExtractorPlugin):
    def __init__(self, scale=1):
        self.scale = scale

    def extract_features(self, waveform):
        rate = np.mean(waveform[1:] * waveform[:-1] < 0)
        return [self.scale * rate, len(waveform) if len(waveform) > 4000 else np.nan]

class Frames(ExtractorPlugin):
    def extract_features(self, waveform):
        return [[1, 10], [3, 10]]
"""
WAVE = generate_tone(400).astype(np.float32)
CROSSINGS = {"set": "plugin", "plugin": {"extractor": "lab_features:Crossings"}}


@pytest.fixture(autouse=True)
def module_file(tmp_path, monkeypatch):
    (tmp_path / "lab_features.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "lab_features.py"
    sys.modules.pop("lab_features", None)


def create_plugin_features(extractor, **options):
    return FeaturesConfig(set="plugin", plugin={"extractor": extractor, **options})


def test_a_plugin_gets_its_options():
    arrays = compute_features(WAVE, create_plugin_features("lab_features:Crossings", options={"scale": "16000"}))
    np.testing.assert_allclose(arrays["vector"], [[800, 8000]], rtol=0.02)


def test_the_vector_of_frames_is_their_mean_and_deviation():
    features = create_plugin_features("lab_features:Frames", output="frames")
    assert features.has_frames
    assert compute_features(WAVE, features)["vector"].tolist() == [[2, 10, 1, 0]]


@pytest.mark.parametrize(
    ("extractor", "options", "message"),
    [
        ("lab_features:Frames", {}, r"shape \(2, 2\)"),
        ("lab_features:Crossings", {"scael": 2}, "scael"),
        ("numpy:zeros", {"shape": 3}, "must be a subclass"),
    ],
)
def test_a_wrong_plugin_is_named(extractor, options, message):
    with pytest.raises(UserError, match=message):
        compute_features(WAVE, create_plugin_features(extractor, options=options))


def test_a_module_that_was_never_launched_is_not_imported(tmp_path, monkeypatch):
    directory = tmp_path / "download"
    directory.mkdir()
    (directory / "unknown_features.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    with pytest.raises(UserError, match="never launched"):
        compute_features(WAVE, create_plugin_features("unknown_features:Extractor"))
    assert not (directory / "imported").exists()


def test_the_source_of_a_plugin_is_in_the_key_of_its_set_only(module_file, tmp_path):
    def list_directories():
        parts = FeaturesConfig(extra={"own": CROSSINGS}).parts.values()
        return [get_extractor_directory(tmp_path, part, {}) for part in parts]

    before = list_directories()
    alone = [FeaturesConfig(), FeaturesConfig(**CROSSINGS)]
    assert before == [get_extractor_directory(tmp_path, features, {}) for features in alone]
    module_file.write_text(MODULE.replace("4000", "5000"))
    assert [first == second for first, second in zip(before, list_directories(), strict=True)] == [True, False]


def test_combined_vectors_are_concatenated_from_shards_and_in_memory(tmp_path):
    features = FeaturesConfig(mel_bands=8, extra={"b": {"set": "logmel", "mel_bands": 9}, "a": CROSSINGS})
    items = [
        ExtractionItem(name, str(write_tone(tmp_path / name, seconds=seconds)), None, None, 1)
        for name, seconds in (("long", 0.5), ("short", 0.2))
    ]
    stores = []
    for name, part in features.parts.items():
        write_shard(tmp_path / f"set-{name}.h5", extract_entries(items, part))
        stores.append((FeatureStore([tmp_path / f"set-{name}.h5"]), part.extractor))
    main, crossings, bands = (store.read_arrays("long") for store, _ in stores)
    statistics = [[arrays["frames"].mean(axis=0), arrays["frames"].std(axis=0)] for arrays in (main, bands)]
    expected = np.concatenate([*statistics[0], crossings["vector"][0], *statistics[1]])
    combined_store = CombinedStore(stores[0][0], stores[1:])
    long_entry, short_entry = extract_entries(items, features)
    for store in combined_store, InMemoryFeatureStore(long=long_entry.arrays):
        np.testing.assert_array_equal(read_clip_vector(store, "long", "logmel")[0], expected)
    assert short_entry.rejected.code is ExclusionCode.NOT_FINITE
    assert combined_store.extraction_index.rejected == {"short": short_entry.rejected}


def test_sets_share_the_variance_by_their_weights():
    features = FeaturesConfig(mel_bands=8, extra={"own": {**CROSSINGS, "weight": 0.25}})
    store = InMemoryFeatureStore(clip=compute_features(WAVE, features))
    squares = read_column_weights(store, "clip", features, deviation_weight=1 / 3) ** 2
    assert [part.sum() for part in np.split(squares, [8, 16])] == pytest.approx([0.6, 0.2, 0.2])


def test_by_default_every_column_has_the_same_weight():
    features = FeaturesConfig(mel_bands=8, extra={"own": CROSSINGS})
    store = InMemoryFeatureStore(clip=compute_features(WAVE, features))
    np.testing.assert_allclose(read_column_weights(store, "clip", features, deviation_weight=1), 18**-0.5, rtol=1e-6)


def test_the_report_names_the_sets_that_a_variant_keeps():
    settings = {"set": "logmel", "extra": {"removed": None, "own": CROSSINGS}}
    assert describe_features(settings) == "logmel + plugin, lab_features:Crossings"


def test_a_method_that_reads_frames_refuses_extra_sets():
    load = partial(load_spec, ROOT / "jobs/hda.yaml")
    with pytest.raises(UserError, match=r"features\.extra"):
        load(["features.extra.more.set=fedemonet"])
    assert not load(["features.extra.more.set=fedemonet", "features.extra.more=null"]).features.extra


@pytest.mark.slow
@pytest.mark.parametrize("method", ["probe", "source_only", "private_head"])
def test_a_combined_model_trains_predicts_and_reuses_each_set(tmp_path, method):
    write_manifest(tmp_path / "clips.csv", write_tone_corpus(tmp_path / "audio", "abcdef"))
    write_manifest(tmp_path / "public.csv", write_tone_corpus(tmp_path / "public", "uvw", 155.5))
    spec = {"method": method, "data": {"source": "clips.csv", "test": 0.3}, "features": {"set": "logmel"}}
    spec["data"] |= {"public": "public.csv"} if method == "private_head" else {}
    spec |= {"network": {"steps": 20}, "federated": {"clients": 2}, "private_head": {"components": 4}}
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    launch = partial(launch_spec, "spec.yaml", tmp_path / "runs", cwd=tmp_path)

    def list_shards():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/cache/features/logmel-*/*/shard.h5")}

    launch()
    shards = list_shards()
    experiment = launch(f"features.extra.own={json.dumps(CROSSINGS)}")
    assert list_shards() == shards != {}
    row = experiment.read_predictions()[0]
    output = run_cli("predict", experiment.directory, row["path"], "--csv", "--allow-non-speech", cwd=tmp_path).text
    header, values = (line.split(",") for line in output.splitlines()[:2])
    assert float(values[header.index("p_anger")]) == pytest.approx(float(row["p_anger"]), abs=1e-3)
    cached_files = set(tmp_path.glob("runs/cache/features/*/*/shard.h5"))
    run_cli("evaluate", experiment.directory, "clips.csv", "--skip-seen", cwd=tmp_path)
    assert set(tmp_path.glob("runs/cache/features/*/*/shard.h5")) == cached_files
