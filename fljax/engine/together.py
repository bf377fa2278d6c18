"""Several simulations whose rounds run as one program."""

import dataclasses
import functools
from collections.abc import Sequence

from fljax.arrays import in_float32
from fljax.data import Samples
from fljax.engine.metrics import Metrics
from fljax.engine.playing import Batch
from fljax.engine.simulation import Simulation
from fljax.engine.state import State
from fljax.runtime.placement import narrowest


class Together:
    """Simulations of one `shape`, whose rounds are one program over one copy of the data."""

    @in_float32
    def __init__(self, simulations: Sequence[Simulation]) -> None:
        self._simulations, first = simulations, simulations[0]
        placement = narrowest(x.plan.placement for x in simulations)
        for each in simulations:
            each.plan = dataclasses.replace(each.plan, placement=placement)
        for other in simulations[1:]:
            own = other._place(dataclasses.replace(other._federation, store=Samples(None, None)))
            other.federation = dataclasses.replace(own, store=first.federation.store)
            other._test = first._test

    @functools.cached_property
    def _batch(self) -> Batch:
        simulations, first = self._simulations, self._simulations[0]
        first.convolutions = next((x.convolutions for x in simulations if x.convolutions), None)
        first._in_form(first.plan, len(simulations))
        for other in simulations:
            other.convolutions = first.convolutions
        return Batch([(x._in_form(x.plan), x.federation) for x in simulations], first._is_due)

    @in_float32
    def steps(self, states: dict[int, State], most: int) -> dict[int, tuple[State, list[Metrics]]]:
        """`Simulation.steps` for those that have not ended, by their places. It donates nothing."""
        with self._simulations[0]._as_it_is_now():
            played = self._batch.play(states, most)
        return {run: self._simulations[run]._evaluated(*own) for run, own in played.items()}
