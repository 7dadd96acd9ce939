import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.measure import Command, Sample, build_step_command, time_command, time_steps
from benchmarks.peers import torch_hda
from benchmarks.rows import fedemonet, rounds
from benchmarks.settings import Settings
from benchmarks.table import Row, format_row
from sser_hpc.errors import UserError
from sser_hpc.files import hash_file
from sser_hpc.methods.hda.config import HdaConfig
from sser_hpc.models.hda import Architecture, HdaNetwork
from sser_hpc.spec.loader import load_spec
from sser_hpc.training.mmd import compute_mk_mmd
from tests.helpers import ROOT, read_csv


def build_samples(*durations, mib=100):
    return [Sample(10 * seconds, seconds, mib * 2**20) for seconds in durations]


def test_a_row_has_medians_spread_ratio_and_peak_memory():
    row = Row("Work", "Peer", "cpu", build_samples(0.1, 0.2, 0.5), build_samples(1, mib=2000))
    assert format_row(row) == "| Work | Peer | CPU | 200 ms ± 100% | 1 s | 5.00x | 100, 2,000 |"


def test_a_row_without_a_peer_has_no_ratio():
    assert format_row(Row("Work", "", "wall", build_samples(1))) == "| Work |  | wall | 10 s |  |  | 100 |"


def test_a_long_duration_has_no_exponent():
    assert "| 2,100 s |" in format_row(Row("Work", "", "cpu", build_samples(2100)))


def test_a_caveat_is_stated_in_the_first_cell():
    row = Row("Work", "Peer", "cpu", build_samples(1), build_samples(6), caveat="more memory")
    assert format_row(row).startswith("| Work, **but more memory** | Peer |")


def test_a_failing_command_raises_with_its_output():
    failing = Command([sys.executable, "-c", "raise SystemExit('invalid ' + 'input')"])
    with pytest.raises(UserError, match="invalid input"):
        time_command(failing)
    with pytest.raises(UserError, match="invalid input"):
        time_steps([failing], 1)


def test_copies_of_the_audio_all_differ_so_that_none_is_skipped_as_a_duplicate(tmp_path):
    settings = Settings(tmp_path, None, "cpu", repeat_count=1, thread_count=1, quick=True)
    rows = read_csv(settings.write_mixed_manifest(250))
    assert len({hash_file(row["path"]) for row in rows}) == 250


@pytest.mark.parametrize(("size", "spec"), [("default", "jobs/hda.yaml"), ("paper", "jobs/paper/hda.yaml")])
def test_the_hda_peer_has_our_network_and_loss(size, spec):
    sizes = load_spec(ROOT / spec).hda.model_dump(include=set(Architecture.__annotations__))
    ours = HdaNetwork(Architecture(bands=64, **sizes), 6).eval()
    peer = torch_hda.Network(torch_hda.SIZES[size], 6).eval()
    assert torch_hda.SIZES[size].dropout == sizes["dropout"]
    peer_names = {
        ".attention.qkv.": ".self_attn.in_proj_",
        ".attention.out.": ".self_attn.out_proj.",
        ".attention_norm.": ".norm1.",
        ".mlp_norm.": ".norm2.",
        ".mlp.0.": ".linear1.",
        ".mlp.2.": ".linear2.",
    }
    weights = ours.state_dict()
    for old, new in peer_names.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    peer.load_state_dict(weights)
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(8, ours.size.window, 64))).float()
    levels = ours(x)
    torch.testing.assert_close(peer(x), tuple(levels), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        torch_hda.compute_mk_mmd(levels.utterance), compute_mk_mmd(levels.utterance[None], 4)[0], atol=1e-4, rtol=1e-3
    )


def test_the_hda_peer_has_our_default_loss_weights_and_batch_size():
    config = HdaConfig()
    assert (config.lambda_f, config.lambda_s, config.lambda_u) == torch_hda.LAMBDAS
    assert config.batch_size == torch_hda.BATCH_SIZE


def test_our_round_runs_with_its_checkpoints(tmp_path):
    time_steps([build_step_command(rounds.build_round_step, "small", "cpu", tmp_path, True, 1)], 1)
    assert len(list(tmp_path.glob("*/checkpoint-*.safetensors"))) == rounds.CLIENT_COUNT + 1


def test_our_benchmarked_step_trains():
    step = fedemonet.build_training_step("ours", "small", "cpu")
    trainer = step.func.__self__
    _, _, labels, *inputs = step.args
    loss_before = torch.nn.functional.cross_entropy(trainer.model.eval()(*inputs), labels)
    for _ in range(12):
        step()
    assert torch.nn.functional.cross_entropy(trainer.model.eval()(*inputs), labels) < loss_before


@pytest.mark.slow
def test_the_command_prints_a_table_of_the_chosen_rows():
    command = [sys.executable, "-m", "benchmarks", "--quick", "commands"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert [row.split(" | ")[0] for row in table[2:5]] == ["| `--help`", "| `--dry-run`", "| `status`"]
    assert {row.count("|") for row in table} == {8}
