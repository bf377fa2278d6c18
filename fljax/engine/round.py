"""One round, as one compiled program. It knows the three protocols and no method by name.

sample → message → prepare → local training → craft → aggregate → server step → after_round
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fljax.aggregators import Aggregate, Updates
from fljax.attacks import Adversary, Attacker, View
from fljax.attacks.base import as_function
from fljax.attacks.view import Probe
from fljax.engine.federation import Federation
from fljax.engine.placement import Jobs
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.schedules import sample
from fljax.engine.state import State, server_view, settled
from fljax.kernels.layout import unfused
from fljax.kernels.rows import put, put_one, take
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


class Record(NamedTuple):
    """What happened in a round."""

    roster: Roster
    numbers: dict[str, Any]  # From the rule and the attack, as columns of `metrics.csv`.
    diverged: Any


# Each core already runs a client. Ordering operations to overlap as well only takes more memory,
# and makes the round's time erratic.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


@functools.partial(jax.jit, donate_argnames="state", compiler_options=_IN_ORDER)
def run_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    scheduled = plan.schedule.attacks(state.round + 1, federation.ranks)
    count, forced = plan.setup.clients_per_round, scheduled & plan.schedule.forces
    ids = sample(state.key_for(Purpose.SAMPLING), count, federation.sizes, forced)
    attacking, sizes = scheduled[ids] & plan.under_attack, federation.sizes[ids].astype(float)

    state = _with_flat_params(state, plan.aggregator.before_round, Purpose.BEFORE_ROUND)
    message = plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense)
    adversary = _adversary(plan, federation, state, message)
    if adversary.num_attackers:
        state = _prepare_attack(plan, state, adversary, attacking)
    sent, state = _train_clients(plan, federation, state, message, ids, attacking)
    screen = functools.partial(
        Updates.screen,
        buffers=sent.buffers,
        mask=jnp.ones_like(attacking),
        weights=sizes if plan.weighting == "samples" else jnp.ones_like(sizes),
        clients=ids,
        model=_flat(state.weights).params,
        root=_root_update(plan, federation, state) if plan.aggregator.needs_root else None,
        last_layer=plan.setup.last_layer,
    )
    rows, acted = sent.params, attacking.any()
    if plan.attack.crafts and adversary.num_attackers:
        rows, acted, state = _craft(plan, state, adversary, screen(rows), rows, attacking)

    updates = screen(rows)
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
    norms = jnp.sqrt(updates.squared_norms)
    roster = Roster(ids, attacking, norms, aggregate.accepted, aggregate.weight)
    numbers = {} if aggregate.f is None else {"f": aggregate.f}
    for name in plan.attack.logged:
        numbers[f"attack.{name}"] = jnp.where(acted, state.attack[name], jnp.nan)
    return plan.placement.replicate((settled(plan, state), Record(roster, numbers, diverged)))


def _adversary(plan: Plan, federation: Federation, state: State, message: Any) -> Adversary:
    return Adversary(
        model=plan.model,
        weights=state.weights,
        message=message,
        data=lambda rank: federation.client_data(federation.attackers[rank]),
        num_attackers=len(federation.attackers),
        num_clients=plan.setup.num_clients,
    )


def _prepare_attack(plan: Plan, state: State, adversary: Adversary, attacking: jax.Array) -> State:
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
) -> tuple[Weights, State]:
    """Returns the flat change of each client's model."""
    own_training = attacking & plan.attack.changes_training
    passes = jnp.where(
        own_training, plan.attack.passes(plan.recipe), plan.defense.passes(plan.recipe)
    )
    sizes, memories = federation.sizes[ids].astype(jnp.float32), take(state.clients, ids)
    model, batches = _flat(state.weights), jnp.ceil(sizes / plan.recipe.batch_size)
    key = state.key_for(Purpose.CLIENT)
    changes, memories = plan.placement.map_clients(
        [_Briefing.defend, *([_Briefing.attack] if plan.attack.changes_training else [])],
        _Briefing(plan, federation, key, state.weights, message, state.attack),
        Jobs((ids, memories), own_training.astype(int), passes * batches),
        like=(model, take(memories, 0)),
    )
    return changes, dataclasses.replace(state, clients=put(state.clients, ids, memories))


def _root_update(plan: Plan, federation: Federation, state: State) -> jax.Array:
    size, key = plan.setup.root_size, state.key_for(Purpose.ROOT_UPDATE)
    data = ClientData(federation.root, jnp.arange(size), jnp.asarray(size))
    local, _ = Trainer().train(Client(key, plan.model, state.weights, data, plan.recipe, (), ()))
    return _flat_change(local, state.weights).params


def _craft(
    plan: Plan,
    state: State,
    adversary: Adversary,
    updates: Updates,
    trained: jax.Array,
    attacking: jax.Array,
) -> tuple[jax.Array, jax.Array, State]:
    """Returns the rows as they are sent, and whether the attack acted."""
    attack = plan.attack
    probe = Probe.of(plan.aggregator, state.aggregator, state.key_for(Purpose.PROBE), updates)
    rule = probe if attack.probes_rule else None
    view = View.of(updates, attacking, attack.knowledge, rule=rule, adversary=adversary)

    def craft() -> tuple[jax.Array, Any]:
        crafted, after = attack.craft(state.key_for(Purpose.CRAFT), state.attack, view)
        update_of, seats = as_function(crafted), jnp.argsort(~attacking)

        def send(index: jax.Array, rows: jax.Array) -> jax.Array:
            return plan.placement.by_columns(put_one(rows, seats[index], update_of(seats[index])))

        return jax.lax.fori_loop(0, attacking.sum(), send, trained), after

    acts = attacking.any() & view.pool.any()
    rows, after = jax.lax.cond(acts, craft, lambda: (trained, state.attack))
    return rows, acts, dataclasses.replace(state, attack=after)


def _step_server(plan: Plan, state: State, aggregate: Aggregate) -> State:
    params, buffers = state.weights
    # Without the first constraint, XLA gathers all the updates and not just their aggregate.
    columns = plan.placement.by_columns((aggregate.params, aggregate.buffers), axis=0)
    direction, drift = plan.placement.replicate(columns)
    unravel = ravel_pytree(params)[1]
    optimizer = plan.server_optimizer.build(plan.server_lr)
    step, moments = optimizer.update(unravel(-direction), state.optimizer, params)
    params = optax.apply_updates(params, step)
    # An adaptive optimiser's rate is a step length, not a share of the aggregate.
    rate = plan.server_lr if plan.server_optimizer.is_sgd else 1
    flat, unravel = ravel_pytree(buffers)
    buffers = clamp_variances(unravel(flat + rate * drift))
    state = dataclasses.replace(state, weights=Weights(params, buffers), optimizer=moments)
    return _with_flat_params(state, plan.aggregator.after_step, Purpose.AFTER_STEP)


def _with_flat_params(state: State, hook: Callable[..., jax.Array], purpose: Purpose) -> State:
    """Lets the rule change the global parameters."""
    flat, unravel = ravel_pytree(state.params)
    changed = hook(state.key_for(purpose), state.aggregator, flat)
    if changed is flat:
        return state
    return dataclasses.replace(state, weights=state.weights._replace(params=unravel(changed)))


def _flat(weights: Weights) -> Weights:
    def join(part: Any) -> jax.Array:
        leaves = [leaf.ravel().astype(jnp.float32) for leaf in jax.tree.leaves(part)]
        # Fused with the reshapes, joining takes longer than a small model's training.
        return unfused(jnp.concatenate, leaves) if leaves else jnp.zeros(0)

    return Weights(*map(join, weights))


def _flat_change(local: Weights, start: Weights) -> Weights:
    return _flat(optax.tree.sub(local, start))
