"""The regret of each rule for choosing a sweep's trial: its gap to the best trial, in points of target UAR.

python -m benchmarks.selection EXPERIMENT ...

The sweeps should be unpruned and sampled at random, so that no rule has influenced their trials. With `sweep.seeds`, a
trial's true score is the mean of its repeats' UARs.
"""

import json
import sys
from pathlib import Path

import numpy as np

from sser_hpc.execution.tuning.agreement import read_target_probabilities
from sser_hpc.training.metrics import compute_agreement, compute_mutual_information, compute_nuclear_norm


def compute_regrets(directory: Path) -> dict[str, float]:
    """Return the regret of each selection rule on the sweep in `directory`."""
    runs = [run for run in json.loads((directory / "results.json").read_text())["runs"] if run["status"] == "done"]
    [target] = runs[0]["scores"].keys() - runs[0]["protocol"]["speakers"]["test"].keys()
    repeats_by_run = {run["id"]: run.get("repeats", [{**run, "id": "."}]) for run in runs}
    uars = np.array(
        [[100 * repeat["scores"][target]["uar"] for repeat in repeats] for repeats in repeats_by_run.values()]
    ).mean(axis=1)
    probabilities = np.array(  # (trial_count, repeat_count, clip_count, class_count)
        [
            [read_target_probabilities(directory / run_id / repeat["id"]) for repeat in repeats]
            for run_id, repeats in repeats_by_run.items()
        ]
    )
    scores = {
        "validation": np.array([run["validation_uar"] for run in runs]),
        "information": np.array([list(map(compute_mutual_information, trial)) for trial in probabilities]).mean(axis=1),
        "nuclear norm": np.array([list(map(compute_nuclear_norm, trial)) for trial in probabilities]).mean(axis=1),
        "agreement": compute_agreement(probabilities.mean(axis=1)),
    }
    scores["both"] = scores["nuclear norm"] + scores["agreement"]
    selected_uars = {rule: uars[values.argmax()] for rule, values in scores.items()} | {"at random": uars.mean()}
    return {rule: uars.max() - uar for rule, uar in selected_uars.items()}


if __name__ == "__main__":
    table = {Path(directory).name: compute_regrets(Path(directory)) for directory in sys.argv[1:]}
    rules = list(next(iter(table.values())))
    table["mean"] = {rule: np.mean([row[rule] for row in table.values()]) for rule in rules}
    print("| sweep |", " | ".join(rules), "|\n" + "|---" * (1 + len(rules)) + "|")
    for sweep, row in table.items():
        print(f"| {sweep} |", " | ".join(f"{value:.1f}" for value in row.values()), "|")
