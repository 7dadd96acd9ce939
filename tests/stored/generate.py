"""Write a release's samples from synthetic audio: `python -m tests.stored.generate tests/stored/RELEASE`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import sser_hpc
from sser_hpc.features.cache import FeatureCache
from sser_hpc.features.store import FeatureEntry
from sser_hpc.methods.private_head.releases import Sender
from sser_hpc.privacy.accounting import Ledger
from sser_hpc.privacy.randomness import Randomness
from sser_hpc.reasons import ExclusionCode, ExclusionReason
from tests.helpers import ROOT, launch_spec, write_manifest, write_utterance
from tests.stored.samples import predict_sample, relocate_encoder

AROUSAL = {"sadness": 1, "neutral": 3, "anger": 6}
SMALL_FEATURES = "features={set: logmel, mel_bands: 8}"
ENSEMBLE = "grid.seeds=[0,1]", "ensemble={}"
EXPERIMENTS = {
    "calibrated": [SMALL_FEATURES, "method=source_only", "network={steps: 40, width: 4}", *ENSEMBLE],
    "regression": [SMALL_FEATURES, "method=probe", "data.dimensions=[arousal]"],
    "private": [
        *(SMALL_FEATURES, "method=private_head", "privacy.epsilon=8", *ENSEMBLE),
        "federated={clients: 3, secure_aggregation: true}",
        "data.synthetic={speakers: 3, takes: 1}",
    ],
}
MODELS = {
    "class_aware": [SMALL_FEATURES, "method=probe", "probe.scaling=speaker", "data.validation=0"],
    "finetuned": [
        "features.encoder={model: ./encoder, layers: [1, 2], precision: float32}",
        "finetune={steps: 4, batch_size: 4, rank: 2, learning_rate: 0.01, keep: average}",
    ],
}
_OMITTED_NAMES = "logs", "tensorboard", "report", "report.*", "heartbeats", "meetings", "*.claim", "launcher.json"


def write_inputs(directory):
    """Write the corpus that jobs/finetune.yaml names, and a random Whisper."""
    rows = []
    for speaker in range(5):
        for label, arousal in AROUSAL.items():
            for take in range(2):
                path = write_utterance(directory / f"audio/{speaker}-{label}-{take}.wav", len(rows), label)
                rows.append((path, f"s{speaker}", label, arousal + take))
    write_manifest(directory / "mine.csv", [row[:3] for row in rows])
    write_manifest(directory / "ratings.csv", [(*row[:2], row[3]) for row in rows], ("path", "speaker", "arousal"))
    sizes = {"d_model": 8, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "init_std": 0.1}
    sizes |= {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 1, "max_target_positions": 1}
    sizes |= {"vocab_size": 1, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    transformers.WhisperModel(transformers.WhisperConfig(**sizes)).half().save_pretrained(directory / "encoder")
    transformers.WhisperFeatureExtractor().save_pretrained(directory / "encoder")


def launch_sample(workspace, name, overrides):
    source = "ratings.csv" if name == "regression" else "mine.csv"
    arguments = f"name={name}", f"data.source={source}", *overrides
    return launch_spec(ROOT / "jobs/finetune.yaml", workspace / "runs", *arguments, cwd=workspace)


def replace_local_paths(directory, workspace):
    for file in directory.rglob("*"):
        if file.suffix in (".json", ".csv", ".yaml"):
            content = file.read_bytes()
            for old, new in (workspace, "/workspace"), (sys.prefix, "/venv"), (ROOT, "/project"):
                content = content.replace(str(old).encode(), new.encode())
            file.write_bytes(content)


def write_release_log(directory):
    """Commit one private message, as a client that is then interrupted does."""
    directory.mkdir()
    sender = Sender(0, Ledger(1.0, 1.0, 1e-5, 1).charge(1), directory, Randomness())
    message = sender.release_statistic("sums", np.arange(4.0), 1.0)
    (directory / "sent.json").write_text(json.dumps(message.tolist()) + "\n")


def write_samples(output_directory, workspace):
    output_directory.mkdir()
    write_inputs(workspace)
    for name, overrides in EXPERIMENTS.items():
        source = launch_sample(workspace, name, overrides).directory
        shutil.copytree(source, output_directory / name, ignore=shutil.ignore_patterns(*_OMITTED_NAMES))
    for name, overrides in MODELS.items():
        launch = launch_sample(workspace, name, overrides)
        shutil.copytree(launch.directory / launch.results["runs"][0]["model"], output_directory / "models" / name)
    shutil.copytree(workspace / "encoder", output_directory / "encoder")
    entries = [
        FeatureEntry("a", "hash-a", arrays={"frames": np.arange(6, dtype=np.float32).reshape(3, 2)}),
        FeatureEntry("b", rejected=ExclusionReason(ExclusionCode.SILENT, "silent")),
    ]
    FeatureCache(output_directory / "features").write(entries)
    write_release_log(output_directory / "release_log")
    replace_local_paths(output_directory, workspace)
    copy = relocate_encoder(shutil.copytree(output_directory, workspace / "copy"))
    names = sorted(str(file.parent.relative_to(copy)) for file in copy.rglob("model.json"))
    outputs = {name: predict_sample(sser_hpc.load(copy / name)) for name in names}
    (output_directory / "outputs.json").write_text(json.dumps(outputs, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_samples(Path(sys.argv[1]), Path(temporary_directory).resolve())
