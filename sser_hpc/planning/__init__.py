"""Conversion of a spec to steps with cache keys, and of those steps to job requests."""
