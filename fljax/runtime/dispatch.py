"""Sends rounds to the devices: one at a time, or many with no wait on the host between them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fljax.runtime import hosts, stored_programs
from fljax.runtime.placement import Placement

_SECONDS_AT_ONCE = 2.0  # Progress, saving and Ctrl-C wait for a dispatch to end.
# Each core already runs a client. Ordering operations to overlap as well only takes more memory,
# and makes the round's time erratic.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
program = functools.partial(jax.jit, compiler_options=_IN_ORDER)


@dataclasses.dataclass
class Dispatcher:
    """Compiles a program so that it fits, and runs it."""

    call: Callable[[Placement, Any, int], Any]  # For a state and a count: a program, its arguments.
    placement: Placement
    _pace: float | None = None  # The seconds of a round; None before the first.

    def run(self, state: Any, most: int, *, waits: bool = True) -> tuple[Any, float]:
        """Asks for at least one round and at most `most`. Returns the result and its seconds.

        Unless it `waits`, only its first call does; the next program's seconds then hold the rest.
        """
        if self._pace is None and not self.placement.is_eager:  # Before the clock starts.
            self._compile(state)
        count, started = self._count(most), time.perf_counter()
        compiled, arguments = self.call(self.placement, state, count)
        if self.placement.is_eager:  # As a compiled program would get them.
            arguments = jax.tree.map(jnp.asarray, arguments)
        with jax.disable_jit(self.placement.is_eager):
            result = stored_programs.call(compiled, *arguments)
        if waits or self._pace is None:
            jax.block_until_ready(result)
        seconds = time.perf_counter() - started
        self._pace = seconds / count
        return result, seconds

    def _count(self, most: int) -> int:
        most = min(most, self.placement.rounds_at_once)
        if most == 1 or self._pace is None:
            return 1
        return hosts.first_number(min(max(int(_SECONDS_AT_ONCE / self._pace), 1), most))

    def _compile(self, state: Any) -> None:
        """Halves a chunk that fljax chose until the program fits, and else refuses it."""
        placement = self.placement
        compiled, arguments = self.call(placement, state, 1)
        memory = stored_programs.compiled(compiled, *arguments).memory_analysis()
        needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes if memory else 0
        if placement.may_shrink and placement.chunk_size > 1 and not placement.holds(needed):
            self.placement = dataclasses.replace(placement, chunk_size=placement.chunk_size // 2)
            return self._compile(state)
        with hosts.together():
            placement.require_memory(needed, "Lower batch_size, chunk_size or clients_per_round.")
