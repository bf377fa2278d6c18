"""The protocol of an aggregation rule."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from fljax import spelling
from fljax.components import Component, Setup
from fljax.kernels.rows import keep
from fljax.values import require

MAX_SQUARED_NORM = 1e30  # Keeps every later square finite in float32.


class Updates(NamedTuple):
    """One round's uploads. A row is local model minus global model."""

    params: jax.Array  # [n, d].
    buffers: jax.Array  # [n, b]; BatchNorm statistics, which count in no norm or distance.
    mask: jax.Array  # [n]; a false row is zero, and must act as if it were deleted.
    weights: jax.Array  # [n]; ones, or sample counts.
    clients: jax.Array  # [n]; ids, for a rule that keeps state by client.
    model: jax.Array  # [d]; the global parameters.
    root: jax.Array | None = None  # [d]; the server's own update, if the rule asks for it.

    def screened(self) -> "Updates":
        """Masks and zeroes the rows that hold NaN, infinity or values too large to square."""
        mask = self.mask & (squared_norms(self.params) <= MAX_SQUARED_NORM)
        mask &= jnp.isfinite(self.buffers).all(axis=1)
        params, buffers = keep(mask, (self.params, self.buffers))
        return self._replace(params=params, buffers=buffers, mask=mask)

    def combine(self, coefficients: jax.Array) -> "Aggregate":
        """The linear combination of the rows with these coefficients, `[n]`."""
        params, buffers = (
            jnp.matmul(coefficients, rows, precision="highest")
            for rows in (self.params, self.buffers)
        )
        return Aggregate(params, buffers, coefficients != 0, coefficients)

    def mean(self) -> "Aggregate":
        """The weighted mean of the valid rows, or zero if there are none."""
        weights = jnp.where(self.mask, self.weights, 0)
        return self.combine(jnp.where(weights > 0, weights / weights.sum(), 0))


class Aggregate(NamedTuple):
    """A rule's result."""

    params: jax.Array  # [d].
    buffers: jax.Array  # [b].
    accepted: jax.Array  # [n].
    weight: jax.Array  # [n]; each row's coefficient, or NaN for a rule that has none.


def squared_norms(rows: jax.Array) -> jax.Array:
    """`[n, d]` to `[n]`."""
    return jnp.square(rows).sum(axis=1)


class Aggregator(Component, abc.ABC, kind="aggregator"):
    """A rule. Its methods are pure, so an attack can probe it without changing it."""

    needs_root: ClassVar[bool] = False

    def init(self, setup: Setup) -> Any:
        """The state before the first round."""
        return ()

    @abc.abstractmethod
    def apply(self, key: jax.Array, state: Any, updates: Updates) -> tuple[Aggregate, Any]:
        """Returns the aggregate and the new state."""

    def after_step(self, key: jax.Array, state: Any, params: jax.Array) -> jax.Array:
        """Changes the global parameters, `[d]`, after the server's step."""
        return params

    @classmethod
    def adapt(cls, value: Any) -> Any:
        is_function = callable(value) and not isinstance(value, type | Component)
        return FunctionRule(value) if is_function else super().adapt(value)


class FunctionRule(Aggregator):
    """A plain function from `[n, d]` to `[d]`. It sees invalid rows as zeros.

    BatchNorm statistics do not go through it: they are averaged.
    """

    function: Callable[[jax.Array], jax.Array]

    def check(self, setup: Setup) -> None:
        rows = jax.ShapeDtypeStruct((setup.clients_per_round, setup.num_params), jnp.float32)
        shape = jax.tree.map(jnp.shape, jax.eval_shape(self.function, rows))
        require(
            shape == rows.shape[1:],
            f"The aggregator {self.spell()} must map updates {rows.shape} to {rows.shape[1:]}, "
            f"but gives {shape}.",
        )

    def apply(self, key: jax.Array, state: Any, updates: Updates) -> tuple[Aggregate, Any]:
        params, unknown = self.function(updates.params), jnp.full(len(updates.mask), jnp.nan)
        return Aggregate(params, updates.mean().buffers, updates.mask, unknown), state

    def spell(self) -> str:
        return spelling.write(spelling.dotted_name(self.function), {}, self.function)
