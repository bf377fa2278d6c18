"""What XLA makes of a round for an H100, with no card: `python -m benchmarks.compiled`."""
