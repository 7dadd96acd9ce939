"""Benchmarks of each stage against its best alternative. See README.md in this directory."""
