"""Execution backends: the local machine, SLURM and Ray. This package is independent of what a step computes."""
