"""Benchmarks: `python -m perf --help`."""
