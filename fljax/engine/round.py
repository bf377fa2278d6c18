"""One round, as one pure function. It knows the protocols and no method by name.

sample → message → prepare → local training → craft → aggregate → server step → repair → observe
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
from fljax.aggregators.updates import Models
from fljax.algorithms import Uploads
from fljax.attacks import Adversary, View
from fljax.attacks.base import as_function
from fljax.attacks.view import Probe
from fljax.engine import plugin_checks
from fljax.engine.federation import Federation
from fljax.engine.local_training import (
    Cohort,
    flat,
    root_update,
    shifted_buffers,
    train_clients,
    unflat,
)
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.schedules import sample
from fljax.engine.state import State, server_view, settled
from fljax.kernels.matrix import Matrix
from fljax.kernels.rows import put_one, take
from fljax.models import Weights
from fljax.server import Server

REVISION = 1  # As a method's: it rises when the results of plain FedAvg change.


class Roster(NamedTuple):
    """The sampled clients of a round; each field is `[clients_per_round]`."""

    client: Any
    attacker: Any  # Whether it attacked in this round.
    norm: Any  # Of the parameter update that it sent.
    accepted: Any
    weight: Any
    score: Any = None  # If the rule gives any.
    dropped: Any = None  # If clients can drop out.


class Record(NamedTuple):
    """What happened in a round."""

    roster: Roster
    numbers: dict[str, Any]  # From the plug-ins, as columns of `metrics.csv`.
    diverged: Any
    updates: Any = None  # [n, d], as they were sent, if the plan keeps them.


def play_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    plan, number = plan.after(state.round), state.round + 1
    start, cohort = state, _draw_cohort(plan, federation, state)
    server_with = functools.partial(server_view, plan, federation, number=number)
    state = _begin(plan, state, server_with(state.weights))
    message = plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense)
    adversary = functools.partial(_adversary, plan, federation, cohort, message)
    if len(federation.attackers):
        state = _prepare_attack(plan, state, adversary(state), cohort.attacking)
    (total, further), sent, state = train_clients(plan, federation, state, message, cohort)

    if plan.streams:
        outcome = _finish_stream(plan, state, cohort, total, sent)
    else:
        screen = _screen(plan, federation, state, cohort, server_with(state.weights), sent.buffers)
        rows, acted = sent.params, jnp.asarray(True)
        if plan.attack.crafts and len(federation.attackers):
            ranks = jnp.where(cohort.attacking, federation.ranks[cohort.ids], -1)
            rows, acted, state = _craft(plan, state, adversary(state), screen(rows), rows, ranks)
        outcome = _aggregate(plan, state, screen(rows))._replace(rows=rows, acted=acted)
    state = dataclasses.replace(state, aggregator=outcome.state)
    state = _step_server(plan, state, outcome.aggregate, further, cohort.sending.sum())

    state = _repair(plan, state, server_with(state.weights))
    if len(federation.attackers):
        seen = plan.attack.observe(state.key_for(Purpose.OBSERVE), state.attack, adversary(state))
        state = dataclasses.replace(state, attack=seen)
    state = dataclasses.replace(state, round=number)
    plugin_checks.require_steady(plan, start, state)
    return plan.placement.replicate((settled(plan, state), _record(plan, state, cohort, outcome)))


class _Outcome(NamedTuple):
    """Of the rule."""

    aggregate: Aggregate
    state: Any
    valid: jax.Array
    squared_norms: jax.Array
    rows: Any = None
    acted: Any = True  # Whether the attack did, if it crafts.


def _draw_cohort(plan: Plan, federation: Federation, state: State) -> Cohort:
    scheduled = plan.schedule.attacks(state.round + 1, federation.ranks)
    count, forced = plan.setup.clients_per_round, scheduled & plan.schedule.forces
    ids = sample(state.key_for(Purpose.SAMPLING), count, federation.sizes, forced)
    sizes, sending = federation.sizes[ids].astype(float), jnp.ones(count, bool)
    if plan.dropout is not None:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(state.key_for(Purpose.DROPOUT), ids)
        sending = jax.vmap(jax.random.uniform)(keys) >= plan.dropout
    weights = sizes if plan.weighting == "samples" else jnp.ones_like(sizes)
    return Cohort(ids, sending, sending & scheduled[ids] & plan.under_attack, weights)


def _begin(plan: Plan, state: State, server: Server) -> State:
    rule, key = plan.aggregator, state.key_for(Purpose.BEGIN_ROUND)
    weights, begun = rule.begin_round(key, state.aggregator, server)
    state = _with_weights(plan, dataclasses.replace(state, aggregator=begun), weights)
    return _with_flat_params(plan, state, rule.before_round, Purpose.BEFORE_ROUND)


def _adversary(
    plan: Plan, federation: Federation, cohort: Cohort, message: Any, state: State
) -> Adversary:
    return Adversary(
        model=plan.model,
        weights=state.weights,
        message=message,
        data=lambda rank: federation.client_data(federation.attackers[rank], plan.augment),
        num_attackers=len(federation.attackers),
        num_clients=plan.setup.num_clients,
        round=state.round + 1,
        present=jnp.zeros_like(federation.ranks, bool)
        .at[cohort.ids]
        .set(cohort.attacking)[federation.attackers],
        own_states=state.attackers,
    )


def _finish_stream(plan: Plan, state: State, cohort: Cohort, total: Any, receipts: Any) -> _Outcome:
    rule = (plan.aggregator, state.key_for(Purpose.AGGREGATOR), state.aggregator)
    given = (flat(total), receipts, cohort.weights, flat(state.weights).params)
    aggregate, after = plan.placement.on_each(streaming.finish, *rule, *given)
    return _Outcome(aggregate, after, receipts.valid, receipts.squared_norm)


def _screen(
    plan: Plan, federation: Federation, state: State, cohort: Cohort, server: Server, buffers: Any
) -> Callable[[jax.Array], Updates]:
    """From the clients' rows to all that the rule is given."""
    rule, key, sizes = plan.aggregator, state.key_for(Purpose.ROOT_UPDATE), federation.sizes
    models = Models(server, functools.partial(_map_models, plan, server.weights))
    return functools.partial(
        Updates.screen,
        buffers=buffers,
        mask=cohort.sending,
        weights=cohort.weights,
        clients=cohort.ids,
        model=flat(state.weights).params,
        root=root_update(key, server, sizes[cohort.ids]) if rule.needs_root else None,
        last_layer=plan.setup.last_layer,
        _models=(lambda: models) if rule.needs_server else None,
    )


def _map_models(
    plan: Plan, start: Weights, function: Callable[..., Any], rows: Matrix, buffers: Any, more: Any
) -> Any:
    def fetch(index: jax.Array) -> Any:
        chosen = plan.placement.by_columns(rows.map(lambda block: block[index]).dense())
        return chosen, *take((buffers, more), index)

    def run(row: Any) -> Any:
        update, drift, arguments = row
        params = optax.tree.add(start.params, unflat(update, start.params))
        return function(Weights(params, shifted_buffers(start.buffers, drift)), *arguments)

    return plan.placement.map_rows(run, fetch, len(buffers))


def _aggregate(plan: Plan, state: State, updates: Updates) -> _Outcome:
    result = plan.aggregator.apply(state.key_for(Purpose.AGGREGATOR), state.aggregator, updates)
    plugin_checks.require_aggregate(plan, result)
    return _Outcome(*result, updates.mask, updates.squared_norms)


def _repair(plan: Plan, state: State, server: Server) -> State:
    defense = plan.defense.after_round(state.key_for(Purpose.DEFENSE), state.defense, server)
    weights, defense = plan.defense.repair(state.key_for(Purpose.REPAIR), defense, server)
    return _with_weights(plan, dataclasses.replace(state, defense=defense), weights)


def _record(plan: Plan, state: State, cohort: Cohort, outcome: _Outcome) -> Record:
    # Screening keeps the model finite when all honest training blows up; that is divergence too.
    honest, aggregate = cohort.sending & ~cohort.attacking, outcome.aggregate
    witnesses = jnp.where(honest.any(), honest, cohort.sending)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights)])
    diverged = ~finite.all() | (witnesses.any() & ~(outcome.valid & witnesses).any())
    norms = jnp.where(cohort.sending, jnp.sqrt(outcome.squared_norms), jnp.nan)
    roster = Roster(cohort.ids, cohort.attacking, norms, aggregate.accepted, aggregate.weight)
    if aggregate.score is not None:
        roster = roster._replace(score=jnp.where(outcome.valid, aggregate.score, jnp.nan))
    if plan.dropout is not None:
        roster = roster._replace(dropped=~cohort.sending)
    numbers = {} if aggregate.f is None else {"f": aggregate.f}
    for kind in ("attack", "aggregator", "defense", "algorithm"):
        counts = cohort.attacking.any() & outcome.acted if kind == "attack" else True
        for name, value in getattr(plan, kind).numbers(getattr(state, kind)).items():
            numbers[f"{kind}.{name}"] = jnp.where(counts, value, jnp.nan)
    return Record(roster, numbers, diverged, outcome.rows if plan.keeps_updates else None)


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
    ranks: jax.Array,
) -> tuple[jax.Array, jax.Array, State]:
    """Returns the rows as they are sent, and whether the attack acted."""
    attack, attacking = plan.attack, ranks >= 0
    probe = Probe.of(plan.aggregator, state.aggregator, state.key_for(Purpose.PROBE), updates)
    rule = probe if attack.probes_rule else None
    view = View.of(
        updates, attacking, attack.knowledge, rule=rule, adversary=adversary, ranks=ranks
    )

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


def _step_server(
    plan: Plan, state: State, aggregate: Aggregate, further: Any, count: jax.Array
) -> State:
    params, buffers = state.weights
    direction, drift = aggregate.params, aggregate.buffers
    if not plan.streams:  # Else XLA would gather all the updates, and not just their aggregate.
        direction, drift = plan.placement.by_columns((direction, drift), axis=0)
    direction, drift = plan.placement.replicate((direction, drift))
    uploads = Uploads(unflat(direction, params), further, count, plan.setup.num_clients)
    direction, algorithm = plan.algorithm.step(state.algorithm, uploads)
    optimizer = plan.server_optimizer.build(plan.server_lr)
    step, moments = optimizer.update(jax.tree.map(jnp.negative, direction), state.optimizer, params)
    params = optax.apply_updates(params, step)
    # An adaptive optimiser's rate is a step length, not a share of the aggregate.
    rate = plan.server_lr if plan.server_optimizer.is_sgd else 1
    state = dataclasses.replace(state, optimizer=moments, algorithm=algorithm)
    state = _with_weights(plan, state, Weights(params, shifted_buffers(buffers, rate * drift)))
    return _with_flat_params(plan, state, plan.aggregator.after_step, Purpose.AFTER_STEP)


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
