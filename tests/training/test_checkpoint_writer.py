import errno
import os

import pytest
import safetensors.torch
import torch

from sser_hpc.training import checkpoint_writer, checkpoints
from sser_hpc.training.checkpoint_writer import CheckpointWriter, get_previous_path


def save_versions(path, value_counts, device="cpu"):
    with CheckpointWriter() as writer:
        for value_count in value_counts:
            tensors = {"weights": torch.arange(float(value_count), device=device), "step": torch.tensor(7.0)}
            writer.save(path, tensors, value_count)
            tensors["weights"].zero_()  # the snapshot must not change


def assert_has_version(path, value_count):
    tensors = safetensors.torch.load_file(path)
    assert (tensors["weights"].tolist(), tensors["step"].tolist()) == (list(range(value_count)), 7)
    assert checkpoints.load_checkpoint(path)[1] == value_count


@pytest.mark.parametrize("value_counts", [(5000, 4000, 1023, 3), (3, 1023, 4000, 5000)])
def test_the_last_two_versions_are_valid_safetensors_files(tmp_path, value_counts, device):
    path = tmp_path / "checkpoint"
    save_versions(path, value_counts, device)
    assert_has_version(path, value_counts[-1])
    assert_has_version(get_previous_path(path), value_counts[-2])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_previous_version_that_is_a_link_to_the_current_one_is_not_overwritten(tmp_path):
    path = tmp_path / "checkpoint"
    save_versions(path, [1])
    get_previous_path(path).hardlink_to(path)
    save_versions(path, [2])
    assert_has_version(path, 2)
    assert_has_version(get_previous_path(path), 1)


def test_a_file_system_without_direct_io_or_hard_links_gets_the_same_files(tmp_path, monkeypatch):
    open_file = os.open

    def raise_unsupported(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    def open_without_direct_io(path, flags, *arguments):
        if flags & checkpoint_writer._DIRECT_IO_FLAG:
            raise_unsupported()
        return open_file(path, flags, *arguments)

    path = tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_without_direct_io)
        patch.setattr(os, "link", raise_unsupported)
        save_versions(path, [1, 2, 3])
    assert_has_version(path, 3)
    assert_has_version(get_previous_path(path), 2)


def test_many_writes_allocate_two_buffers(tmp_path, monkeypatch):
    allocate_buffer, sizes = checkpoint_writer._allocate_buffer, []

    def record_allocation(byte_count, **options):
        sizes.append(byte_count)
        return allocate_buffer(byte_count, **options)

    monkeypatch.setattr(checkpoint_writer, "_allocate_buffer", record_allocation)
    save_versions(tmp_path / "checkpoint", [30_000, 10_000] * 4)
    assert sum(size > 40_000 for size in sizes) == 2
