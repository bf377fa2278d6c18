"""Attacks: what the clients under an adversary's control train on and send."""

from fljax.attacks.a3fl import A3FL
from fljax.attacks.adaptive import Adaptive
from fljax.attacks.backdoors import DBA, BadNets, Blended
from fljax.attacks.base import Attack, Attacker, NoAttack
from fljax.attacks.edge_case import EdgeCase
from fljax.attacks.oblivion import Oblivion
from fljax.attacks.oneshot import get
from fljax.attacks.perturbing import LIE, MinMax, MinSum
from fljax.attacks.poisoning import Backdoor, Poisoning
from fljax.attacks.simple import IPM, Gaussian, GradientAscent, LabelFlip, Mimic, SignFlip
from fljax.attacks.tactics import (
    PGD,
    AllTargetsAdaptive,
    ConstrainAndScale,
    FlipAdaptive,
    Neurotoxin,
    Tactic,
)
from fljax.attacks.tailored import AGRTailored, FangKrum, FangTrim
from fljax.attacks.view import Adversary, View

__all__ = [
    "A3FL",
    "DBA",
    "IPM",
    "LIE",
    "PGD",
    "AGRTailored",
    "Adaptive",
    "Adversary",
    "AllTargetsAdaptive",
    "Attack",
    "Attacker",
    "Backdoor",
    "BadNets",
    "Blended",
    "ConstrainAndScale",
    "EdgeCase",
    "FangKrum",
    "FangTrim",
    "FlipAdaptive",
    "Gaussian",
    "GradientAscent",
    "LabelFlip",
    "Mimic",
    "MinMax",
    "MinSum",
    "Neurotoxin",
    "NoAttack",
    "Oblivion",
    "Poisoning",
    "SignFlip",
    "Tactic",
    "View",
    "get",
]
