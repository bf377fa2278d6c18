"""Running an experiment to its end, and what that writes."""
