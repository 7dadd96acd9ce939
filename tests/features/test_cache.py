import os
import random
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sser_hpc.errors import UserError
from sser_hpc.features.cache import FeatureCache
from sser_hpc.features.items import ExtractionItem
from sser_hpc.features.packing import estimate_duration, pack_items
from sser_hpc.features.store import FeatureEntry, close_shards
from tests.helpers import generate_tone

MB_PER_SECOND = 32_000 / 2**20


def create_items(entry_ids):
    return [ExtractionItem(entry_id, "", 0.0, 1.0, 0) for entry_id in entry_ids]


def create_entries(entry_ids):
    return [
        FeatureEntry(name, f"sound {name}", arrays={"frames": np.full((2, 3), ord(name), "f4")}) for name in entry_ids
    ]


def find_missing_ids(directory, entry_ids, **options):
    return "".join(item.id for item in FeatureCache(directory, **options).find_missing(create_items(entry_ids)))


def test_find_missing_returns_only_absent_ids(tmp_path):
    FeatureCache(tmp_path).write(create_entries("abc"))
    FeatureCache(tmp_path).write(create_entries("de"))
    assert find_missing_ids(tmp_path, "bexbz") == "xz"


def test_open_hides_other_entries_of_a_shard(tmp_path):
    cache = FeatureCache(tmp_path)
    cache.write([*create_entries("ab"), FeatureEntry("c", rejected="silent")])
    store = cache.open("a")
    assert (store.extraction_index.sounds, store.extraction_index.rejected) == ({"a": "sound a"}, {})
    with pytest.raises(KeyError):
        store.read("b", "frames")


@pytest.mark.parametrize("file_name", ["shard.h5", "ids.txt", "receipt.json"])
def test_write_replaces_a_shard_with_a_truncated_file(tmp_path, file_name):
    FeatureCache(tmp_path).write(create_entries("abc"))
    [file] = tmp_path.glob(f"*/{file_name}")
    os.truncate(file, 3)
    assert find_missing_ids(tmp_path, "abc") == "abc"
    FeatureCache(tmp_path).write(create_entries("abc"))
    assert find_missing_ids(tmp_path, "abc") == ""


def test_checksum_verification_detects_a_flipped_bit(tmp_path):
    FeatureCache(tmp_path).write(create_entries("ab"))
    [file] = tmp_path.glob("*/shard.h5")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert find_missing_ids(tmp_path, "ab", verify_checksums=True) == "ab"


def test_second_writer_keeps_the_published_shard(tmp_path):
    FeatureCache(tmp_path).write(create_entries("ab"))
    inodes = [path.stat().st_ino for path in tmp_path.iterdir()]
    FeatureCache(tmp_path).write(create_entries("ab"))
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == inodes


@pytest.mark.parametrize(("is_shared", "expected_modes"), [(False, {0o700, 0o600}), (True, {0o770, 0o660})])
def test_write_gives_group_access_only_to_a_shared_cache(tmp_path, is_shared, expected_modes):
    FeatureCache(tmp_path / "cache/features/key", is_shared=is_shared).write(create_entries("a"))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == expected_modes


def test_reading_a_purged_shard_raises_user_error(tmp_path):
    cache = FeatureCache(tmp_path / "cache")
    cache.write(create_entries("a"))
    store = cache.open("a")
    close_shards()
    shutil.rmtree(cache.directory)
    with pytest.raises(UserError, match="deleted or replaced while in use"):
        store.read("a", "frames")


def test_store_reads_more_shards_than_the_open_file_limit(tmp_path):
    entry_ids = [chr(0x100 + index) for index in range(100)]
    for entry_id in entry_ids:
        FeatureCache(tmp_path).write(create_entries(entry_id))
    program = f"""
import pathlib, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
from sser_hpc.features.store import FeatureStore
store = FeatureStore(list(pathlib.Path({str(tmp_path)!r}).glob("*/shard.h5")))
print(sum(int(store.read(entry_id, "frames")[1, 2]) for entry_id in {entry_ids!r} * 2))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert int(process.stdout) == 2 * sum(map(ord, entry_ids))


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(0.2, 9), min_size=1, max_size=60), st.integers(0, 99))
def test_packing_the_remainder_of_any_finished_shards_gives_the_other_shards(durations, seed):
    generator = random.Random(seed)
    items = [ExtractionItem(str(index), "", 0.0, seconds, 0) for index, seconds in enumerate(durations)]
    shards = pack_items(items, 10 * MB_PER_SECOND)
    unfinished_shards = [shard for shard in shards if generator.random() < 0.5]
    remaining_items = [item for shard in unfinished_shards for item in shard] * 2
    generator.shuffle(remaining_items)
    assert pack_items(remaining_items, 10 * MB_PER_SECOND) == unfinished_shards


def test_packing_fills_shards_to_the_requested_duration():
    assert [len(shard) for shard in pack_items(create_items("abcdefghij"), 4 * MB_PER_SECOND)] == [4, 4, 2]


def write_m4a(path, samples, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), format="fltp", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "ogg", "m4a"])
def test_duration_is_independent_of_the_file_format(tmp_path, extension):
    path = tmp_path / f"clip.{extension}"
    write_audio = write_m4a if extension == "m4a" else soundfile.write
    write_audio(path, generate_tone(seconds=5, rate=44_100), 44_100)
    item = ExtractionItem("a", str(path), 1.0, None, path.stat().st_size)
    assert estimate_duration(item) == pytest.approx(4, abs=0.15)


@pytest.mark.parametrize("content", [b"", b"RIFF\xff\xff\xff\xffWAVEfmt ", b"not audio" * 99])
def test_duration_of_an_unreadable_file_follows_from_its_size(tmp_path, content):
    (tmp_path / "clip.wav").write_bytes(content)
    assert estimate_duration(ExtractionItem("a", str(tmp_path / "clip.wav"), None, None, 64_000)) == 2
