"""A fine-tuning step: LoRA on layers 5 to 8 of 12. Both sides train on the same entire clips in each step."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.measure import build_module_command, build_step_command, time_command, time_steps
from benchmarks.rows import encoders
from benchmarks.settings import Settings, read_waveforms
from benchmarks.table import Row
from sser_hpc.cluster.memory import tune_memory
from sser_hpc.corpora.readers.manifest import read_manifest

if TYPE_CHECKING:
    from sser_hpc.methods.interface import TrainingContext

_FROZEN_LAYER_COUNT = 4
_LORA_RANK = 16
_BATCH_COUNT = 200  # more than a measurement takes
_BATCHES_FILE = "batches.json"
_UNCACHED_OVERRIDE = "finetune={augmentation: prosody, copies: null, augmented_fraction: 1}"


def _create_context(manifest: str, directory: str, device: str, batch_size: str, *overrides: str) -> "TrainingContext":
    """Return a run on the clips of `manifest`. The first call extracts their features into the model's `directory`."""
    from sser_hpc.corpora.index import index_corpus
    from sser_hpc.corpora.task import build_task
    from sser_hpc.features.extraction import extract_entries
    from sser_hpc.features.items import ExtractionItem
    from sser_hpc.features.store import FeatureStore, write_shard
    from sser_hpc.methods.interface import TrainingContext
    from sser_hpc.spec.loader import load_spec
    from sser_hpc.training.devices import choose_device

    data = {"source": [manifest], "labels": sorted({clip.label for clip in read_manifest("", Path(manifest)).clips})}
    encoder = {"model": directory, "layers": encoders.LAYERS, "frozen_layers": _FROZEN_LAYER_COUNT}
    finetune = {"batch_size": batch_size, "rank": _LORA_RANK, "crop": 1, "max_seconds": 30}
    sections = f"features.encoder={json.dumps(encoder)}", f"finetune={json.dumps(finetune)}"
    spec = load_spec(Path("jobs/finetune.yaml"), [f"data={json.dumps(data)}", *sections, *overrides])
    corpus = index_corpus(manifest, Path(manifest).stem, spec.data, Path(directory))
    shard = Path(directory) / "shard.h5"
    if not shard.exists():
        write_shard(shard, extract_entries([*map(ExtractionItem.from_clip, corpus.clips)], spec.features, device))
    store = FeatureStore([shard])
    task = build_task(spec, {manifest: corpus}, store.extraction_index)
    return TrainingContext(spec, task, store, Path(directory), choose_device(device == "cuda"), memory_bytes=2**31)


def _write_batches(*arguments: str) -> None:
    """Extract our features, and write the paths of the clips that each of our steps will draw."""
    from sser_hpc.label_types import get_label_type
    from sser_hpc.methods.finetune.batches import BatchSampler, create_step_generator

    context = _create_context(*arguments)
    label_type = get_label_type(context.task.label_type)
    weights = label_type.compute_clip_weights(label_type.encode_targets(context.task.train, context.task.classes))
    sampler = BatchSampler(context, weights, reads_target=False)
    generators = (create_step_generator(context.spec.seed, step) for step in range(1, _BATCH_COUNT + 1))
    batches = [[draw.item.path for draw in sampler.draw_batch(rng)] for rng in generators]
    (context.directory / _BATCHES_FILE).write_text(json.dumps(batches))


def build_our_step(*arguments: str) -> Callable[[], object]:
    """Build the method's step. `arguments` are those of `_create_context`."""
    from sser_hpc.methods.finetune.replicas import Replicas
    from sser_hpc.methods.finetune.run import FinetuningRun
    from sser_hpc.methods.linear.problem import fit_probe

    tune_memory()  # as in every job
    context = _create_context(*arguments)
    return FinetuningRun(context, fit_probe(context), Replicas()).train_step


def build_peer_step(manifest: str, directory: str, device: str) -> Callable[[], object]:
    """Build Trainer's step on `device`, for the clips of `manifest` and the model and batches in `directory`."""
    from benchmarks.peers import transformers_trainer

    clips = read_manifest("", Path(manifest)).clips
    classes = sorted({clip.label for clip in clips})
    indices = {clip.path: index for index, clip in enumerate(clips)}
    batches = [[indices[path] for path in batch] for batch in json.loads(Path(directory, _BATCHES_FILE).read_text())]
    model = transformers_trainer.EmotionModel(directory, encoders.LAYERS, _FROZEN_LAYER_COUNT, _LORA_RANK, len(classes))
    labels = [classes.index(clip.label) for clip in clips]
    return transformers_trainer.start_trainer(model, directory, read_waveforms(Path(manifest)), labels, batches, device)


def _measure_step(settings: Settings, family: str, name: str, peer: str, cpu_batch_size: int) -> Iterator[Row]:
    is_gpu = settings.device == "cuda"
    batch_size = settings.choose_size(16 if is_gpu else cpu_batch_size, 2)
    directory = settings.work_directory / f"finetune-{family}"
    time_command(build_module_command(encoders.__name__, family, directory, settings.choose_size(768, 64)))
    inputs = settings.write_mixed_manifest(256 if is_gpu else 32), directory, settings.device
    time_command(build_module_command(__name__, *inputs, batch_size))
    commands = [
        build_step_command(build_our_step, *inputs, batch_size, core_count=settings.thread_count),
        build_step_command(build_our_step, *inputs, batch_size, _UNCACHED_OVERRIDE, core_count=settings.thread_count),
        build_step_command(build_peer_step, *inputs, core_count=settings.thread_count),
    ]
    step_count = 10 if is_gpu else 1
    cached, uncached, peer_samples = time_steps(
        commands, settings.repeat_count, step_count=step_count, warmup_step_count=step_count
    )
    workload = f"{name} LoRA step, {batch_size} clips"
    yield Row(f"{workload}, frozen layers cached", peer, settings.step_clock, cached, peer_samples)
    yield Row(f"{workload}, no cache, and only ours augments", peer, settings.step_clock, uncached, peer_samples)


def measure_whisper_step(settings: Settings) -> Iterator[Row]:
    """Compare Whisper's step with Trainer's. On a CPU the batch is small, since each 30 s window takes seconds."""
    name = settings.choose_size("Whisper-small", "Whisper")
    return _measure_step(settings, "whisper", name, "Trainer with peft and its 30 s window", cpu_batch_size=2)


def measure_wav2vec2_step(settings: Settings) -> Iterator[Row]:
    """Compare wav2vec2's step with Trainer's."""
    name = settings.choose_size("wav2vec2-base", "wav2vec2")
    return _measure_step(settings, "wav2vec2", name, "Trainer with peft, padded to the longest clip", cpu_batch_size=8)


if __name__ == "__main__":
    _write_batches(*sys.argv[1:])
