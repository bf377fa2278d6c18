"""Pre-aggregators in front of a rule."""

import dataclasses
from typing import Any, Self

import jax

from fljax.aggregators.base import Aggregator, Wrapper, default_f
from fljax.aggregators.mixing import PreAggregator
from fljax.aggregators.updates import Aggregate, Updates
from fljax.components import Compound, Setup, overrides, short_name
from fljax.values import require

_ONLY_OF_THE_LAST = (
    *("init", "begin_round", "before_round", "after_step"),
    *("needs_root", "needs_server", "logged"),
)


class Chain(Compound, Wrapper, name="chain"):
    """Pre-aggregators and then a rule, as in chain(nnm(f=2), median).

    A stage without an f of its own takes the first one given.
    """

    stages: tuple[Aggregator, ...]

    @property
    def inner(self) -> Aggregator:
        return self.stages[-1]

    @property
    def given_f(self) -> int | None:
        return next((stage.given_f for stage in self.stages if stage.given_f is not None), None)

    def assuming(self, f: int) -> Self:
        f = f if self.given_f is None else self.given_f
        return dataclasses.replace(self, stages=tuple(stage.assuming(f) for stage in self.stages))

    def expecting(self, attackers: int, count: int) -> Self:
        stages = (self if self.given_f is None else self.assuming(attackers)).stages
        pairs = zip(stages, self._rows(count), strict=False)  # `check` refuses an empty chain.
        return dataclasses.replace(self, stages=tuple(s.expecting(attackers, n) for s, n in pairs))

    def wanted(self, count: Any) -> Any:
        return default_f(count) if self.given_f is None else self.given_f

    def check(self, setup: Setup) -> None:
        before = [stage for stage in self.stages[:-1] if isinstance(stage, PreAggregator)]
        require(
            len(before) == len(self.stages) - 1 and not isinstance(self.inner, PreAggregator),
            "A chain is any of arc, nnm and bucketing, and then one rule, as in "
            f"chain(nnm(f=2), median). This is {self.spell()}.",
        )
        for late in before[1:]:
            require(not late.goes_first, f"In a chain, {short_name(late)} goes first.")
        require(
            not (self.tracks_clients and any(stage.mixes_clients for stage in before)),
            f"{self.inner.spell()} keeps a record of each client, so nnm and bucketing, which mix "
            "clients, cannot precede it.",
        )
        for early in before:
            unused = overrides(early, Aggregator, *_ONLY_OF_THE_LAST)
            require(
                not unused,
                f"A chain calls only mix on {type(early).__name__}, so its {', '.join(unused)} "
                "would be ignored. Move that to the last rule.",
            )
        count = setup.clients_per_round
        stages = self.assuming(default_f(count)).stages
        for stage, rows in zip(stages, self._rows(count), strict=True):
            stage.check(dataclasses.replace(setup, clients_per_round=rows))

    def init(self, setup: Setup) -> Any:
        rows = self._rows(setup.clients_per_round)[-1]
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

    def _rows(self, count: int) -> list[int]:
        """How many rows each stage gets."""
        rows = [count]
        for stage in self.stages[:-1]:
            rows.append(stage.rows_after(rows[-1]) if isinstance(stage, PreAggregator) else count)
        return rows


def chain(*stages: Any) -> Chain:
    """Builds a `Chain` from objects or spellings.

    Example:
        >>> chain("nnm(f=2)", "median").spell()
        'chain(nnm(f=2), median)'
    """
    return Chain.resolve(Chain(stages))
