"""Compare exported models with `predict` on real recordings, and time both in CPU-seconds on one thread.

    OMP_NUM_THREADS=1 python -m benchmarks.export DATA_ROOT PYTHON MODEL...

PYTHON is the interpreter of an environment with only onnxruntime, numpy and soundfile.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import sser_hpc

CLIP_COUNT = 12  # of each corpus
JOINED_SECONDS = 65
RUNTIME_SCRIPT = Path(__file__).with_name("export_runtime.py")


def select_recordings(data_root: Path, output_directory: Path) -> list[Path]:
    """Return clips of EmoDB and RAVDESS, and last a recording of JOINED_SECONDS that is joined from them."""
    paths = []
    for pattern in "emodb/**/*.wav", "ravdess/**/*.flac":
        corpus_paths = sorted(data_root.glob(pattern))
        paths += [corpus_paths[index] for index in np.random.default_rng(0).permutation(len(corpus_paths))[:CLIP_COUNT]]
    joined = np.concatenate([soundfile.read(path)[0] for path in paths])
    soundfile.write(output_directory / "joined.wav", np.resize(joined, JOINED_SECONDS * 16_000), 16_000)
    return [*paths, output_directory / "joined.wav"]


def run_process(*command: object) -> tuple[str, float]:
    """Return the output of `command`, and its CPU-seconds."""
    seconds_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - seconds_before


def measure_model(model_path: str, python: str, paths: list[Path], output_directory: Path) -> dict[str, object]:
    """Export `model_path` to `output_directory`, and run it on `paths` with the interpreter `python`."""
    onnx_path = output_directory / "model.onnx"
    _, export_seconds = run_process(sys.executable, "-m", "sser_hpc", "export", model_path, onnx_path)
    _, predict_process_seconds = run_process(sys.executable, "-m", "sser_hpc", "predict", model_path, paths[0])
    model = sser_hpc.load(model_path)
    corpus = model.default_corpus or None
    inputs = paths
    if not model.features.extractor.build_graph:
        inputs = [output_directory / f"{index}.npz" for index in range(len(paths))]
        for path, input_path in zip(paths, inputs, strict=True):
            np.savez(input_path, **model.extract_features(path))
    _, runtime_process_seconds = run_process(python, RUNTIME_SCRIPT, onnx_path, inputs[0])
    results = json.loads(run_process(python, RUNTIME_SCRIPT, onnx_path, inputs[0], *inputs)[0])[1:]
    differences = []
    predict_seconds = []
    for path, result in [(paths[0], results[0]), *zip(paths, results, strict=True)]:  # the first call loads an encoder
        samples, rate = soundfile.read(path, dtype="float32")
        start = time.process_time()
        prediction = model.predict(samples, rate, corpus=corpus, require_speech=False)
        predict_seconds.append(time.process_time() - start)
        expected = [*prediction.probabilities.values(), *prediction.values.values()]
        differences.append(np.abs(np.subtract(result["outputs"], expected)).max())
    runtime_seconds = [result["seconds"] for result in results]
    return {
        "model": model_path,
        "max_difference": f"{max(differences):.1e}",
        "megabytes": round(sum(file.stat().st_size for file in output_directory.glob("model.onnx*")) / 1e6, 1),
        "export_seconds": round(export_seconds, 1),
        # Each pair is onnxruntime, then `predict`.
        "one_clip_process_seconds": [round(runtime_process_seconds, 2), round(predict_process_seconds, 2)],
        "clip_milliseconds": [
            round(1000 * np.mean(seconds), 1) for seconds in (runtime_seconds[:-1], predict_seconds[1:-1])
        ],
        "joined_seconds": [round(runtime_seconds[-1], 2), round(predict_seconds[-1], 2)],
    }


def main() -> None:
    data_root, python, *model_paths = sys.argv[1:]
    for model_path in model_paths:
        with tempfile.TemporaryDirectory() as directory_name:
            paths = select_recordings(Path(data_root), Path(directory_name))
            print(json.dumps(measure_model(model_path, python, paths, Path(directory_name))), flush=True)


if __name__ == "__main__":
    main()
