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

from fljax.aggregators import Aggregate, Updates
from fljax.algorithms import Uploads
from fljax.attacks import Adversary, View
from fljax.attacks.base import as_function
from fljax.attacks.view import Probe
from fljax.engine import plugin_checks
from fljax.engine.aggregation import apply_rule, finish_stream, screening
from fljax.engine.federation import Federation
from fljax.engine.local_training import (
    Cohort,
    shifted_buffers,
    train_clients,
    unflat,
)
from fljax.engine.plan import Plan
from fljax.engine.randomness import Purpose
from fljax.engine.record import Record, record_of
from fljax.engine.schedules import sample
from fljax.engine.state import State, server_view, settled
from fljax.kernels.rows import put_one
from fljax.models import Weights
from fljax.server import Server

REVISION = 1  # As a method's: it rises when the results of plain FedAvg change.


class Trained(NamedTuple):
    """What the first half of a round hands to the second."""

    cohort: Cohort  # Those whom the schedule names are `attacking`, even without an attack.
    message: Any
    summed: Any
    sent: Any


def play_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    return close_round(plan, federation, *open_round(plan, federation, state))


def open_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Trained]:
    """Up to the end of local training."""
    plan, start = plan.after(state.round), state
    drawn = _draw_cohort(plan, federation, state)
    cohort = _under_attack(plan, drawn)
    state = _begin(plan, state, server_view(plan, federation, state.weights, state.round + 1))
    message = plan.defense.message(state.key_for(Purpose.MESSAGE), state.defense)
    if len(federation.attackers):
        adversary = _adversary(plan, federation, cohort, message, state)
        state = _prepare_attack(plan, state, adversary, cohort.attacking)
    summed, sent, state = train_clients(plan, federation, state, message, cohort)
    plugin_checks.require_steady(plan, start, state)
    return state, Trained(drawn, message, summed, sent)


def close_round(
    plan: Plan, federation: Federation, state: State, trained: Trained
) -> tuple[State, Record]:
    """From the clients' updates to the new state."""
    plan, number, start = plan.after(state.round), state.round + 1, state
    cohort, (total, further), sent = _under_attack(plan, trained.cohort), *trained[2:]
    server_with = functools.partial(server_view, plan, federation, number=number)
    adversary = functools.partial(_adversary, plan, federation, cohort, trained.message)
    if plan.streams:
        outcome = finish_stream(plan, state, cohort, total, sent)
    else:
        screen = screening(
            plan, federation, state, cohort, server_with(state.weights), sent.buffers
        )
        rows, acted = sent.params, jnp.asarray(True)
        if plan.attack.crafts and len(federation.attackers):
            ranks = jnp.where(cohort.attacking, federation.ranks[cohort.ids], -1)
            rows, acted, state = _craft(plan, state, adversary(state), screen(rows), rows, ranks)
        outcome = apply_rule(plan, state, screen(rows))._replace(rows=rows, acted=acted)
    state = dataclasses.replace(state, aggregator=outcome.state)
    state = _step_server(plan, state, outcome.aggregate, further, cohort, federation)

    state = _repair(plan, state, server_with(state.weights))
    if len(federation.attackers):
        seen = plan.attack.observe(state.key_for(Purpose.OBSERVE), state.attack, adversary(state))
        state = dataclasses.replace(state, attack=seen)
    state = dataclasses.replace(state, round=number)
    plugin_checks.require_steady(plan, start, state)
    return settled(plan, state), plan.placement.replicate(record_of(plan, state, cohort, outcome))


def _draw_cohort(plan: Plan, federation: Federation, state: State) -> Cohort:
    scheduled = plan.schedule.attacks(state.round + 1, federation.ranks)
    count, forced = plan.setup.clients_per_round, scheduled & plan.schedule.forces
    ids, drawn = sample(
        state.key_for(Purpose.SAMPLING), count, federation.sizes, forced, plan.chance
    )
    sizes, sending = federation.sizes[ids].astype(float), drawn
    if plan.dropout is not None:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(state.key_for(Purpose.DROPOUT), ids)
        sending &= jax.vmap(jax.random.uniform)(keys) >= plan.dropout
    weights = sizes if plan.weighting == "samples" else jnp.ones_like(sizes)
    return Cohort(ids, sending, sending & scheduled[ids], weights, drawn)


def _under_attack(plan: Plan, cohort: Cohort) -> Cohort:
    return cohort._replace(attacking=cohort.attacking & plan.under_attack)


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
        recipe=plan.recipe,
    )


def _repair(plan: Plan, state: State, server: Server) -> State:
    defense = plan.defense.after_round(state.key_for(Purpose.DEFENSE), state.defense, server)
    weights, defense = plan.defense.repair(state.key_for(Purpose.REPAIR), defense, server)
    return _with_weights(plan, dataclasses.replace(state, defense=defense), weights)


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
    plan: Plan,
    state: State,
    aggregate: Aggregate,
    further: Any,
    cohort: Cohort,
    federation: Federation,
) -> State:
    params, buffers = state.weights
    direction, drift = aggregate.params, aggregate.buffers
    if not plan.streams:  # Else XLA would gather all the updates, and not just their aggregate.
        direction, drift = plan.placement.by_columns((direction, drift), axis=0)
    direction, drift = plan.placement.replicate((direction, drift))
    everyone = federation.sizes if plan.weighting == "samples" else federation.sizes > 0
    uploads = Uploads(
        unflat(direction, params),
        further,
        senders=cohort.sending.sum(),
        num_clients=plan.setup.num_clients,
        share=cohort.weights.sum(where=cohort.sending) / everyone.sum(),
    )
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
