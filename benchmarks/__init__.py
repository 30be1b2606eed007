"""Measurements, which `python -m benchmarks` runs. No test depends on them."""
