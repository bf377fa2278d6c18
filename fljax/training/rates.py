"""Factors of a learning rate, by the number of rounds that are done, pre-training included."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax import spelling
from fljax.components import Component, is_function
from fljax.values import Count, Portion, Positive, SettingError, require

MAX_ROUNDS = 20_000  # Of a user's function.


class RateSchedule(Component, kind="lr_schedule"):
    """Multiplies a learning rate."""

    default = "constant"

    def factor(self, done: jax.Array) -> Any:
        """For the round that follows `done` others."""
        raise NotImplementedError

    def for_rounds(self, total: int) -> Self:
        """The schedule of a run of this length."""
        return self

    @classmethod
    def adapt(cls, value: Any) -> Any:
        return _Table.of(value) if is_function(value) else super().adapt(value)


class Constant(RateSchedule, name="constant"):
    """The rate never changes."""

    def factor(self, done: jax.Array) -> Any:
        return 1


class Exponential(RateSchedule, name="exponential"):
    """Multiplies the rate after every round."""

    rate: Portion

    def factor(self, done: jax.Array) -> Any:
        return self.rate ** done.astype(jnp.float32)


class Steps(RateSchedule, name="steps"):
    """Multiplies the rate after each of the rounds in `at`."""

    at: tuple[Count, ...]
    by: Positive = 0.1

    spelt_as = {"by": "factor"}  # noqa: RUF012 (the method has that name in Python)

    def factor(self, done: jax.Array) -> Any:
        return self.by ** (done >= jnp.array(self.at, int)).sum().astype(jnp.float32)


class Cosine(RateSchedule, name="cosine"):
    """Lowers the rate along half a cosine, to 0 after the last round."""

    rounds: Count | None = None  # None is the whole run.

    def factor(self, done: jax.Array) -> Any:
        assert self.rounds is not None
        # Not (1 + cos)/2, which rounds to 0 too early in float32.
        return jnp.square(jnp.sin(math.pi / 2 * jnp.maximum(self.rounds - done, 0) / self.rounds))

    def for_rounds(self, total: int) -> Self:
        require(
            total <= (self.rounds or total),
            f"cosine(rounds={self.rounds}) brings the rate to 0, but the run has {total} rounds "
            "with its pre-training.",
        )
        return dataclasses.replace(self, rounds=self.rounds or total)


class _Table(RateSchedule):
    """A function's values. They are taken in advance, so that it may be any Python code."""

    factors: np.ndarray
    spelt: str

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> Self:
        spelt = spelling.write(spelling.dotted_name(function), {}, function)
        try:
            factors = np.asarray(_values(function), np.float32).reshape(MAX_ROUNDS)
        except Exception as error:  # The user's code can raise anything.
            raise SettingError(
                f"The schedule {spelt} must give one number for each round from 0 to "
                f"{MAX_ROUNDS - 1:,}: {error!r}"
            ) from error
        return cls(factors, spelt)

    def factor(self, done: jax.Array) -> Any:
        return jnp.asarray(self.factors)[done]

    def for_rounds(self, total: int) -> Self:
        require(total <= MAX_ROUNDS, f"A schedule of your own takes up to {MAX_ROUNDS:,} rounds.")
        used = self.factors[:total]
        require(
            np.isfinite(used).all() and used.min() >= 0 < used.max(),
            f"The schedule {self.spelt} gives {used.min()} to {used.max()}. Its factors must be "
            "finite, not negative, and not all 0.",
        )
        if self.factors.max() <= 0.5:
            warnings.warn(
                f"The schedule {self.spelt} is at most {self.factors.max():.3g}. It is a factor of "
                "the rate and not the rate itself, so it should reach 1.",
                stacklevel=1,
            )
        return self

    def spell(self) -> str:
        return self.spelt


def _values(function: Callable[[Any], Any]) -> Any:
    """Plain Python gets Python's integers, for which `2**-done` is not 0."""
    if isinstance(function(0), jax.Array):  # Round by round, optax's would take seconds.
        return jax.vmap(function)(jnp.arange(MAX_ROUNDS))
    return [function(done) for done in range(MAX_ROUNDS)]
