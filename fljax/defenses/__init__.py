"""Defences that read no single update, and so work under secure aggregation."""

from fljax.defenses.all_targets import AllTargets
from fljax.defenses.augmentation import Cutout, Mixup
from fljax.defenses.base import Defense, NoDefense
from fljax.defenses.chain import Chain, chain
from fljax.defenses.flip import FLIP
from fljax.defenses.lin import Lin
from fljax.defenses.stamping import Stamping
from fljax.server import Server

__all__ = [
    "FLIP",
    "AllTargets",
    "Chain",
    "Cutout",
    "Defense",
    "Lin",
    "Mixup",
    "NoDefense",
    "Server",
    "Stamping",
    "chain",
]
