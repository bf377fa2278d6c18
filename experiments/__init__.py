"""Scripts that make the manual's tables. Run one as `python -m experiments.NAME`."""
