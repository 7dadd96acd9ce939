"""The expected calibration error of finished experiments, before and after their temperatures.

sser-hpc launch jobs/own_recordings.yaml data.root=DIR data.source=emodb data.folds=5 grid.folds=all
python -m benchmarks.calibration runs/own_recordings-*

Folds and seeds are pooled. With `--telephone`, each model also predicts telephone-band copies of its scored clips.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import sser_hpc
from benchmarks.degradations import simulate_telephone
from sser_hpc.features.audio import SAMPLE_RATE
from sser_hpc.label_types.calibration import compute_bin_sums, compute_calibration_error, compute_noise_floor
from sser_hpc.workspace.records import EnsembleResult, RunResult, load_results
from sser_hpc.workspace.uncalibrated import read_uncalibrated_outputs


def predict_telephone_copies(run_directory: Path, table: pd.DataFrame) -> pd.DataFrame:
    """Return the probabilities, by class, of the model in `run_directory` for a copy of each clip in `table`."""
    import librosa  # slow to import

    model = sser_hpc.load(run_directory)
    rows = []
    for path in table.path:
        wave = simulate_telephone(librosa.load(path, sr=SAMPLE_RATE)[0], (), np.random.default_rng(0))
        prediction = model.predict(wave, rate=SAMPLE_RATE, require_speech=False)
        assert not isinstance(prediction, list)
        rows.append(prediction.probabilities)
    return pd.DataFrame(rows)


def read_conditions(run_directory: Path, has_telephone: bool) -> Iterator[pd.DataFrame]:
    """Yield the clips that the run in `run_directory` scored, with their confidence in each condition."""
    table = pd.read_csv(run_directory / "predictions.csv")
    confidences = table.filter(regex="^p_").max(axis=1)
    outputs = read_uncalibrated_outputs(run_directory)
    yield table.assign(condition="before", confidence=outputs.predictions.max(axis=1) if outputs else confidences)
    if outputs:
        yield table.assign(condition="after", confidence=confidences)
    if has_telephone:
        probabilities = predict_telephone_copies(run_directory, table)
        yield table.assign(
            condition="telephone", confidence=probabilities.max(axis=1), predicted=probabilities.idxmax(axis=1)
        )


def summarize_clips(clips: pd.DataFrame) -> pd.Series:
    """Return the scores of `clips`, which are rows of `read_conditions`."""
    is_correct = clips.label == clips.predicted
    bin_sums = compute_bin_sums(clips.confidence.to_numpy(), is_correct.to_numpy())
    return pd.Series(
        {
            "clips": len(clips),
            "temperature": clips.temperature.median(),
            "uar": is_correct.groupby(clips.label).mean().mean(),
            "accuracy": is_correct.mean(),
            "confidence": clips.confidence.mean(),
            "ece": compute_calibration_error(bin_sums),
            "noise floor": compute_noise_floor(bin_sums),
        }
    )


def main() -> None:
    """Print a row for each experiment, variant, scored corpus and condition."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment_directories", nargs="+", type=Path)
    parser.add_argument("--telephone", action="store_true")
    arguments = parser.parse_args()
    tables = []
    for directory in arguments.experiment_directories:
        results = load_results(directory)
        runs: list[RunResult | EnsembleResult] = [*results.runs, *(results.ensembles or [])]
        for run in runs:
            variant = f"{run.variant or ''}{' (ensemble)' if isinstance(run, EnsembleResult) else ''}"
            fields = {"experiment": directory.name, "variant": variant, "temperature": run.temperature or np.nan}
            tables += [table.assign(**fields) for table in read_conditions(directory / run.id, arguments.telephone)]
    groups = pd.concat(tables, ignore_index=True).dropna(subset="label")
    summary = groups.groupby(["experiment", "variant", "corpus", "condition"], sort=False).apply(summarize_clips)
    print(summary.round(3).astype({"clips": int}).to_string())


if __name__ == "__main__":
    main()
