"""Sliding windows over `[batch, *space, channels]`, as gathers of whole rows of channels.

A gather's own gradient is a scatter, which is slow on a CPU. Its transpose here is a gather too.
"""

import dataclasses
import functools
import math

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
    taps = _taps(x, windows, -np.inf)
    largest = functools.reduce(jnp.maximum, taps)
    winner = jnp.zeros(largest.shape, np.min_scalar_type(len(taps)))
    for tap in reversed(range(len(taps))):
        winner = jnp.where(taps[tap] == largest, tap, winner)
    return largest.reshape(len(x), *windows.counts, -1), winner


def _max_backward(windows: Windows, winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    def spread(winner: jax.Array, grad: jax.Array) -> jax.Array:
        taps = jnp.arange(math.prod(windows.size), dtype=winner.dtype)[:, None, None]
        return jnp.where(winner == taps, grad, 0)

    return (_untap(unfused(spread, winner, grad.reshape(winner.shape)), windows, len(grad)),)


max_pool.defvjp(_max_forward, _max_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def sum_pool(x: jax.Array, windows: Windows) -> jax.Array:
    """Each window's sum."""
    return functools.reduce(jnp.add, _taps(x, windows, 0)).reshape(len(x), *windows.counts, -1)


def _sum_backward(windows: Windows, _: None, grad: jax.Array) -> tuple[jax.Array]:
    grads = jnp.broadcast_to(grad, (math.prod(windows.size), *grad.shape))
    return (_untap(grads, windows, len(grad)),)


sum_pool.defvjp(lambda x, windows: (sum_pool(x, windows), None), _sum_backward)
