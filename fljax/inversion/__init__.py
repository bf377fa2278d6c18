"""Trigger inversion: finding a small stamp that sends inputs to a chosen class."""

from fljax.inversion.goals import Goals, asymmetric, symmetric, universal
from fljax.inversion.inverter import Inversion, Inverter, Search, loss_change
from fljax.inversion.trigger import Trigger

__all__ = [
    "Goals",
    "Inversion",
    "Inverter",
    "Search",
    "Trigger",
    "asymmetric",
    "loss_change",
    "symmetric",
    "universal",
]
