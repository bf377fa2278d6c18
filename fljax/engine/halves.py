"""The round as two programs, so that another rule or attack does not compile training again."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.aggregators import Aggregator, FedAvg
from fljax.aggregators.base import Wrapper
from fljax.attacks import Attack, NoAttack
from fljax.components import overrides
from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.record import Record
from fljax.engine.round import Trained, close_round, open_round
from fljax.engine.state import State, settled
from fljax.runtime import dispatch
from fljax.runtime.placement import Placement

# Within it, programs are reused only while the plug-ins of these fields are unchanged.
Scope = Callable[..., AbstractContextManager[None]]

_MOST_BYTES = 2**29  # Of a round's updates, which the second program may have to copy.
_EARLY_HOOKS = ("begin_round", "before_round")
_STAND_INS = {"aggregator": FedAvg(), "attack": NoAttack()}
_STATES = {"aggregator": ("aggregator",), "attack": ("attack", "attackers")}


def are_used(plan: Plan) -> bool:
    """Not if updates are summed as they are made, nor if a dispatch loops over rounds."""
    size = 4 * plan.setup.clients_per_round * (plan.setup.num_params + plan.setup.num_buffers)
    is_single = plan.placement.rounds_at_once == 1 and not plan.placement.is_eager
    return is_single and not plan.streams and size <= _MOST_BYTES


def training_plan(plan: Plan) -> Plan:
    """The plan without the rule and the attack, if they act only after local training."""
    stand_ins: dict[str, Any] = {name: _STAND_INS[name] for name in _latecomers(plan)}
    return dataclasses.replace(plan, keeps_updates=True, **stand_ins)


def _latecomers(plan: Plan) -> list[str]:
    rule, attack = plan.aggregator, plan.attack
    while isinstance(rule, Wrapper) and not overrides(rule, Wrapper, *_EARLY_HOOKS):
        rule = rule.inner
    early = {
        "aggregator": overrides(rule, Aggregator, *_EARLY_HOOKS),
        "attack": attack.changes_training or overrides(attack, Attack, "prepare", "remember"),
    }
    return [name for name in early if not early[name]]


@functools.partial(dispatch.program, donate_argnames="state")
def run_training(plan: Plan, federation: Federation, state: State) -> tuple[State, Trained]:
    """`open_round`. The devices must divide a program's result evenly, so its rows are padded."""
    state, trained = open_round(plan, federation, state)
    placement = plan.placement

    def widen(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % len(placement.devices))))

    sent = placement.by_columns(jax.tree.map(widen, trained.sent))
    return settled(plan, state), placement.replicate(trained._replace(sent=()))._replace(sent=sent)


@functools.partial(dispatch.program, donate_argnames="state")
def run_closing(
    plan: Plan, federation: Federation, state: State, trained: Trained
) -> tuple[State, Record]:
    """`close_round`, on the result of `run_training`."""
    widths = type(trained.sent)(plan.setup.num_params, plan.setup.num_buffers)
    sent = jax.tree.map(lambda rows, width: rows[:, :width], trained.sent, widths)
    trained = trained._replace(sent=plan.placement.by_columns(sent))
    return close_round(plan, federation, state, trained)


class Halves:
    """Plays one round at a time."""

    def __init__(self, plan: Plan, federation: Federation, scope: Scope) -> None:
        def dispatcher(program: Any, plan: Plan, federation: Federation) -> dispatch.Dispatcher:
            def call(placement: Placement, given: Any, _: int) -> Any:
                return program, (dataclasses.replace(plan, placement=placement), federation, *given)

            return dispatch.Dispatcher(call, plan.placement)

        late, own = _latecomers(plan), federation
        if "attack" in late:  # Then their number does not matter either.
            own = dataclasses.replace(own, attackers=plan.placement.put(np.zeros(0, np.int32)))
        self._first = dispatcher(run_training, training_plan(plan), own)
        self._second = dispatcher(run_closing, plan, federation)
        self._left_out = [part for name in late for part in _STATES[name]]
        self._scope = functools.partial(scope, but=late)

    def play(self, state: State) -> tuple[tuple[State, Record], float]:
        """Returns what `run_round` would, and the seconds."""
        held = {part: getattr(state, part) for part in self._left_out}
        empty: dict[str, Any] = dict.fromkeys(held, ())
        bare = dataclasses.replace(state, **empty)
        with self._scope():
            (bare, trained), training = self._first.run((bare,), 1, waits=False)
        result, closing = self._second.run((dataclasses.replace(bare, **held), trained), 1)
        return result, training + closing
