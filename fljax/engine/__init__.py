"""The experiment, the compiled round, and its placement on devices."""
