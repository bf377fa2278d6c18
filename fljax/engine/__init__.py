"""The experiment, the compiled round, and evaluation."""
