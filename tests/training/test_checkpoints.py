import pytest
import torch

from sser_hpc.errors import UserError
from sser_hpc.training import checkpoints


def test_a_changed_byte_or_truncation_is_detected(tmp_path):
    path = tmp_path / "checkpoint"
    checkpoints.save_checkpoint(path, {"w": torch.arange(4.0)}, {"step": 7})
    content = path.read_bytes()
    tensors, state = checkpoints.load_checkpoint(path)
    assert (tensors["w"].tolist(), state) == ([0, 1, 2, 3], {"step": 7})
    for corrupt_content in (
        content[:-1],
        content[:20],
        b"",
        content[:-3] + b"\x01" + content[-2:],
        content.replace(b": 7", b": 8"),
    ):
        path.write_bytes(corrupt_content)
        assert checkpoints.load_checkpoint(path) is None


def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 3)
        checkpoints.save_checkpoint(tmp_path / "new", {}, None)
    with pytest.raises(UserError, match="new has format 3"):
        checkpoints.load_checkpoint(tmp_path / "new")


def test_a_failed_write_is_an_os_error_so_that_a_full_disk_is_recognised(tmp_path):
    with pytest.raises(FileNotFoundError):
        checkpoints.save_checkpoint(tmp_path / "missing" / "checkpoint", {"weights": torch.zeros(3)}, {})
