"""Benchmarks. `python -m benchmarks` runs the suite."""
