"""Accuracy and speed, measured beside peers. docs/benchmarks.md has the commands and results."""
