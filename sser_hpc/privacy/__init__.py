"""Differential privacy: the mechanisms, their randomness, and privacy accounting."""
