"""Workloads that each time pipectl against a baseline in one run: `python -m benchmarks [NAME...]`."""
