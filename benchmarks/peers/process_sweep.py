"""A search as Hydra's Optuna sweeper runs it: TPE, one new process for each trial, and no pruning.

python -m benchmarks.peers.process_sweep DIRECTORY DEVICE STEP_COUNT TRIAL_COUNT PARALLEL_COUNT
"""

import os
import subprocess
import sys

import optuna


def main(directory: str, device: str, step_count: str, trial_count: str, parallel_count: str) -> None:
    """Run `trial_count` trials of `step_count` steps, `parallel_count` at a time."""

    def run_trial(trial: optuna.Trial) -> float:
        lambdas = [str(trial.suggest_float(f"lambda_{level}", 0.03, 3, log=True)) for level in "fsu"]
        command = [sys.executable, "-m", "benchmarks.peers.torch_hda", directory, device, step_count, *lambdas]
        thread_limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        return float(subprocess.check_output(command, env={**os.environ, **thread_limits}))

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=5))
    study.optimize(run_trial, int(trial_count), n_jobs=int(parallel_count))
    print(study.best_value, study.best_params)


if __name__ == "__main__":
    main(*sys.argv[1:])
