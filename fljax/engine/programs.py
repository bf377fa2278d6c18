"""The round as a compiled program: on its own, or in a loop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.record import Record
from fljax.engine.round import play_round
from fljax.engine.state import State
from fljax.kernels.rows import put_one, take, zeros
from fljax.models import Weights
from fljax.runtime import dispatch
from fljax.runtime.placement import Placement


class Snapshot(NamedTuple):
    """What evaluation needs of a state."""

    weights: Weights
    attack: Any

    @classmethod
    def of(cls, plan: Plan, state: State) -> "Snapshot":
        return cls(state.weights, state.attack if plan.attack.has_backdoor else ())


class Played(NamedTuple):
    """A round that has ended."""

    number: int
    record: Record  # On the host, but for its updates.
    seconds: float  # Its share of the dispatch.
    snapshot: Snapshot


@dispatch.program
def run_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    return play_round(plan, federation, state)


@dispatch.program
def run_rounds(
    plan: Plan, federation: Federation, state: State, count: Any
) -> tuple[State, Record, list[Snapshot]]:
    """Runs `count` rounds, or until one diverges. Records are stacked; later ones are zero."""

    @jax.jit  # So that finding its shapes does not trace it a second time.
    def play(state: State) -> tuple[State, Any]:
        state, record = play_round(plan, federation, state)
        return state, (record, Snapshot.of(plan, state))

    def goes_on(carry: Any) -> jax.Array:
        done, _, (records, _) = carry
        return (done < count) & ~records.diverged.any()

    def advance(carry: Any) -> Any:
        done, state, log = carry
        state, entry = play(state)
        return done + 1, state, put_one(log, done, entry)

    most, like = plan.placement.rounds_at_once, jax.eval_shape(play, state)[1]
    log = zeros(like, most)
    _, state, (records, snapshots) = jax.lax.while_loop(goes_on, advance, (0, state, log))
    return plan.placement.replicate((state, records, [take(snapshots, i) for i in range(most)]))


def release_rounds() -> None:
    """Each compiled round holds memory and many mappings, of which Linux allows 65,530."""
    for program in (run_round, run_rounds):
        program.clear_cache()  # type: ignore[attr-defined]


class Rounds:
    """Plays the rounds of one plan."""

    def __init__(self, plan: Plan, federation: Federation) -> None:
        def call(placement: Placement, state: State, count: int) -> Any:
            given = (dataclasses.replace(plan, placement=placement), federation, state)
            if placement.rounds_at_once == 1:
                return run_round, given
            return run_rounds, (*given, np.int32(count))

        self._plan, self._dispatcher = plan, dispatch.Dispatcher(call, plan.placement)

    def play(self, state: State, most: int) -> tuple[State, list[Played]]:
        """Runs at least one round and at most `most`, in the memory of `state`."""
        first = int(jax.block_until_ready(state).round) + 1
        (state, records, *stored), seconds = self._dispatcher.run(state, most)
        count = int(state.round) + 1 - first
        records = jax.device_get(records._replace(updates=None))._replace(updates=records.updates)
        if not stored:
            return state, [Played(first, records, seconds, Snapshot.of(self._plan, state))]
        return state, [
            Played(first + i, take(records, i), seconds / count, stored[0][i]) for i in range(count)
        ]
