"""The key at a given rank in each column of a tall matrix, found bit by bit without sorting."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels.layout import unfused

LAST = np.uint32(2**32 - 1)
_MOST_TERMS = 32  # That one loop over the columns combines.
_BITS = (1 << np.arange(15, -1, -1)).astype(np.int16)
_HALF = np.iinfo(np.int16)


def grouped(keys: jax.Array) -> jax.Array:
    """`[n, d]` with the rows on several short axes, for `fold`. Rows of `LAST` fill the gaps."""
    axes = math.ceil(math.log(len(keys), _MOST_TERMS))
    later = (math.ceil(len(keys) ** (1 / axes)),) * (axes - 1)
    spare = -len(keys) % math.prod(later)
    filled = jnp.pad(keys, ((0, spare), (0, 0)), constant_values=LAST)
    return filled.reshape(-1, *later, keys.shape[1])


def fold(
    combine: Callable[..., jax.Array], term: Callable[..., jax.Array], keys: jax.Array, *given: Any
) -> jax.Array:
    """Combines `term(row, *given)` over grouped keys, to `[d]`.

    The terms are spelt out, as XLA's own reduction of narrow integers is far slower on a CPU.
    """

    def over_first_axis(keys: jax.Array, *given: Any) -> jax.Array:
        return functools.reduce(combine, (term(keys[i], *given) for i in range(len(keys))))

    if keys.ndim == 2:
        return over_first_axis(keys, *given)
    return fold(combine, lambda row: row, unfused(over_first_axis, keys, *given))


def count_below(keys: jax.Array, bound: jax.Array) -> jax.Array:
    """For each column of grouped keys."""
    fits = keys.dtype == jnp.int16 and math.prod(keys.shape[:-1]) <= _HALF.max
    dtype = jnp.int16 if fits else jnp.int32
    return fold(jnp.add, lambda row, bound: (row < bound).astype(dtype), keys, bound)


def at_rank(keys: jax.Array, rank: Any) -> jax.Array:
    """Of grouped keys, from 0. It searches each half apart, so a register holds twice as many."""
    upper = _signed(keys >> 16)
    high = _search(upper, rank)
    settled = jnp.where(upper < high, np.int16(_HALF.min), np.int16(_HALF.max))
    low = _search(jnp.where(upper == high, _signed(keys), settled), rank)
    return _unsigned(high) << 16 | _unsigned(low)


def _search(halves: jax.Array, rank: Any) -> jax.Array:
    def try_bit(found: jax.Array, bit: Any) -> tuple[jax.Array, None]:
        return jnp.where(count_below(halves, found + bit) <= rank, found + bit, found), None

    return jax.lax.scan(try_bit, jnp.full(halves.shape[-1], _HALF.min, jnp.int16), _BITS)[0]


def _signed(keys: jax.Array) -> jax.Array:
    """The lower 16 bits, in the same order. AVX2 compares only signed integers."""
    return (keys ^ 0x8000).astype(jnp.int16)


def _unsigned(halves: jax.Array) -> jax.Array:
    return (halves.astype(jnp.int32) - _HALF.min).astype(jnp.uint32)
