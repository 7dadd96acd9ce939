import h5py
import numpy as np
import pytest

from sser_hpc.errors import UserError
from sser_hpc.features.store import FeatureEntry, FeatureStore, write_shard
from sser_hpc.reasons import ExclusionCode, ExclusionReason


def test_arrays_and_rejections_round_trip_through_shards(tmp_path):
    reason = ExclusionReason(ExclusionCode.TOO_LONG, "é")
    long_array = np.random.default_rng(0).random((9, 4), np.float32)
    short_array = np.ones((2, 4), np.float32)
    entries = [
        FeatureEntry("a", "x", arrays={"f": long_array}),
        FeatureEntry("b", rejected=reason),
        FeatureEntry("c", "y", arrays={"f": short_array}),
    ]
    write_shard(tmp_path / "1.h5", entries)
    write_shard(tmp_path / "2.h5", [FeatureEntry("d", rejected="silent")])
    store = FeatureStore([tmp_path / "1.h5", tmp_path / "2.h5"])
    assert np.array_equal(store.read("a", "f"), long_array)
    assert np.array_equal(store.read("c", "f"), short_array)
    assert store.extraction_index.sounds == {"a": "x", "c": "y"}
    assert store.extraction_index.rejected == {"b": reason, "d": ExclusionReason(ExclusionCode.SILENT, "silent")}


def test_the_error_for_a_corrupt_shard_names_the_file(tmp_path):
    (tmp_path / "zeroed.h5").write_bytes(bytes(4096))
    with pytest.raises(UserError, match=r"zeroed\.h5 cannot be read"):
        FeatureStore([tmp_path / "zeroed.h5"])


def test_the_error_for_a_newer_format_names_the_file(tmp_path):
    with h5py.File(tmp_path / "new.h5", "w") as file:
        file.attrs["format"] = 2
    with pytest.raises(UserError, match=r"new\.h5 has format 2"):
        FeatureStore([tmp_path / "new.h5"])
