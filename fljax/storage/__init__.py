"""A run's folder: its files, its checkpoint, its identity, and earlier formats."""
