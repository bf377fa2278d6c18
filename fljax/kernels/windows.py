"""Sliding windows over `[batch, *space, channels]`, as gathers of whole rows of channels.

A gather's own gradient is a scatter, which is slow on a CPU. Its transpose here is a gather too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels.layout import unfused

Ints = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Windows:
    """Where each window lies, with the arguments of `lax.conv_general_dilated`."""

    space: Ints
    size: Ints
    strides: Ints
    padding: tuple[tuple[int, int], ...]
    spacing: Ints  # Of the input's values.
    dilation: Ints  # Of a window's taps.

    @classmethod
    def plain(
        cls, space: Ints, size: Ints, strides: Ints, padding: tuple[tuple[int, int], ...]
    ) -> "Windows":
        return cls(space, size, strides, padding, (1,) * len(space), (1,) * len(space))

    @functools.cached_property
    def _by_axis(self) -> list[np.ndarray]:
        """For each axis, the input's index at `[window, tap]`, or −1 on padding."""
        tables = []
        for length, size, stride, (low, high), spacing, dilation in zip(
            *dataclasses.astuple(self), strict=True
        ):
            extent = (length - 1) * spacing + 1
            starts = np.arange(-low, extent + high - (size - 1) * dilation, stride)
            places = starts[:, None] + dilation * np.arange(size)
            is_real = (places >= 0) & (places < extent) & (places % spacing == 0)
            tables.append(np.where(is_real, places // spacing, -1))
        return tables

    @property
    def counts(self) -> Ints:
        """The number of windows along each axis."""
        return tuple(len(table) for table in self._by_axis)

    @property
    def tile(self) -> bool:
        """Whether the windows cover the input exactly once."""
        pairs = zip(self._by_axis, self.space, strict=True)
        return all(np.array_equal(table.ravel(), np.arange(length)) for table, length in pairs)

    def rows(self, batch: int) -> np.ndarray:
        """`[batch · windows, taps]`: indices into `[batch · space]`, or −1 on padding."""
        rows = np.arange(batch)[:, None]
        for length, table in zip(self.space, self._by_axis, strict=True):
            outer, inner = rows[:, None, :, None], table[:, None]
            rows = np.where((outer < 0) | (inner < 0), -1, outer * length + inner)
            rows = rows.reshape(math.prod(rows.shape[:2]), -1)
        return rows


def _take(x: jax.Array, rows: np.ndarray, fill: float) -> jax.Array:
    taken = x.at[np.maximum(rows, 0).astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    return jnp.where((rows >= 0)[:, None], taken, fill) if rows.min() < 0 else taken


def gather(x: jax.Array, rows: np.ndarray, fill: float = 0) -> jax.Array:
    """`x[rows]` for `[n, channels]`, with `fill` at −1. For use inside a custom VJP."""
    flat = unfused(functools.partial(_take, rows=rows.ravel(), fill=fill), x)
    return flat.reshape(*rows.shape, x.shape[1])


def gather_back(grad: jax.Array, rows: np.ndarray, count: int) -> jax.Array:
    """The transpose of `gather`: each of `count` rows sums the places that it went to."""
    rows = rows.ravel()
    places = np.argsort(rows, kind="stable")[np.sum(rows < 0) :]
    turns = np.arange(len(places)) - np.searchsorted(rows[places], rows[places])
    table = np.full((turns.max(initial=0) + 1, count), -1)
    table[turns, rows[places]] = places

    def add_up(grad: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (_take(grad, turn, 0) for turn in table))

    return unfused(add_up, grad.reshape(len(rows), -1))


def _taps(x: jax.Array, windows: Windows, fill: float) -> jax.Array:
    return gather(x.reshape(-1, x.shape[-1]), windows.rows(len(x)).T, fill)


def _untap(grads: jax.Array, windows: Windows, batch: int) -> jax.Array:
    grad = gather_back(grads, windows.rows(batch).T, batch * math.prod(windows.space))
    return grad.reshape(batch, *windows.space, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(x: jax.Array, windows: Windows) -> jax.Array:
    """Each window's maximum. Among equal values the first gets the gradient, as in PyTorch."""
    return _max_forward(x, windows)[0]


def _max_forward(x: jax.Array, windows: Windows) -> tuple[jax.Array, jax.Array]:
    def reduce(function: Callable[..., jax.Array], *more: jax.Array) -> jax.Array:
        if not windows.tile:
            return function(list(_taps(x, windows, -np.inf)), *more)

        def on_slices(flat: jax.Array, *more: jax.Array) -> jax.Array:
            split = flat.reshape(len(x), *_interleave(windows.counts, windows.size), -1)
            whole = [slice(None)] * len(windows.size)
            taps = np.ndindex(*windows.size)
            return function([split[:, *_interleave(whole, tap)] for tap in taps], *more)

        return unfused(on_slices, x.reshape(-1, x.shape[-1]), *more)

    largest = reduce(functools.partial(functools.reduce, jnp.maximum))
    return largest.reshape(len(x), *windows.counts, -1), reduce(_first_equal, largest)


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _first_equal(taps: list[jax.Array], value: jax.Array) -> jax.Array:
    first = jnp.zeros(value.shape, np.min_scalar_type(len(taps)))
    for tap in reversed(range(len(taps))):
        first = jnp.where(taps[tap] == value, tap, first)
    return first


def _max_backward(windows: Windows, winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    taps, ones = np.arange(math.prod(windows.size), dtype=winner.dtype), [1] * len(windows.size)
    if windows.tile:  # Each tap's axes go beside those of its window, as in the input.
        shape = (len(grad), *_interleave(windows.counts, ones), -1)
        taps = taps.reshape(*_interleave(ones, windows.size), 1)
    else:
        shape, taps = winner.shape, taps[:, None, None]

    def spread(winner: jax.Array, grad: jax.Array) -> jax.Array:
        return jnp.where(winner.reshape(shape) == taps, grad.reshape(shape), 0)

    grads = unfused(spread, winner, grad.reshape(winner.shape))
    if windows.tile:
        return (grads.reshape(len(grad), *windows.space, -1),)
    return (_untap(grads, windows, len(grad)),)


max_pool.defvjp(_max_forward, _max_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def sum_pool(x: jax.Array, windows: Windows) -> jax.Array:
    """Each window's sum."""
    return functools.reduce(jnp.add, _taps(x, windows, 0)).reshape(len(x), *windows.counts, -1)


def _sum_backward(windows: Windows, _: None, grad: jax.Array) -> tuple[jax.Array]:
    grads = jnp.broadcast_to(grad, (math.prod(windows.size), *grad.shape))
    return (_untap(grads, windows, len(grad)),)


sum_pool.defvjp(lambda x, windows: (sum_pool(x, windows), None), _sum_backward)
