"""Defences that read no single update, and so work under secure aggregation."""

from fljax.defenses.all_targets import AllTargets
from fljax.defenses.augmentation import Cutout, Mixup
from fljax.defenses.base import Defense, NoDefense, Server
from fljax.defenses.flip import FLIP
from fljax.defenses.lin import Lin
from fljax.defenses.stamping import Stamping

__all__ = [
    "FLIP",
    "AllTargets",
    "Cutout",
    "Defense",
    "Lin",
    "Mixup",
    "NoDefense",
    "Server",
    "Stamping",
]
