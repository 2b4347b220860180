"""What the benchmarks run, beside `workloads.py`."""
