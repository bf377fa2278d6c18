"""The fields of an experiment that name a component, and what resolves each."""

from typing import Any

from fljax.aggregators import Aggregator
from fljax.algorithms import Algorithm
from fljax.attacks import Attack
from fljax.data import Partition
from fljax.defenses import Defense
from fljax.engine.schedules import Schedule
from fljax.training import Augment, Optimizer
from fljax.training.rates import RateSchedule

KINDS: dict[str, Any] = {
    **{x.kind: x for x in (Partition, Augment, Algorithm, Attack, Schedule, Aggregator, Defense)},
    **dict.fromkeys(("lr_schedule", "server_lr_schedule"), RateSchedule),
    **dict.fromkeys(("client_optimizer", "server_optimizer"), Optimizer),
}
