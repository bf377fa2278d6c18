"""The protocol of an attack."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax

from fljax.aggregators import Aggregate
from fljax.components import Setup
from fljax.data import Samples
from fljax.models import Model, Weights
from fljax.training import Client, ClientData, Trainer


@dataclasses.dataclass(frozen=True)
class Attacker(Client):
    """A client in a round in which it attacks."""

    rank: jax.Array  # Its number among the attackers, from 0.
    num_attackers: int  # In the whole population.
    attack_state: Any
    boost: Any  # The scale that replaces the model under `single_shot`; otherwise 1.


@dataclasses.dataclass(frozen=True)
class Adversary:
    """What the adversary knows before its clients train."""

    model: Model
    weights: Weights
    message: Any  # The defence's, which every client receives.
    data: Callable[[Any], ClientData]  # Of the attacker with this rank.
    num_attackers: int


@dataclasses.dataclass(frozen=True)
class View:
    """What the adversary knows after local training. Rows outside its knowledge are zero."""

    updates: jax.Array  # [n, d].
    attackers: jax.Array  # [n]; the rows that it sends. Their number varies from round to round.
    pool: jax.Array  # [n]; the finite rows from which it estimates a benign update.
    rule: Callable[[jax.Array, jax.Array], Aggregate] | None  # (rows, mask), if it may probe.


class Attack(Trainer, kind="attack"):
    """An attack. Attackers train as honest clients do unless a hook of `Trainer` is overridden.

    Those hooks get an `Attacker`. `prepare` and `craft` run only in rounds with an attacker.
    """

    knowledge: ClassVar[Literal["own", "honest"]] = "own"  # Whose updates make up the pool.
    probes_rule: ClassVar[bool] = False

    def check_test_set(self, test: Samples) -> None:
        """Raises `ValueError` if success cannot be measured on these stored NumPy samples."""

    def init(self, key: jax.Array, setup: Setup) -> Any:
        """The state before the first round."""
        return ()

    def prepare(self, key: jax.Array, state: Any, adversary: Adversary) -> Any:
        """Returns the new state before local training, for example with a learnt trigger."""
        return state

    def craft(self, key: jax.Array, state: Any, view: View) -> tuple[jax.Array, Any]:
        """Returns what attackers send, `[d]` for all or `[n, d]` by row, and the new state."""
        return view.updates, state

    def test_inputs(self, state: Any, clean: Samples) -> Samples | None:
        """Triggered copies of test samples, with the labels that the adversary wants for them.

        Attack success is measured on those whose true label differs. None means no backdoor.
        """
        return None

    @property
    def crafts(self) -> bool:
        """Whether `craft` is overridden."""
        return type(self).craft is not Attack.craft


class NoAttack(Attack, name="none"):
    """Everyone is honest. Clients are still sampled as they would be under attack."""
