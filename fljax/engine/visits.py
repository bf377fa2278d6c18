"""The local training of a round's clients."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax.aggregators import streaming
from fljax.attacks import Attacker
from fljax.engine.federation import Federation
from fljax.engine.placement import Jobs, Role
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.state import State
from fljax.kernels.layout import unfused
from fljax.kernels.rows import put, take
from fljax.models import Weights
from fljax.training import Client, ClientData, fit


class Cohort(NamedTuple):
    """The clients of a round; each field is `[clients_per_round]`."""

    ids: jax.Array
    attacking: jax.Array
    weights: jax.Array  # Ones, or sample counts.


class _Visit(NamedTuple):
    number: jax.Array
    memory: Any
    weight: jax.Array


class _Briefing(NamedTuple):
    """What every device needs to train any client."""

    plan: Plan
    federation: Federation
    key: jax.Array
    weights: Weights
    message: Any
    attack_state: Any
    total_weight: jax.Array

    def defend(self, visit: _Visit) -> Any:
        return self.upload(visit, *self.plan.defense.train(self._client(visit)))

    def attack(self, visit: _Visit) -> Any:
        plan = self.plan
        replacing = self.total_weight / visit.weight / plan.server_lr
        attacker = Attacker(
            **vars(self._client(visit)),
            rank=self.federation.ranks[visit.number],
            num_attackers=len(self.federation.attackers),
            attack_state=self.attack_state,
            boost=replacing if plan.schedule.replaces else 1,
        )
        return self.upload(visit, *plan.attack.train(attacker))

    def upload(self, visit: _Visit, local: Weights, memory: Any) -> Any:
        """What is summed over the clients, and what is kept of each."""
        params = self.plan.model.with_frozen(local.params, self.weights.params)
        local = Weights(params, local.buffers)
        change = jax.tree.map(lambda a, b: (a - b).astype(jnp.float32), local, self.weights)
        if not self.plan.streams:
            return (), (flat(change), memory)
        term, receipt = streaming.term(self.plan.aggregator, change, visit.weight)
        return term, (receipt, memory)

    def _client(self, visit: _Visit) -> Client:
        key = jax.random.fold_in(self.key, visit.number)
        data, plan = self.federation.client_data(visit.number), self.plan
        given = (self.weights, data, plan.recipe, self.message, visit.memory)
        return Client(key, plan.model, *given, server_lr=plan.server_lr)


def train_clients(
    plan: Plan, federation: Federation, state: State, message: Any, cohort: Cohort
) -> tuple[Any, Any, State]:
    """Returns the sum of the streamed terms and their receipts, or else nothing and flat rows."""
    ids, own_training = cohort.ids, cohort.attacking & plan.attack.changes_training
    passes = jnp.where(
        own_training, plan.attack.passes(plan.recipe), plan.defense.passes(plan.recipe)
    )
    batches = jnp.ceil(federation.sizes[ids].astype(jnp.float32) / plan.recipe.batch_size)
    roles = [Role(_Briefing.defend, len(ids))]
    if plan.attack.changes_training and len(federation.attackers):
        roles.append(Role(_Briefing.attack, len(federation.attackers)))
    key = state.key_for(Purpose.CLIENT)
    given = (state.weights, message, state.attack, cohort.weights.sum())
    briefing = _Briefing(plan, federation, key, *given)
    visits = _Visit(ids, take(state.clients, ids), cohort.weights)
    first = take(visits, 0)
    total, (sent, memories) = plan.placement.map_clients(
        roles,
        briefing,
        Jobs(visits, own_training.astype(int), passes * batches),
        like=jax.eval_shape(lambda: briefing.upload(first, state.weights, first.memory)),
    )
    return total, sent, dataclasses.replace(state, clients=put(state.clients, ids, memories))


def root_update(plan: Plan, federation: Federation, state: State, cohort: Cohort) -> jax.Array:
    """What the server learns from its root set in the steps of the round's largest client, `[d]`.

    With equal epochs on so few samples, it would be far shorter than the clients' updates. With
    their mean steps it still is where they are skewed, as the root set is not.
    """
    size, key, recipe = plan.setup.root_size, state.key_for(Purpose.ROOT_UPDATE), plan.recipe
    data = ClientData(federation.root, jnp.arange(size), jnp.asarray(size))
    steps = recipe.epochs * -(-federation.sizes[cohort.ids].max() // recipe.batch_size)
    recipe = dataclasses.replace(recipe, epochs=-(-steps // data.num_batches(recipe.batch_size)))
    local = fit(key, plan.model, state.weights, data, recipe, prepare=lambda _, b: b, most=steps)
    return flat(optax.tree.sub(local, state.weights)).params


def flat(weights: Weights) -> Weights:
    """The parameters as one vector, and the buffers as another."""

    def join(part: Any) -> jax.Array:
        leaves = [leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(part)]
        # Fused with the reshapes, joining takes longer than a small model's training.
        return unfused(jnp.concatenate, leaves) if leaves else jnp.zeros(0)

    return Weights(*map(join, weights))
