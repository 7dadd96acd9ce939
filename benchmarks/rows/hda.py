"""HDA: a step, a run, a grid and a sweep. Both sides start from features on disk."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import h5py

from benchmarks.measure import (
    Command,
    build_module_command,
    build_step_command,
    time_command,
    time_commands,
    time_steps,
)
from benchmarks.settings import Settings, read_waveforms, write_manifest
from benchmarks.table import Row
from sser_hpc.cluster.machine import build_thread_limit_environment
from sser_hpc.cluster.memory import tune_memory
from sser_hpc.features.spectra import compute_log_mel, compute_power_spectrogram
from sser_hpc.planning.step_outputs import read_metrics

_MAX_STEP_COUNT = 10**6  # more than any measurement takes
_STEPS_PER_SAMPLE = 25
_SPEC_PATHS = {"default": "jobs/hda.yaml", "paper": "jobs/paper/hda.yaml"}


@cache
def prepare_data_overrides(settings: Settings) -> tuple[str, ...]:
    """Write the source and target manifests, and return the overrides that name them.

    The manifests fix the validation speakers, so that the peer has the same ones.
    """
    speakers = sorted({clip.speaker for clip in settings.source_clips})
    splits = {speaker: "train" if index % 6 else "validation" for index, speaker in enumerate(speakers)}
    source = [(clip.path, f"source-{clip.speaker}", clip.label, splits[clip.speaker]) for clip in settings.source_clips]
    target = [(clip.path, f"target-{clip.speaker}", clip.label, "") for clip in settings.target_clips]
    return (
        f"data.source=[{write_manifest(settings.work_directory / 'source.csv', source)}]",
        f"data.target={write_manifest(settings.work_directory / 'target.csv', target)}",
    )


@cache
def _extract_features(settings: Settings) -> Path:
    """Extract the features of both sides, and return our cache directory."""
    output_directory = settings.work_directory / "hda"
    time_command(
        settings.build_launch_command("jobs/extract.yaml", output_directory, *prepare_data_overrides(settings))
    )
    for name in "source", "target":
        with h5py.File(settings.work_directory / f"{name}.h5", "w") as file:
            for index, waveform in enumerate(read_waveforms(settings.work_directory / f"{name}.csv")):
                file[f"frames/{index}"] = compute_log_mel(compute_power_spectrogram(waveform), 64)
    return output_directory / "cache"


def _prepare_launch(
    settings: Settings, spec: str, output_directory: Path, *overrides: str, core_count: int = 1
) -> Command:
    """Link the extracted features into `output_directory`, and return the launch command."""
    (output_directory / "cache").symlink_to(_extract_features(settings))
    overrides = *prepare_data_overrides(settings), "report.figures=false", *overrides
    return settings.build_launch_command(spec, output_directory, *overrides, core_count=core_count)


def build_training_step(cache_directory: str, device: str, size: str, *overrides: str) -> Callable[[], object]:
    """Build a step from the method's training loop, which yields once per `BLOCK_STEP_COUNT` steps."""
    from sser_hpc.corpora.index import index_corpus
    from sser_hpc.corpora.task import build_task
    from sser_hpc.features.store import FeatureStore
    from sser_hpc.methods.hda import training as hda
    from sser_hpc.methods.interface import TrainingContext
    from sser_hpc.spec.loader import load_spec
    from sser_hpc.training.devices import choose_device
    from sser_hpc.training.loop import BLOCK_STEP_COUNT
    from sser_hpc.training.stack_scheduler import train_alone

    tune_memory()  # as in every job
    spec = load_spec(Path(_SPEC_PATHS[size]), [*overrides, f"hda.steps={_MAX_STEP_COUNT}"])
    store = FeatureStore(list(Path(cache_directory).rglob("*.h5")))
    corpora = {name: index_corpus(name, Path(name).stem, spec.data, Path(cache_directory)) for name in spec.corpora}
    task = build_task(spec, corpora, store.extraction_index).hide_labels()
    run_directory = Path(tempfile.mkdtemp(dir=Path(cache_directory).parent))
    context = TrainingContext(spec, task, store, run_directory, choose_device(device == "cuda"), memory_bytes=2**31)
    blocks = train_alone(hda.train(context))
    steps = (index for _ in blocks for index in range(BLOCK_STEP_COUNT))
    return partial(next, steps)


def _build_our_step_command(settings: Settings, size: str) -> Command:
    arguments = _extract_features(settings), settings.device, size, *prepare_data_overrides(settings)
    return build_step_command(build_training_step, *arguments, core_count=settings.thread_count)


def _build_peer_step_command(settings: Settings, size: str, core_count: int, compiler_mode: str = "") -> Command:
    # Named by strings, since importing the peer would import torch.
    function = "benchmarks.peers.torch_hda", "build_training_step"
    arguments = settings.work_directory, settings.device, _MAX_STEP_COUNT, size, compiler_mode
    return build_module_command("benchmarks.step", *function, *arguments, core_count=core_count)


def measure_step(settings: Settings) -> Iterator[Row]:
    """Compare a training step with plain PyTorch. The paper's size is measured only on a GPU."""
    sizes = list(_SPEC_PATHS) if settings.device == "cuda" else ["default"]
    for size in sizes:
        commands = [
            _build_our_step_command(settings, size),
            _build_peer_step_command(settings, size, settings.thread_count),
        ]
        samples = time_steps(
            commands, 3 * settings.repeat_count, step_count=_STEPS_PER_SAMPLE, warmup_step_count=_STEPS_PER_SAMPLE
        )
        peer = "the same network and losses in a plain loop"
        yield Row(f"HDA step, {size} size", peer, settings.step_clock, *samples)


def measure_compiled_step(settings: Settings) -> Iterator[Row]:
    """Compare a training step with `torch.compile`, whose cache starts empty. Yield nothing on a CPU."""
    if settings.device != "cuda":
        return
    for size in _SPEC_PATHS:
        peer_command = replace(
            _build_peer_step_command(settings, size, settings.core_count, "reduce-overhead"),
            environment={"TORCHINDUCTOR_CACHE_DIR": str(settings.work_directory / f"inductor-{size}")},
        )
        commands = [_build_our_step_command(settings, size), peer_command]
        samples = time_steps(commands, 1 + 3 * settings.repeat_count, step_count=_STEPS_PER_SAMPLE, warmup_step_count=0)
        our_warmup, peer_warmup = (
            f"the first {_STEPS_PER_SAMPLE} take {_STEPS_PER_SAMPLE * side[0].wall_seconds:.1f} s" for side in samples
        )
        peer = f'that loop with `torch.compile(mode="reduce-overhead")` ({peer_warmup})'
        yield Row(f"HDA step, {size} size ({our_warmup})", peer, "wall", *(side[1:] for side in samples))


def measure_grid(settings: Settings) -> Iterator[Row]:
    """Compare a grid of seeds with a pool of processes that share the GPU. Yield nothing on a CPU."""
    if settings.device != "cuda":
        return
    run_count = settings.choose_size(32, 2)
    step_count = settings.choose_size(800, 5)
    _extract_features(settings)
    build_peer_command = partial(build_module_command, "benchmarks.peers.process_grid", core_count=settings.core_count)
    result_path = settings.work_directory / "process-count"
    time_command(build_peer_command("calibrate", settings.work_directory, settings.device, result_path))
    process_count = result_path.read_text()
    peer_command = replace(
        build_peer_command("train", settings.work_directory, settings.device, step_count, run_count, process_count),
        environment=build_thread_limit_environment(1),
    )

    def build_our_command(output_directory: Path) -> Command:
        overrides = f"hda.steps={step_count}", f"grid.seeds={list(range(run_count))}"
        return _prepare_launch(settings, "jobs/hda.yaml", output_directory, *overrides, core_count=settings.core_count)

    builders = [build_our_command, lambda _: peer_command]
    samples = time_commands(builders, settings.long_repeat_count, settings.work_directory)
    peer = f"the plain script in {process_count} processes, the best number"
    yield Row(f"{run_count} HDA runs of {step_count} steps, whole command", peer, "wall", *samples)


def measure_run(settings: Settings) -> Iterator[Row]:
    """Compare the launch of one run with a plain PyTorch script."""
    step_count = settings.choose_size(400, 5)
    core_count = settings.thread_count
    peer_command = build_module_command(
        "benchmarks.peers.torch_hda", settings.work_directory, settings.device, step_count, core_count=core_count
    )

    def build_our_command(output_directory: Path) -> Command:
        override = f"hda.steps={step_count}"
        return _prepare_launch(settings, "jobs/hda.yaml", output_directory, override, core_count=core_count)

    samples = time_commands([build_our_command, lambda _: peer_command], settings.repeat_count, settings.work_directory)
    yield Row(f"HDA run of {step_count} steps, whole command", "that loop as a script", settings.step_clock, *samples)


def _read_best_objective(output_directory: Path, step_count: int) -> float:
    """Return the highest objective, as a percentage, of the trials that reached `step_count`.

    Both searches maximise this value. results.json adds the trials' agreement, which the peer does not compute.
    """
    final_metrics = [read_metrics(trial_directory)[-1] for trial_directory in output_directory.glob("*/trial-*")]
    return 100 * max(metrics["objective"] for metrics in final_metrics if metrics["step"] == step_count)


def measure_sweep(settings: Settings) -> Iterator[Row]:
    """Compare a pruned sweep with one process per trial, and report what pruning costs in the objective."""
    trial_count = settings.choose_size(32, 2)
    step_count = settings.choose_size(200, 5)
    parallel_count = settings.core_count if settings.device == "cpu" else 2
    sizes = f"hda.steps={step_count}", f"sweep.trials={trial_count}", f"resources.train.parallel={parallel_count}"
    arguments = settings.work_directory, settings.device, step_count, trial_count, parallel_count
    peer_command = build_module_command("benchmarks.peers.process_sweep", *arguments, core_count=settings.core_count)

    def prepare_sweep(output_directory: Path, *overrides: str) -> Command:
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir()
        return _prepare_launch(
            settings, "sweeps/hda_lambdas.yaml", output_directory, *sizes, *overrides, core_count=settings.core_count
        )

    pruned_directory = settings.work_directory / "sweep"
    our_samples, peer_samples = [], []
    for _ in range(settings.long_repeat_count):
        our_samples.append(time_command(prepare_sweep(pruned_directory)))
        peer_samples.append(time_command(peer_command))
    # The objective depends on the trainer's random draws, so the reference is our trainer without pruning.
    unpruned_directory = settings.work_directory / "unpruned"
    time_command(prepare_sweep(unpruned_directory, "sweep.prune=false"))
    pruned_objective = _read_best_objective(pruned_directory, step_count)
    unpruned_objective = _read_best_objective(unpruned_directory, step_count)
    workload = (
        f"Sweep of {trial_count} trials of {step_count} steps "
        f"(objective {pruned_objective:.1f}; {unpruned_objective:.1f} if we prune none)"
    )
    caveat = "a lower objective" if pruned_objective < unpruned_objective - 1 else ""
    yield Row(workload, "one process per trial, no pruning", "wall", our_samples, peer_samples, caveat)
