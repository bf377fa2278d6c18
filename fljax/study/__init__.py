"""Drives runs, sweeps and scans to their end."""
