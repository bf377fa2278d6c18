"""Attacks that aim at low accuracy."""
