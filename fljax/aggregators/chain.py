"""Pre-aggregators in front of a rule."""

import dataclasses
from typing import Any, Self

import jax

from fljax import spelling
from fljax.aggregators.base import Aggregator, Wrapper, default_f
from fljax.aggregators.mixing import ARC, PreAggregator
from fljax.aggregators.updates import Aggregate, Updates
from fljax.components import Setup
from fljax.values import require


class Chain(Wrapper, name="chain"):
    """Pre-aggregators and then a rule, as in chain(nnm(f=2), median).

    A stage without an f of its own takes the first one given.
    """

    stages: tuple[Aggregator, ...]

    @classmethod
    def bind_call(cls, call: spelling.Call) -> dict[str, Any]:
        require(not call.kwargs, "chain takes only its stages, as in chain(nnm(f=2), median).")
        return {"stages": call.args}

    def spell(self) -> str:
        return spelling.write_call("chain", [stage.spell() for stage in self.stages], self)

    @property
    def inner(self) -> Aggregator:
        return self.stages[-1]

    @property
    def given_f(self) -> int | None:
        return next((stage.given_f for stage in self.stages if stage.given_f is not None), None)

    def assuming(self, f: int) -> Self:
        f = f if self.given_f is None else self.given_f
        return dataclasses.replace(self, stages=tuple(stage.assuming(f) for stage in self.stages))

    def wanted(self, count: Any) -> Any:
        return default_f(count) if self.given_f is None else self.given_f

    def check(self, setup: Setup) -> None:
        before = [stage for stage in self.stages[:-1] if isinstance(stage, PreAggregator)]
        require(
            len(before) == len(self.stages) - 1 and not isinstance(self.inner, PreAggregator),
            "A chain is any of arc, nnm and bucketing, and then one rule, as in "
            f"chain(nnm(f=2), median). This is {self.spell()}.",
        )
        require(
            not any(isinstance(stage, ARC) for stage in before[1:]), "In a chain, arc goes first."
        )
        require(
            not (self.tracks_clients and any(stage.mixes_clients for stage in before)),
            f"{self.inner.spell()} keeps a record of each client, so nnm and bucketing, which mix "
            "clients, cannot precede it.",
        )
        for stage in self.assuming(default_f(setup.clients_per_round)).stages:
            stage.check(setup)
            if isinstance(stage, PreAggregator):
                rows = stage.rows_after(setup.clients_per_round)
                setup = dataclasses.replace(setup, clients_per_round=rows)

    def init(self, setup: Setup) -> Any:
        rows = setup.clients_per_round
        for stage in self.stages:
            rows = stage.rows_after(rows) if isinstance(stage, PreAggregator) else rows
        return self.inner.init(dataclasses.replace(setup, clients_per_round=rows))

    def apply(self, key: jax.Array, state: Any, updates: Updates) -> tuple[Aggregate, Any]:
        *before, rule = self.assuming(default_f(len(updates.mask))).stages
        if self.given_f is None and updates.f is None:
            updates = updates._replace(f=default_f(updates.count))
        steps = []
        for number, stage in enumerate(before):
            assert isinstance(stage, PreAggregator)
            steps.append(stage.mix(jax.random.fold_in(key, number), updates))
            updates = steps[-1].updates
        aggregate, state = rule.apply(jax.random.fold_in(key, len(before)), state, updates)
        for mixed in reversed(steps):
            aggregate = mixed.credit(aggregate)
        return aggregate, state


def chain(*stages: Any) -> Chain:
    """Builds a `Chain` from objects or spellings.

    Example:
        >>> chain("nnm(f=2)", "median").spell()
        'chain(nnm(f=2), median)'
    """
    return Chain.resolve(Chain(stages))
