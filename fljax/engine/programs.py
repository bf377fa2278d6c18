"""The round as a compiled program: on its own, in a loop, or for a batch of runs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.engine.federation import Federation
from fljax.engine.halves import run_closing
from fljax.engine.plan import Plan
from fljax.engine.record import Record
from fljax.engine.round import play_round
from fljax.engine.state import State, laid_out
from fljax.kernels.rows import put, put_one, take, zeros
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """The plans and the federations of several runs. A leaf in which all agree is held once."""

    shared: list[Any]  # None in place of each leaf that `own` has.
    own: list[Any]  # With a row for each run.
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, runs: Sequence[tuple[Plan, Federation]]) -> "Stack":
        leaves = zip(*map(jax.tree.leaves, runs), strict=True)
        both = [(x[0], None) if _are_same(x) else (None, jnp.stack(x)) for x in leaves]
        return cls([x for x, _ in both], [x for _, x in both], jax.tree.structure(runs[0]))

    def run(self, own: list[Any]) -> tuple[Plan, Federation]:
        """The one that has these rows."""
        leaves = [b if a is None else a for a, b in zip(self.shared, own, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


def _are_same(leaves: Sequence[Any]) -> bool:
    first = leaves[0]
    return all(x is first or (isinstance(x, int | float) and x == first) for x in leaves)


@functools.partial(dispatch.program, donate_argnames="state")
def run_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    return play_round(plan, federation, state)


@functools.partial(dispatch.program, donate_argnames="state")
def run_rounds(
    plan: Plan, federation: Federation, state: State, count: Any, slots: Any
) -> tuple[State, Record, Snapshot]:
    """Runs `count` rounds, or until one diverges. Records are stacked; later ones are zero.

    Args:
        slots: For each round, the row that gets its snapshot. One past the last is none.
    """
    play = functools.partial(_play, plan, federation)
    state, *logs = _in_a_loop(plan.placement, play, state, count, slots)
    records, snapshots = plan.placement.replicate(logs)
    return laid_out(plan.placement, state), records, snapshots


@functools.partial(dispatch.program, static_argnames="placement")
def run_batch(
    placement: Placement, stack: Stack, states: list[State], count: Any, slots: Any, live: Any
) -> tuple[list[State], Record, Snapshot]:
    """`run_rounds` for several runs, which are the second axis of the records and the snapshots.

    Args:
        live: Which runs count. The divergence of another does not end the loop.
    """

    def play(own: list[Any], counts: jax.Array, state: State) -> Any:
        plan, federation = stack.run(own)
        placed = dataclasses.replace(plan, placement=placement)
        state, record, snapshot = _play(placed, federation, state)
        return state, record._replace(diverged=record.diverged & counts), snapshot

    state = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
    each = functools.partial(jax.vmap(play), stack.own, live)
    state, *logs = _in_a_loop(placement, each, state, count, slots)
    records, snapshots = placement.replicate(logs)
    return [laid_out(placement, take(state, run)) for run in range(len(states))], records, snapshots


def _play(plan: Plan, federation: Federation, state: State) -> tuple[State, Record, Snapshot]:
    state, record = play_round(plan, federation, state)
    return state, record, Snapshot.of(plan, state)


def _in_a_loop(
    placement: Placement, play: Callable[[State], Any], state: State, count: Any, slots: Any
) -> Any:
    play = jax.jit(play)  # So that finding its shapes does not trace it a second time.

    def goes_on(carry: Any) -> jax.Array:
        done, _, records, _ = carry
        return (done < count) & ~records.diverged.any()

    def advance(carry: Any) -> Any:
        done, state, records, snapshots = carry
        state, record, snapshot = play(state)
        logs = put_one(records, done, record), put(snapshots, slots[done], snapshot)
        return done + 1, state, *logs

    _, record, snapshot = jax.eval_shape(play, state)
    logs = zeros(record, placement.rounds_at_once), zeros(snapshot, placement.snapshots)
    return jax.lax.while_loop(goes_on, advance, (0, state, *logs))[1:]


def release_rounds() -> None:
    """Each compiled round holds memory and many mappings, of which Linux allows 65,530."""
    for program in (run_round, run_closing, run_rounds, run_batch):
        program.clear_cache()  # type: ignore[attr-defined]
