"""Defences that change what honest clients train on, and so work under secure aggregation."""

from fljax.defenses.all_targets import AllTargets
from fljax.defenses.base import Defense, NoDefense, Server
from fljax.defenses.lin import Lin

__all__ = ["AllTargets", "Defense", "Lin", "NoDefense", "Server"]
