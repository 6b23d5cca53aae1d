"""Workloads, the benchmark and the command line."""
