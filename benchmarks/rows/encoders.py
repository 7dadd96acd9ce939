"""Encoder features from waveforms in memory. Random weights take the same time as trained ones, and no download."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import build_module_command, build_step_command, time_command, time_steps
from benchmarks.settings import Settings, read_waveforms
from benchmarks.table import Row
from sser_hpc.cluster.memory import tune_memory

LAYERS = [4, 5, 6, 7, 8]  # our default for a model of 12 layers


def _write_model(family: str, directory: str, width: int) -> None:
    import transformers

    if family == "whisper":
        heads = {"encoder_attention_heads": width // 64, "decoder_attention_heads": 1}
        sizes = {"d_model": width, "encoder_ffn_dim": 4 * width, "encoder_layers": 12, "decoder_layers": 0}
    else:
        heads = {"num_attention_heads": width // 64}
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "conv_dim": [min(width, 512)] * 7}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    extractor = transformers.WhisperFeatureExtractor if family == "whisper" else transformers.Wav2Vec2FeatureExtractor
    extractor().save_pretrained(directory)


def write_random_encoder(settings: Settings, family: str) -> Path:
    """Save an encoder of `family` with 12 layers of random weights, and return its directory."""
    directory = settings.work_directory / family
    time_command(build_module_command(__name__, family, directory, settings.choose_size(768, 64)))
    return directory


def build_extraction_step(side: str, family: str, manifest: str, directory: str, device: str) -> Callable[[], object]:
    """Build a step that encodes all clips of `manifest` with the model in `directory`. `side` is "ours" or "peer"."""
    from benchmarks.peers import transformers_wav2vec2, transformers_whisper
    from sser_hpc.features import encoder
    from sser_hpc.spec.encoder import EncoderConfig

    waveforms = read_waveforms(Path(manifest))
    if side == "peer":
        peer = transformers_whisper if family == "whisper" else transformers_wav2vec2
        return partial(peer.load_extractor(directory, LAYERS, device), waveforms)
    tune_memory()  # as in every job
    return partial(encoder.extract_encoder_features, waveforms, EncoderConfig(model=directory, layers=LAYERS), device)


def _measure_encoder(settings: Settings, family: str, name: str, peer: str) -> Row:
    clip_count = settings.choose_size(4 if settings.device == "cpu" else 512, 2)
    directory = write_random_encoder(settings, family)
    arguments = family, settings.write_mixed_manifest(clip_count), directory, settings.device
    commands = [
        build_step_command(build_extraction_step, side, *arguments, core_count=settings.thread_count)
        for side in ("ours", "peer")
    ]
    samples = time_steps(commands, settings.repeat_count, warmup_step_count=1)
    return Row(f"{name} features, {clip_count} clips", peer, settings.step_clock, *samples)


def measure_whisper(settings: Settings) -> Iterator[Row]:
    """Compare Whisper features with transformers."""
    peer = "transformers with its 30 s window"
    if settings.device == "cuda":
        peer += ", batch 64"
    yield _measure_encoder(settings, "whisper", settings.choose_size("Whisper-small", "Whisper"), peer)


def measure_wav2vec2(settings: Settings) -> Iterator[Row]:
    """Compare wav2vec2 features with transformers. On a CPU both run one clip at a time, so only bfloat16 differs."""
    name = settings.choose_size("wav2vec2-base", "wav2vec2")
    yield _measure_encoder(settings, "wav2vec2", name, "transformers, one clip at a time")


if __name__ == "__main__":
    _write_model(sys.argv[1], sys.argv[2], int(sys.argv[3]))
