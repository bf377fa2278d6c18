"""The fingerprints of a user's plug-ins: what each computes in a round.

Each is traced by the engine itself, so every hook counts just as it is called. The other plug-ins
are left out unless it can see them, so that an edit is laid at the right door.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from fljax import components, fingerprint
from fljax.aggregators import FedAvg
from fljax.algorithms import Plain
from fljax.attacks import NoAttack
from fljax.components import Setup
from fljax.data import Samples, as_inputs
from fljax.defenses import Defense, NoDefense
from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.round import play_round
from fljax.engine.schedules import Random
from fljax.engine.state import initial_state
from fljax.fingerprint import Fingerprint
from fljax.models import Weights
from fljax.runtime.placement import Placement
from fljax.server import Server
from fljax.training import Client, Optimizer
from fljax.training.augment import NoAugment


def fingerprints(plan: Plan, federation: Federation) -> dict[str, Fingerprint]:
    """By the experiment's field, for each component that holds a user's code."""
    found = {"model": plan.model.fingerprint} if plan.model.fingerprint else {}
    for name, alone in _each_alone(plan):
        key = jax.eval_shape(jax.random.key, 0)
        given = jax.eval_shape(lambda x: x, (alone, federation, key, plan.model.shapes))
        leaves, structure = jax.tree.flatten(given)
        found[name] = fingerprint.once(
            (structure, *leaves), functools.partial(fingerprint.of, _all_hooks, *given)
        )
    return found


class _Idle(Defense):
    """Stands for a defence whose work on the model is of no interest, and takes long to trace."""

    defense: Defense = NoDefense()

    def init_server(self, key: jax.Array, server: Server) -> Any:
        return self.defense.init_server(key, server)

    def init_client(self, setup: Setup) -> Any:
        return self.defense.init_client(setup)

    def message(self, key: jax.Array, state: Any) -> Any:
        return self.defense.message(key, state)

    def train(self, client: Client) -> tuple[Weights, Any]:
        return client.weights, client.state


def _each_alone(plan: Plan) -> Iterator[tuple[str, Plan]]:
    attack, rule, optimizer = plan.attack, plan.aggregator, plan.recipe.optimizer
    neutral = dataclasses.replace(
        plan,
        attack=NoAttack(),
        defense=_Idle(),
        aggregator=FedAvg(),
        algorithm=Plain(),
        schedule=Random(),
        augment=NoAugment(),
        keeps_updates=False,
        server_optimizer=Optimizer(),
        placement=Placement((jax.local_devices()[0],)),
    )
    prober = attack if attack.probes_rule and not components.has_users_code(attack) else NoAttack()
    changes: dict[str, dict[str, Any]] = {
        "attack": {
            "attack": attack,
            "schedule": plan.schedule,
            "defense": _Idle(plan.defense),
            "aggregator": rule if attack.probes_rule else FedAvg(),
        },
        "aggregator": {"aggregator": rule, "attack": prober},
        "defense": {"defense": plan.defense},
        "schedule": {"schedule": plan.schedule},
        "algorithm": {"algorithm": plan.algorithm, "defense": NoDefense()},
        "augment": {"augment": plan.augment, "defense": NoDefense()},
    }
    for name, fields in changes.items():
        if components.has_users_code(fields[name]):
            yield name, dataclasses.replace(neutral, **fields)
    if not optimizer.is_built_in:
        yield "client_optimizer", dataclasses.replace(neutral, defense=NoDefense())
    if not plan.server_optimizer.is_built_in:
        own = plan.server_optimizer
        yield "server_optimizer", dataclasses.replace(neutral, server_optimizer=own)


def _all_hooks(plan: Plan, federation: Federation, key: jax.Array, weights: Weights) -> Any:
    first = initial_state(plan, federation, key, weights)
    # Else two entries of a state that start equal could not be told apart.
    state = jax.lax.optimization_barrier(first)
    clean = Samples(as_inputs(federation.store.inputs[:2]), federation.store.labels[:2])
    on_images = len(plan.model.input_shape) == 3
    return {
        "first": first,
        "round": play_round(plan, federation, state),
        "message": plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense),
        "inverted": on_images and plan.defense.inverted(state.defense, state.clients),
        "tests": [
            (attack.test_inputs(own, clean), attack.held_out())
            for attack, own in plan.attack.backdoors(state.attack)
        ],
        "schedule": (plan.schedule.attacks(state.round, federation.ranks), plan.schedule.replaces),
    }
