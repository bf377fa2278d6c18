"""Sends rounds to the devices: one at a time, or many with no wait on the host between them."""

import dataclasses
import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from fljax.engine import hosts
from fljax.engine.federation import Federation
from fljax.engine.plan import Plan
from fljax.engine.round import Record, play_round
from fljax.engine.state import State
from fljax.kernels.rows import put_one, take, zeros
from fljax.models import Weights

_SECONDS_AT_ONCE = 2.0  # Progress, saving and Ctrl-C wait for a dispatch to end.
# Each core already runs a client. Ordering operations to overlap as well only takes more memory,
# and makes the round's time erratic.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_program = functools.partial(jax.jit, donate_argnames="state", compiler_options=_IN_ORDER)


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
    record: Record  # On the host.
    seconds: float  # Its share of the dispatch.
    snapshot: Snapshot


@_program
def run_round(plan: Plan, federation: Federation, state: State) -> tuple[State, Record]:
    """Returns the new state, and what happened."""
    return play_round(plan, federation, state)


@_program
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


@dataclasses.dataclass
class Dispatcher:
    """Compiles a plan's round so that it fits, and runs it."""

    plan: Plan
    federation: Federation
    _pace: float | None = None  # The seconds of a round; None before the first.

    def run(self, state: State, most: int) -> tuple[State, list[Played]]:
        """Runs at least one round and at most `most`, in the memory of `state`."""
        first = int(jax.block_until_ready(state).round) + 1
        if self._pace is None:  # Before the clock starts.
            self._compile(state)
        count, started = self._count(most), time.perf_counter()
        program, arguments = self._call(state, count)
        state, records, *stored = jax.block_until_ready(program(*arguments))
        seconds, count = time.perf_counter() - started, int(state.round) + 1 - first
        self._pace, records = seconds / count, jax.device_get(records)
        if not stored:
            return state, [Played(first, records, seconds, Snapshot.of(self.plan, state))]
        return state, [
            Played(first + i, take(records, i), self._pace, stored[0][i]) for i in range(count)
        ]

    def _count(self, most: int) -> int:
        most = min(most, self.plan.placement.rounds_at_once)
        if most == 1 or self._pace is None:
            return 1
        return hosts.first_number(min(max(int(_SECONDS_AT_ONCE / self._pace), 1), most))

    def _call(self, state: State, count: int) -> tuple[Any, tuple[Any, ...]]:
        if self.plan.placement.rounds_at_once == 1:
            return run_round, (self.plan, self.federation, state)
        return run_rounds, (self.plan, self.federation, state, np.int32(count))

    def _compile(self, state: State) -> None:
        """Halves a chunk that fljax chose until the program fits, and else refuses it."""
        program, arguments = self._call(state, 1)
        memory = program.lower(*arguments).compile().memory_analysis()
        placement = self.plan.placement
        needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes if memory else 0
        if placement.may_shrink and placement.chunk_size > 1 and not placement.holds(needed):
            halved = dataclasses.replace(placement, chunk_size=placement.chunk_size // 2)
            self.plan = dataclasses.replace(self.plan, placement=halved)
            return self._compile(state)
        with hosts.together():
            placement.require_memory(needed, "Lower batch_size, chunk_size or clients_per_round.")
