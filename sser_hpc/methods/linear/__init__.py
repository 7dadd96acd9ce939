"""Linear classifiers: the probe, CORAL, TCA and self-training."""
