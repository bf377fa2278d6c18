"""Trigger inversion: finding a small stamp that sends inputs to a chosen class."""

from fljax.inversion import theory
from fljax.inversion.faint import FaintMap, Tones, Warps
from fljax.inversion.goals import Goals, asymmetric, symmetric, universal
from fljax.inversion.inverter import Inversion, Inverter, Search, loss_change, mean_by_class
from fljax.inversion.methods import Method, NeuralCleanse, Objective
from fljax.inversion.sensitivity import Sensitivity
from fljax.inversion.stimulation import ABS
from fljax.trigger import Trigger

__all__ = [
    "ABS",
    "FaintMap",
    "Goals",
    "Inversion",
    "Inverter",
    "Method",
    "NeuralCleanse",
    "Objective",
    "Search",
    "Sensitivity",
    "Tones",
    "Trigger",
    "Warps",
    "asymmetric",
    "loss_change",
    "mean_by_class",
    "symmetric",
    "theory",
    "universal",
]
