"""Sends the rounds of one run, or of a batch of them, to the devices, and reads what happened."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fljax.engine import halves
from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.programs import Snapshot, Stack, run_batch, run_round, run_rounds
from fljax.engine.record import Record
from fljax.engine.state import State
from fljax.kernels.rows import take
from fljax.runtime.dispatch import Dispatcher
from fljax.runtime.placement import Placement

IsDue = Callable[[int], bool]  # Whether the round with this number is evaluated.

_take = jax.jit(take)


class Played(NamedTuple):
    """A round that has ended."""

    number: int
    record: Record  # On the host, but for its updates.
    seconds: float  # Its share of the dispatch.
    snapshot: Snapshot | None  # At least if it is due.


def _program_for(plan: Plan, federation: Federation, state: State, count: int, slots: Any) -> Any:
    """The program of one run's dispatch, and its arguments."""
    if plan.placement.rounds_at_once == 1:
        return run_round, (plan, federation, state)
    return run_rounds, (plan, federation, state, np.int32(count), slots)


def lowered(runs: Sequence[tuple[Plan, Federation]], state: State) -> jax.stages.Lowered:
    """The program of one run's dispatch or of a batch's, from shapes alone."""
    placement = runs[0][0].placement
    slots = np.zeros(placement.rounds_at_once, np.int32)
    if len(runs) == 1:
        program, given = _program_for(*runs[0], state, 1, slots)
        return program.lower(*placement.shapes(given))
    given = (Stack.of(runs), [state] * len(runs), np.int32(1), slots, np.ones(len(runs), bool))
    return run_batch.lower(placement.for_a_batch(), *placement.shapes(given))


class Rounds:
    """Plays the rounds of one plan."""

    def __init__(
        self,
        plan: Plan,
        federation: Federation,
        scope: halves.Scope,
        is_due: IsDue = lambda _: False,
    ) -> None:
        def call(placement: Placement, given: Any, count: int) -> Any:
            placed = dataclasses.replace(plan, placement=placement)
            return _program_for(placed, federation, given[0], count, given[1])

        self._plan, self._is_due, self._dispatcher = plan, is_due, Dispatcher(call, plan.placement)
        self._halves = halves.Halves(plan, federation, scope) if halves.are_used(plan) else None

    def play(self, state: State, most: int) -> tuple[State, list[Played]]:
        """Runs at least one round and at most `most`, in the memory of `state`."""
        placement, done = self._plan.placement, int(jax.block_until_ready(state).round)
        slots, room = _snapshot_slots(placement, self._is_due, [done])
        (state, records, *kept), seconds = (
            self._halves.play(state)
            if self._halves
            else self._dispatcher.run((state, slots), min(most, room))
        )
        records = _on_the_host(records)
        if not kept:
            return state, [Played(done + 1, records, seconds, Snapshot.of(self._plan, state))]
        slots = slots[: int(state.round) - done]
        return state, _played(placement, done, records, kept[0], slots, seconds, ())


class Batch:
    """Plays runs that share a program under one `vmap`, so that their clients share the lanes."""

    def __init__(self, runs: Sequence[tuple[Plan, Federation]], is_due: IsDue) -> None:
        stack = Stack.of(runs)

        def call(placement: Placement, given: Any, count: int) -> Any:
            return run_batch, (placement, stack, given[0], np.int32(count), *given[1:])

        self._placement, self._is_due = runs[0][0].placement.for_a_batch(), is_due
        self._count, self._dispatcher = len(runs), Dispatcher(call, self._placement)

    def play(self, states: dict[int, State], most: int) -> dict[int, tuple[State, list[Played]]]:
        """As `Rounds.play`, for the runs that have not ended, by their places in the batch."""
        # A run that has ended keeps its place, so that the program stays. It plays another's state.
        everyone = [states.get(run, next(iter(states.values()))) for run in range(self._count)]
        done = {run: int(state.round) for run, state in states.items()}
        slots, room = _snapshot_slots(self._placement, self._is_due, list(done.values()))
        given = (everyone, slots, np.isin(np.arange(self._count), list(states)))
        (after, records, snapshots), seconds = self._dispatcher.run(given, min(most, room))
        first = next(iter(states))
        logs = (_on_the_host(records), snapshots, slots[: int(after[first].round) - done[first]])
        return {
            run: (
                after[run],
                _played(self._placement, done[run], *logs, seconds / len(done), (run,)),
            )
            for run in states
        }


def _snapshot_slots(placement: Placement, is_due: IsDue, done: Sequence[int]) -> tuple[Any, int]:
    """For runs that have done so many rounds: `run_rounds`'s slots, and the rounds they hold."""
    ahead = range(1, placement.rounds_at_once + 1)
    due = np.array([any(is_due(number + step) for number in done) for step in ahead])
    slots = np.where(due, due.cumsum() - 1, placement.snapshots).astype(np.int32)
    return slots, int((due.cumsum() <= placement.snapshots).sum())


def _on_the_host(records: Record) -> Record:
    return jax.device_get(records._replace(updates=None))._replace(updates=records.updates)


def _played(
    placement: Placement,
    done: int,
    records: Record,
    snapshots: Snapshot,
    slots: np.ndarray,
    seconds: float,
    run: tuple[int, ...],
) -> list[Played]:
    return [
        Played(
            done + 1 + index,
            take(records, (index, *run)),
            seconds / len(slots),
            _take(snapshots, (slot, *run)) if slot < placement.snapshots else None,
        )
        for index, slot in enumerate(slots)
    ]
