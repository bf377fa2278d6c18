"""Attacks: what the clients under an adversary's control train on and send."""

from fljax.attacks.backdoors import DBA, BadNets
from fljax.attacks.base import Adversary, Attack, Attacker, NoAttack, View

__all__ = ["DBA", "Adversary", "Attack", "Attacker", "BadNets", "NoAttack", "View"]
