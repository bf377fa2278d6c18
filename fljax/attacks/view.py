"""What the adversary knows in a round."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fljax.aggregators import Aggregate, Aggregator, Updates
from fljax.data import Samples
from fljax.kernels.matrix import Matrix
from fljax.kernels.rows import keep, take
from fljax.models import Model, Weights
from fljax.training import ClientData, Recipe

Knowledge = Literal["own", "honest"]


@dataclasses.dataclass(frozen=True)
class Adversary:
    """What the adversary knows beside the updates."""

    model: Model
    weights: Weights
    message: Any  # The defence's, which every client receives.
    data: Callable[[Any], ClientData]  # Of the attacker with this rank.
    num_attackers: int
    num_clients: int
    round: Any = 0  # From 1.
    present: Any = None  # [num_attackers]; by rank, who attacks in this round.
    own_states: Any = ()  # Those of all attackers, stacked by rank.
    recipe: Recipe | None = None  # The honest clients', in this round.

    def sample(self, key: jax.Array, count: int) -> Samples:
        """Draws samples with replacement, each from a random attacker."""

        def draw(key: jax.Array) -> Samples:
            rank_key, position_key = jax.random.split(key)
            data = self.data(jax.random.randint(rank_key, (), 0, self.num_attackers))
            return take(data.take(jax.random.randint(position_key, (1,), 0, data.size)), 0)

        return jax.vmap(draw)(jax.random.split(key, count))

    def logits(self, params: jax.Array, inputs: jax.Array) -> jax.Array:
        """Runs the model with these flat parameters, `[d]`."""
        unravel = ravel_pytree(self.weights.params)[1]
        return self.model.logits(Weights(unravel(params), self.weights.buffers), inputs)


@dataclasses.dataclass(frozen=True)
class Probe:
    """The server's rule in its present state, to be tried on mock rounds. It never changes."""

    aggregator: Aggregator
    state: Any
    key: jax.Array
    context: dict[str, Any]  # Nothing in it comes from honest training.

    @classmethod
    def of(cls, aggregator: Aggregator, state: Any, key: jax.Array, updates: Updates) -> Self:
        no_buffers = {"buffers": jnp.zeros_like(updates.buffers)}
        return cls(aggregator, state, key, updates.context | no_buffers)

    def __call__(self, rows: Any, mask: jax.Array, f: Any = None) -> Aggregate:
        """Aggregates `[n, d]` as if this round's clients had sent them. `f` replaces the rule's."""
        mock = Updates.screen(rows, mask=mask, f=f, **self.context)
        return self.aggregator.apply(self.key, self.state, mock)[0]


@dataclasses.dataclass(frozen=True)
class View:
    """What the adversary knows after local training. Rows outside its knowledge are zero."""

    rows: Matrix  # `updates` as a recipe, which spares an attack a copy of them.
    squared_norms: jax.Array  # [n].
    attackers: jax.Array  # [n]; the rows that it sends. Their number varies from round to round.
    pool: jax.Array  # [n]; the finite rows from which it estimates a benign update.
    seats: jax.Array  # `attackers` for the whole round; a one-shot call has only the pool's rows.
    model: jax.Array  # [d]; the global parameters.
    knowledge: Knowledge
    rule: Probe | None = None  # If it may probe.
    adversary: Adversary | None = None  # None in a one-shot call.
    ranks: Any = None  # [n]; of the attacker in each row, and −1 for others. None as above.
    known: Any = None  # [n]; the finite rows that it sees: its own, and the pool.

    @classmethod
    def of(cls, updates: Updates, attackers: jax.Array, knowledge: Knowledge, **more: Any) -> Self:
        """Hides what this knowledge does not cover. With no honest row, the pool is its own."""
        whole = cls(
            rows=updates.rows,
            squared_norms=updates.squared_norms,
            attackers=attackers,
            pool=updates.mask & ~attackers,
            model=updates.model,
            knowledge="honest",
            known=updates.mask,
            seats=attackers,
        )
        return dataclasses.replace(whole.narrowed(attackers, knowledge), **more)

    def narrowed(self, attackers: jax.Array, knowledge: Knowledge) -> Self:
        """The view of these among its attackers, under this knowledge."""
        own, honest = self.known & attackers, self.pool & ~self.attackers
        pool = jnp.where(honest.any(), honest, own) if knowledge == "honest" else own
        return dataclasses.replace(
            self,
            # As a step of the recipe, which no way of reading can skip.
            rows=self.rows.map(functools.partial(keep, own | pool)),
            squared_norms=jnp.where(own | pool, self.squared_norms, 0),
            attackers=attackers,
            pool=pool,
            seats=attackers,
            knowledge=knowledge,
            known=own | pool,
        )

    @property
    def updates(self) -> jax.Array:
        """`[n, d]`."""
        return self.rows.dense()

    @property
    def pool_is_own(self) -> jax.Array:
        return (self.pool & self.attackers).any()

    def row(self, index: Any) -> jax.Array:
        """One update, `[d]`."""
        return self.rows.per_column(lambda rows: rows[index])
