"""One round, as one compiled program. It knows the three protocols and no method by name.

sample → message → prepare → local training → craft → aggregate → server step → after_round
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fljax.aggregators import Aggregate, Updates
from fljax.aggregators.base import squared_norms
from fljax.attacks import Adversary, Attacker, View
from fljax.engine.federation import Federation
from fljax.engine.placement import Jobs
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.schedules import sample
from fljax.engine.state import State, server_view, settled
from fljax.kernels.rows import keep, put, take
from fljax.models import Weights
from fljax.models.adapter import clamp_variances
from fljax.training import Client, ClientData, Trainer


class Roster(NamedTuple):
    """The sampled clients of a round; each field is `[clients_per_round]`."""

    client: Any
    attacker: Any  # Whether it attacked in this round.
    norm: Any  # Of the parameter update that it sent.
    accepted: Any
    weight: Any


# Each core already runs a client. Ordering operations to overlap as well only takes more memory,
# and makes the round's time erratic.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@functools.partial(jax.jit, donate_argnames="state", compiler_options=_IN_ORDER)
def run_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Roster, jax.Array]:
    """Returns the new state, who took part, and whether training has diverged."""
    scheduled = plan.schedule.attacks(state.round + 1, federation.ranks)
    count, forced = plan.setup.clients_per_round, scheduled & plan.schedule.forces
    ids = sample(state.key_for(Purpose.SAMPLING), count, federation.sizes, forced)
    attacking = scheduled[ids] & plan.under_attack

    message = plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense)
    state = _prepare_attack(plan, federation, state, message, attacking)
    updates, state = _train_clients(plan, federation, state, message, ids, attacking)
    if plan.aggregator.needs_root:
        updates = updates._replace(root=_root_update(plan, federation, state))
    if plan.attack.crafts:
        updates, state = _craft(plan, state, updates, attacking)

    norms, updates = jnp.sqrt(squared_norms(updates.params)), updates.screened()
    key = state.key_for(Purpose.AGGREGATOR)
    aggregate, rule_state = plan.aggregator.apply(key, state.aggregator, updates)
    state = _step_server(plan, dataclasses.replace(state, aggregator=rule_state), aggregate)

    server = server_view(plan, federation, state.weights)
    defense = plan.defense.after_round(state.key_for(Purpose.DEFENSE), state.defense, server)
    state = dataclasses.replace(state, round=state.round + 1, defense=defense)

    # Screening keeps the model finite when all honest training blows up; that is divergence too.
    witnesses = jnp.where(attacking.all(), True, ~attacking)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights)])
    diverged = ~(finite.all() & (updates.mask & witnesses).any())
    roster = Roster(ids, attacking, norms, aggregate.accepted, aggregate.weight)
    return plan.placement.replicate((settled(plan, state), roster, diverged))


def _prepare_attack(
    plan: Plan, federation: Federation, state: State, message: Any, attacking: jax.Array
) -> State:
    if not len(federation.attackers):
        return state
    adversary = Adversary(
        model=plan.model,
        weights=state.weights,
        message=message,
        data=lambda rank: federation.client_data(federation.attackers[rank]),
        num_attackers=len(federation.attackers),
    )
    key = state.key_for(Purpose.ATTACK)
    prepared = jax.lax.cond(
        attacking.any(),
        lambda: plan.attack.prepare(key, state.attack, adversary),
        lambda: state.attack,
    )
    return dataclasses.replace(state, attack=prepared)


class _Briefing(NamedTuple):
    """What every device needs to train any client. A job is a client's id and its state."""

    plan: Plan
    federation: Federation
    key: jax.Array
    weights: Weights
    message: Any
    attack_state: Any

    def defend(self, job: Any) -> tuple[Weights, Any]:
        local, memory = self.plan.defense.train(self._client(*job))
        return _flat_change(local, self.weights), memory

    def attack(self, job: Any) -> tuple[Weights, Any]:
        plan = self.plan
        attacker = Attacker(
            **vars(self._client(*job)),
            rank=self.federation.ranks[job[0]],
            num_attackers=len(self.federation.attackers),
            attack_state=self.attack_state,
            boost=plan.setup.clients_per_round / plan.server_lr if plan.schedule.replaces else 1,
        )
        local, memory = plan.attack.train(attacker)
        return _flat_change(local, self.weights), memory

    def _client(self, number: jax.Array, memory: Any) -> Client:
        key, data = jax.random.fold_in(self.key, number), self.federation.client_data(number)
        model, recipe = self.plan.model, self.plan.recipe
        return Client(key, model, self.weights, data, recipe, self.message, memory)


def _train_clients(
    plan: Plan,
    federation: Federation,
    state: State,
    message: Any,
    ids: jax.Array,
    attacking: jax.Array,
) -> tuple[Updates, State]:
    own_training = attacking & plan.attack.changes_training
    passes = jnp.where(
        own_training, plan.attack.passes(plan.recipe), plan.defense.passes(plan.recipe)
    )
    sizes, memories = federation.sizes[ids].astype(jnp.float32), take(state.clients, ids)
    model, batches = _flat(state.weights), jnp.ceil(sizes / plan.recipe.batch_size)
    key = state.key_for(Purpose.CLIENT)
    (params, buffers), memories = plan.placement.map_clients(
        [_Briefing.defend, *([_Briefing.attack] if plan.attack.changes_training else [])],
        _Briefing(plan, federation, key, state.weights, message, state.attack),
        Jobs((ids, memories), own_training.astype(int), passes * batches),
        like=(model, take(memories, 0)),
    )
    weights = sizes if plan.weighting == "samples" else jnp.ones_like(sizes)
    updates = Updates(params, buffers, jnp.ones_like(attacking), weights, ids, model.params)
    return updates, dataclasses.replace(state, clients=put(state.clients, ids, memories))


def _root_update(plan: Plan, federation: Federation, state: State) -> jax.Array:
    size, key = plan.setup.root_size, state.key_for(Purpose.ROOT_UPDATE)
    data = ClientData(federation.root, jnp.arange(size), jnp.asarray(size))
    local, _ = Trainer().train(Client(key, plan.model, state.weights, data, plan.recipe, (), ()))
    return _flat_change(local, state.weights).params


def _craft(
    plan: Plan, state: State, updates: Updates, attacking: jax.Array
) -> tuple[Updates, State]:
    attack, valid = plan.attack, updates.screened().mask
    pool = attacking & valid
    if attack.knowledge == "honest":
        pool = jnp.where((valid & ~attacking).any(), valid & ~attacking, pool)

    def probe(rows: jax.Array, mask: jax.Array) -> Aggregate:
        # Only the rule and its state are real: nothing here comes from honest training.
        buffers = jnp.zeros_like(updates.buffers)
        mock = updates._replace(params=rows, buffers=buffers, mask=mask).screened()
        return plan.aggregator.apply(state.key_for(Purpose.PROBE), state.aggregator, mock)[0]

    def craft() -> tuple[jax.Array, Any]:
        known = keep(pool | (attacking & valid), updates.params)
        view = View(known, attacking, pool, probe if attack.probes_rule else None)
        rows, attack_state = attack.craft(state.key_for(Purpose.CRAFT), state.attack, view)
        return jnp.where(attacking[:, None], rows, updates.params), attack_state

    acts = attacking.any() & pool.any()
    params, attack_state = jax.lax.cond(acts, craft, lambda: (updates.params, state.attack))
    return updates._replace(params=params), dataclasses.replace(state, attack=attack_state)


def _step_server(plan: Plan, state: State, aggregate: Aggregate) -> State:
    params, buffers = state.weights
    # Without the first constraint, XLA gathers all the updates and not just their aggregate.
    columns = plan.placement.by_columns((aggregate.params, aggregate.buffers), axis=0)
    direction, drift = plan.placement.replicate(columns)
    unravel = ravel_pytree(params)[1]
    optimizer = plan.server_optimizer.build(plan.server_lr)
    step, moments = optimizer.update(unravel(-direction), state.optimizer, params)
    stepped = ravel_pytree(optax.apply_updates(params, step))[0]
    params = unravel(
        plan.aggregator.after_step(state.key_for(Purpose.AFTER_STEP), state.aggregator, stepped)
    )
    # An adaptive optimiser's rate is a step length, not a share of the aggregate.
    rate = plan.server_lr if plan.server_optimizer.is_sgd else 1
    flat, unravel = ravel_pytree(buffers)
    buffers = clamp_variances(unravel(flat + rate * drift))
    return dataclasses.replace(state, weights=Weights(params, buffers), optimizer=moments)


def _flat(weights: Weights) -> Weights:
    return Weights(*(ravel_pytree(part)[0].astype(jnp.float32) for part in weights))


def _flat_change(local: Weights, start: Weights) -> Weights:
    return _flat(optax.tree.sub(local, start))
