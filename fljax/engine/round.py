"""One round, as one pure function. It knows the three protocols and no method by name.

sample → message → prepare → local training → craft → aggregate → server step → after_round → repair
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fljax.aggregators import Aggregate, Updates, streaming
from fljax.attacks import Adversary, View
from fljax.attacks.base import as_function
from fljax.attacks.view import Probe
from fljax.engine import contracts
from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.schedules import sample
from fljax.engine.state import State, server_view, settled
from fljax.engine.visits import Cohort, flat, root_update, train_clients
from fljax.kernels.rows import put_one
from fljax.models import Weights
from fljax.models.adapter import clamp_variances

REVISION = 1  # As a method's: it rises when the results of plain FedAvg change.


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
    numbers: dict[str, Any]  # From the plug-ins, as columns of `metrics.csv`.
    diverged: Any


def play_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    start, cohort = state, _draw_cohort(plan, federation, state)
    state = _with_flat_params(plan, state, plan.aggregator.before_round, Purpose.BEFORE_ROUND)
    message = plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense)
    adversary, attacking = _adversary(plan, federation, state, message), cohort.attacking
    if adversary.num_attackers:
        state = _prepare_attack(plan, state, adversary, attacking)
    total, sent, state = train_clients(plan, federation, state, message, cohort)

    model, key = flat(state.weights).params, state.key_for(Purpose.AGGREGATOR)
    rule, acted = plan.aggregator, attacking.any()
    if plan.streams:
        valid, squared_norms, _ = sent
        aggregate, after = plan.placement.on_each(
            streaming.finish, rule, key, state.aggregator, flat(total), sent, cohort.weights, model
        )
    else:
        screen = functools.partial(
            Updates.screen,
            buffers=sent.buffers,
            mask=jnp.ones_like(attacking),
            weights=cohort.weights,
            clients=cohort.ids,
            model=model,
            root=root_update(plan, federation, state, cohort) if rule.needs_root else None,
            last_layer=plan.setup.last_layer,
        )
        rows = sent.params
        if plan.attack.crafts and adversary.num_attackers:
            rows, acted, state = _craft(plan, state, adversary, screen(rows), rows, attacking)
        updates = screen(rows)
        valid, squared_norms = updates.mask, updates.squared_norms
        result = rule.apply(key, state.aggregator, updates)
        contracts.require_aggregate(plan, result)
        aggregate, after = result
    state = _step_server(plan, dataclasses.replace(state, aggregator=after), aggregate)

    server = server_view(plan, federation, state.weights)
    defense = plan.defense.after_round(state.key_for(Purpose.DEFENSE), state.defense, server)
    weights, defense = plan.defense.repair(state.key_for(Purpose.REPAIR), defense, server)
    state = dataclasses.replace(state, round=state.round + 1, defense=defense)
    state = _with_weights(plan, state, weights)
    contracts.require_steady(plan, start, state)

    # Screening keeps the model finite when all honest training blows up; that is divergence too.
    witnesses = jnp.where(attacking.all(), True, ~attacking)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights)])
    diverged = ~(finite.all() & (valid & witnesses).any())
    norms = jnp.sqrt(squared_norms)
    roster = Roster(cohort.ids, attacking, norms, aggregate.accepted, aggregate.weight)
    numbers = {} if aggregate.f is None else {"f": aggregate.f}
    for kind, counts in (("attack", acted), ("aggregator", True), ("defense", True)):
        for name, value in getattr(plan, kind).numbers(getattr(state, kind)).items():
            numbers[f"{kind}.{name}"] = jnp.where(counts, value, jnp.nan)
    return plan.placement.replicate((settled(plan, state), Record(roster, numbers, diverged)))


def _draw_cohort(plan: Plan, federation: Federation, state: State) -> Cohort:
    scheduled = plan.schedule.attacks(state.round + 1, federation.ranks)
    count, forced = plan.setup.clients_per_round, scheduled & plan.schedule.forces
    ids = sample(state.key_for(Purpose.SAMPLING), count, federation.sizes, forced)
    sizes = federation.sizes[ids].astype(float)
    weights = sizes if plan.weighting == "samples" else jnp.ones_like(sizes)
    return Cohort(ids, scheduled[ids] & plan.under_attack, weights)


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
            row = plan.model.without_frozen(update_of(seats[index]))
            return plan.placement.by_columns(put_one(rows, seats[index], row))

        return jax.lax.fori_loop(0, attacking.sum(), send, trained), after

    acts = attacking.any() & view.pool.any()
    rows, after = jax.lax.cond(acts, craft, lambda: (trained, state.attack))
    return rows, acts, dataclasses.replace(state, attack=after)


def _step_server(plan: Plan, state: State, aggregate: Aggregate) -> State:
    params, buffers = state.weights
    direction, drift = aggregate.params, aggregate.buffers
    if not plan.streams:  # Else XLA would gather all the updates, and not just their aggregate.
        direction, drift = plan.placement.by_columns((direction, drift), axis=0)
    direction, drift = plan.placement.replicate((direction, drift))
    unravel = _unravel(params)
    optimizer = plan.server_optimizer.build(plan.server_lr)
    step, moments = optimizer.update(unravel(-direction), state.optimizer, params)
    params = optax.apply_updates(params, step)
    # An adaptive optimiser's rate is a step length, not a share of the aggregate.
    rate = plan.server_lr if plan.server_optimizer.is_sgd else 1
    buffers = clamp_variances(_unravel(buffers)(ravel_pytree(buffers)[0] + rate * drift))
    state = dataclasses.replace(state, optimizer=moments)
    state = _with_weights(plan, state, Weights(params, buffers))
    return _with_flat_params(plan, state, plan.aggregator.after_step, Purpose.AFTER_STEP)


def _unravel(like: Any) -> Callable[[jax.Array], Any]:
    """From a float32 vector to this tree, whose leaves may have any type."""
    vector, unravel = ravel_pytree(like)
    return lambda values: unravel(values.astype(vector.dtype))


def _with_flat_params(
    plan: Plan, state: State, hook: Callable[..., jax.Array], purpose: Purpose
) -> State:
    """Lets the rule change the global parameters."""
    params, unravel = ravel_pytree(state.params)
    changed = hook(state.key_for(purpose), state.aggregator, params)
    if changed is params:
        return state
    return _with_weights(plan, state, state.weights._replace(params=unravel(changed)))


def _with_weights(plan: Plan, state: State, weights: Weights) -> State:
    """Every change of the global model goes through here, which keeps the frozen parameters."""
    params = plan.model.with_frozen(weights.params, state.params)
    return dataclasses.replace(state, weights=Weights(params, weights.buffers))
