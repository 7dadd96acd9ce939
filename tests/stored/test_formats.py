"""Each numbered directory contains what the first release of that format wrote. Never regenerate one."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
import safetensors.torch

import sser_hpc
from sser_hpc.errors import UserError
from sser_hpc.features.store import FeatureStore
from sser_hpc.reasons import ExclusionCode, ExclusionReason
from sser_hpc.training import checkpoints
from sser_hpc.workspace.records import load_results
from tests.helpers import run_cli
from tests.stored.samples import predict_sample


@pytest.fixture(params=["1"])
def stored_directory(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored")


def test_a_stored_shard_has_its_features_and_rejected_clips(stored_directory):
    store = FeatureStore([stored_directory / "shard.h5"])
    assert store.read("a", "frames").tolist() == [[0, 1], [2, 3], [4, 5]]
    assert store.extraction_index.rejected == {"b": ExclusionReason(ExclusionCode.SILENT, "silent")}


@pytest.fixture(params=["1", "2"])
def checkpoint_file(request, tmp_path):
    return Path(shutil.copy(Path(__file__).with_name(request.param) / "checkpoint.safetensors", tmp_path))


def test_a_stored_checkpoint_has_its_tensors_and_state(checkpoint_file):
    tensors, state = checkpoints.load_checkpoint(checkpoint_file)
    assert (tensors["weights"].tolist(), state) == ([0, 1, 2, 3], {"step": 7})


def test_a_corrupted_stored_checkpoint_fails_its_checksum(checkpoint_file):
    checkpoint_file.write_bytes(checkpoint_file.read_bytes()[:-1] + b"\x01")
    assert checkpoints.load_checkpoint(checkpoint_file) is None


def test_stored_models_reproduce_their_recorded_probabilities(stored_directory):
    expected = json.loads((stored_directory / "probabilities.json").read_text())
    actual = {model: predict_sample(sser_hpc.load(stored_directory / model)) for model in expected}
    assert len(actual) == 5
    assert actual == {model: pytest.approx(values, abs=1e-3) for model, values in expected.items()}


def read_formatted_uar(experiment_directory):
    [run] = json.loads((experiment_directory / "results.json").read_text())["runs"]
    return f"{100 * run['scores']['synthetic-phone']['uar']:.1f}"


def test_the_status_of_a_stored_experiment_shows_its_uar(stored_directory):
    expected_uar = read_formatted_uar(stored_directory / "hda")
    status_output = run_cli("status", stored_directory / "hda").text
    assert ": done" in status_output
    assert f"UAR {expected_uar}" in status_output


def test_the_report_of_a_stored_experiment_shows_its_uar(stored_directory):
    expected_uar = read_formatted_uar(stored_directory / "hda")
    run_cli("report", stored_directory / "hda", "--no-figures")
    assert expected_uar in (stored_directory / "hda/report.html").read_text()


def test_a_newer_shard_format_raises_an_error_that_names_the_file(stored_directory):
    with h5py.File(stored_directory / "shard.h5", "r+") as shard:
        shard.attrs["format"] = 99
    with pytest.raises(UserError, match=r"shard\.h5 has format 99"):
        FeatureStore([stored_directory / "shard.h5"])


def test_a_newer_checkpoint_format_raises_an_error_that_names_the_file(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "checkpoint.safetensors", {"format": "99"})
    with pytest.raises(UserError, match=r"checkpoint\.safetensors has format 99"):
        checkpoints.load_checkpoint(tmp_path / "checkpoint.safetensors")


@pytest.mark.parametrize(
    ("relative_path", "load_directory"),
    [("hda/results.json", load_results), ("models/probe/model.json", sser_hpc.load)],
)
def test_a_newer_json_format_raises_an_error_that_names_the_file(stored_directory, relative_path, load_directory):
    file = stored_directory / relative_path
    file.write_text('{"format": 99}')
    with pytest.raises(UserError, match=f"{file.name} has format 99"):
        load_directory(file.parent)
