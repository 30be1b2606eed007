"""The models, steps and timing that the benchmarks share."""
