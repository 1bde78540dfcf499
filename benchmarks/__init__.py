"""Timings of this project, beside its peers and alone. See `python -m benchmarks --help`."""
