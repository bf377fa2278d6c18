"""Attacks: what the clients under an adversary's control train on and send."""

from fljax.attacks.adaptive import Adaptive
from fljax.attacks.backdoors import DBA, BadNets
from fljax.attacks.base import Attack, Attacker, NoAttack
from fljax.attacks.oblivion import Oblivion
from fljax.attacks.oneshot import get
from fljax.attacks.perturbing import LIE, MinMax, MinSum
from fljax.attacks.simple import IPM, Gaussian, GradientAscent, LabelFlip, Mimic, SignFlip
from fljax.attacks.tailored import AGRTailored, FangKrum, FangTrim
from fljax.attacks.view import Adversary, View

__all__ = [
    "DBA",
    "IPM",
    "LIE",
    "AGRTailored",
    "Adaptive",
    "Adversary",
    "Attack",
    "Attacker",
    "BadNets",
    "FangKrum",
    "FangTrim",
    "Gaussian",
    "GradientAscent",
    "LabelFlip",
    "Mimic",
    "MinMax",
    "MinSum",
    "NoAttack",
    "Oblivion",
    "SignFlip",
    "View",
    "get",
]
