"""Sweeps: Optuna suggests the trials, and Ray Tune runs the workers that train them."""
