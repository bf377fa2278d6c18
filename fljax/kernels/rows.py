"""Pytrees whose leaves share a leading axis of rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def zeros(like: Any, *leading: int) -> Any:
    """Zeros with each leaf's shape and type, behind these axes."""
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), like)


def take(rows: Any, index: Any) -> Any:
    """Indexes every leaf."""
    return jax.tree.map(lambda x: x[index], rows)


def put(rows: Any, index: Any, values: Any) -> Any:
    """Replaces rows in every leaf. An index past the end is ignored."""
    return jax.tree.map(lambda x, new: x.at[index].set(new, mode="drop"), rows, values)


def put_one(rows: Any, index: Any, values: Any) -> Any:
    """`put` for one index that is in range. XLA does this in place, and a scatter not always."""
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, jnp.asarray(new, x.dtype), index, 0),
        rows,
        values,
    )


def select(condition: jax.Array, chosen: Any, other: Any) -> Any:
    """Takes each row from `chosen` where `condition` holds, and from `other` elsewhere."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(pick, chosen, other)


def keep(condition: jax.Array, rows: Any) -> Any:
    """Zeroes the other rows, even if they hold NaN."""
    return select(condition, rows, jax.tree.map(jnp.zeros_like, rows))


def join(*parts: Any) -> Any:
    """Concatenates rows."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def padded(function: Callable[[Any], Any], rows: Any, *, multiple: int) -> Any:
    """Calls a row-wise function on a multiple of this many rows, by repeating the last one."""
    count = len(jax.tree.leaves(rows)[0])
    if count % multiple == 0:
        return function(rows)
    filled = np.minimum(np.arange(count + -count % multiple), count - 1)
    return take(function(take(rows, filled)), slice(count))


def in_blocks(function: Callable[[Any], Any], rows: Any, *, size: int) -> Any:
    """Calls a row-wise function on `size` rows at a time, in a compiled loop."""

    def loop(rows: Any) -> Any:
        blocks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), rows)
        return jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), jax.lax.map(function, blocks))

    return padded(loop, rows, multiple=size)
