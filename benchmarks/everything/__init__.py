"""Every feature, at sizes that nothing was tuned for."""
