"""Order statistics of every column of a matrix, by Batcher's odd-even merge sort or by a search.

Values are sorted as integer keys, whose minimum is one instruction; a float's must handle NaN.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels.layout import unfused
from fljax.kernels.matrix import Matrix, count_by_row, matmul
from fljax.kernels.selection import LAST, at_rank, count_below, fold, grouped

# Up to this many rows, XLA fuses a whole network into one pass. Beyond, it exceeds its 128
# operands of a fusion, and then compiles for a minute. A search takes over there.
_LARGEST_FUSED = 64
_LOOP_CELLS = 2**18
_SIGN = np.uint32(2**31)


@dataclasses.dataclass(frozen=True)
class Window:
    """The ranks from `low` up to, but without, `high` among the valid rows of each column."""

    mask: jax.Array
    low: Any
    high: Any
    near_median: bool = False  # Ranks by distance from the median, the lower side first.

    @classmethod
    def trimmed(cls, mask: jax.Array, count: Any) -> Self:
        """All but `count` values at each end, and never less than the median."""
        low = jnp.maximum(jnp.minimum(count, (mask.sum() - 1) // 2), 0)
        return cls(mask, low, mask.sum() - low)

    @classmethod
    def median(cls, mask: jax.Array) -> Self:
        return cls.trimmed(mask, len(mask))

    @classmethod
    def nearest(cls, mask: jax.Array, count: Any) -> Self:
        """The `count` values that are closest to the median."""
        return cls(mask, 0, count, near_median=True)

    def mean(self, rows: jax.Array) -> jax.Array:
        """`[n, d]` to `[d]`; zero if the window is empty. Masked rows may hold anything."""
        if not rows.size:
            return jnp.zeros(rows.shape[1:], rows.dtype)
        if len(rows) <= _LARGEST_FUSED:
            return self._mean_in_one_pass(rows)[0]
        return Matrix.of(rows).per_column(self._mean_by_search, cells=_LOOP_CELLS)

    def shares(self, rows: jax.Array) -> jax.Array:
        """Each value's coefficient in its column's mean, `[n, d]`. Equal values share alike."""
        centre = Window.median(self.mask)._mean_by_sorting(rows) if self.near_median else None
        keys = self._keys(rows, self.mask[:, None], centre)
        rising = _sort(keys)
        first, last = rising[self.low], rising[jnp.maximum(self.high - 1, 0)]

        def share_at(edge: jax.Array) -> jax.Array:
            start, end = (keys < edge).sum(axis=0), (keys <= edge).sum(axis=0)
            return (jnp.minimum(end, self.high) - jnp.maximum(start, self.low)) / (end - start)

        inside = (keys > first) & (keys < last)
        shares = jnp.select(
            [keys == first, keys == last], [share_at(first), share_at(last)], inside
        )
        return shares / self._size

    @property
    def _inside(self) -> jax.Array:
        rank = jnp.arange(len(self.mask))
        return (rank >= self.low) & (rank < self.high)

    @property
    def _size(self) -> jax.Array:
        return jnp.maximum(self.high - self.low, 1)

    def _mean_in_one_pass(self, rows: jax.Array) -> jax.Array:
        """Gives `[1, d]`: XLA would move a reshape into the network, and then not fuse it."""
        median = Window.median(self.mask)._mean_in_one_pass
        centre = unfused(median, rows) if self.near_median else None
        keys = [self._keys(rows[i : i + 1], self.mask[i], centre) for i in range(len(rows))]
        for partners in _stages(len(rows)):
            for i, j in enumerate(partners):
                if i < j:
                    keys[i], keys[j] = jax.lax.min(keys[i], keys[j]), jax.lax.max(keys[i], keys[j])
        inside = self._inside
        total = sum(jnp.where(inside[i], self._values(key), 0) for i, key in enumerate(keys))
        return total / self._size + (0 if centre is None else centre)

    def _mean_by_search(self, rows: jax.Array) -> jax.Array:
        centre = Window.median(self.mask)._mean_by_search(rows) if self.near_median else None
        keys = grouped(self._keys(rows, self.mask[:, None], centre))
        first = at_rank(keys, self.low)
        up_to_first = jnp.minimum(count_below(keys, first + 1), self.high) - self.low

        def with_the_next() -> jax.Array:
            above = fold(jnp.minimum, lambda row, x: jnp.where(row > x, row, LAST), keys, first)
            return self._times(self.high - self.low - up_to_first, above)

        def up_to_the_last() -> jax.Array:
            def between(row: jax.Array, first: jax.Array, last: jax.Array) -> jax.Array:
                return jnp.where((row > first) & (row < last), self._values(row), 0)

            last = at_rank(keys, self.high - 1)
            copies = (self.high - count_below(keys, last)) * (last > first)
            return fold(jnp.add, between, keys, first, last) + self._times(copies, last)

        rest = jax.lax.cond(self.high - self.low <= 2, with_the_next, up_to_the_last)
        total = jnp.where(self.high > self.low, self._times(up_to_first, first) + rest, 0)
        return total / self._size + (0 if centre is None else centre)

    def _times(self, count: jax.Array, keys: jax.Array) -> jax.Array:
        return jnp.where(count > 0, count * self._values(keys), 0)

    def _mean_by_sorting(self, rows: jax.Array) -> jax.Array:
        rising = self._values(_sort(self._keys(rows, self.mask[:, None], None)))
        return matmul(jnp.ones(len(rows)), jnp.where(self._inside[:, None], rising, 0)) / self._size

    def _keys(self, values: jax.Array, valid: jax.Array, centre: jax.Array | None) -> jax.Array:
        if centre is None:
            return jnp.where(valid, _rising_keys(values), LAST)
        bits = (values - centre).view(jnp.uint32)
        return jnp.where(valid, (bits << 1) | (~bits >> 31), LAST)  # The size, then the sign.

    def _values(self, keys: jax.Array) -> jax.Array:
        if self.near_median:
            return ((keys >> 1) | (~keys << 31)).view(jnp.float32)
        return (keys ^ _flips(~keys)).view(jnp.float32)


def above_rank(values: jax.Array, count: Any) -> jax.Array:
    """Marks what exceeds the `count`-th smallest of `[d]`; everything, if `count` is 0."""
    keys = _rising_keys(jnp.where(values == 0, 0, values))  # −0 is 0.
    return keys >= _least_of_top(Matrix.of(keys[None]), len(values) - count)[0]


def largest_entries(rows: Matrix, count: Any) -> Matrix:
    """Keeps each row's `count` entries of largest size, less any that tie with one left out."""
    least = _least_of_top(rows.map(_sizes), count)[:, None]
    return rows.map(lambda block: jnp.where(_sizes(block) >= least, block, 0))


def _sizes(values: jax.Array) -> jax.Array:
    return values.view(jnp.uint32) & ~_SIGN


def _least_of_top(keys: Matrix, count: Any) -> jax.Array:
    """For each row, a key that at most `count` reach, and as many as can.

    A sample brackets it, and interpolation finds it in about a dozen passes.
    """
    sample = jnp.sort(keys.sample(), axis=1)
    places = (1 - count / keys.width + jnp.array([-0.04, 0.04])) * sample.shape[1]
    guesses = sample[:, jnp.clip(places.astype(int), 0, sample.shape[1] - 1)].T

    def is_open(carry: Any) -> jax.Array:
        _, low, high, at_low, at_high = carry
        return (at_low > count) & (at_high < count) & (high - low > 1)

    def narrow(carry: Any) -> Any:
        step, low, high, at_low, at_high = carry
        share = (at_low - count) / (at_low - at_high)
        share = jnp.where(step % 4 == 0, 0.5, share) * (step != 5)  # Many may tie at `low`.
        trial = jnp.where(
            step < 2, guesses[step % 2], low + (share * (high - low)).astype(jnp.uint32)
        )
        trial = jnp.clip(trial, low + 1, high - 1)
        reached = keys.summed(lambda block: count_by_row(block >= trial[:, None]))
        rises, falls = is_open(carry) & (reached > count), is_open(carry) & (reached <= count)
        low, at_low = jnp.where(rises, trial, low), jnp.where(rises, reached, at_low)
        return (
            step + 1,
            low,
            jnp.where(falls, trial, high),
            at_low,
            jnp.where(falls, reached, at_high),
        )

    zeros = jnp.zeros(len(sample), int)
    start = (0, zeros.astype(jnp.uint32), jnp.full(len(sample), LAST), zeros + keys.width, zeros)
    _, _, high, at_low, _ = jax.lax.while_loop(lambda x: is_open(x).any(), narrow, start)
    return jnp.where(at_low > count, high, 0)


def _rising_keys(values: jax.Array) -> jax.Array:
    bits = values.view(jnp.uint32)
    return bits ^ _flips(bits)


def _flips(bits: jax.Array) -> jax.Array:
    """The sign bit, and all others too if that is set."""
    return jax.lax.shift_right_arithmetic(bits, np.uint32(31)) | _SIGN


@functools.cache
def _stages(count: int) -> np.ndarray:
    """`[stages, count]`: the row with which each row is compared, or itself."""
    rows, stages = np.arange(count), []
    for merged in (1 << power for power in range((count - 1).bit_length())):
        for gap in (merged >> power for power in range(merged.bit_length())):
            in_turn = (rows - gap % merged) % (2 * gap) < gap
            same_run = rows // (2 * merged) == (rows + gap) // (2 * merged)
            lower, partners = rows[in_turn & same_run & (rows + gap < count)], rows.copy()
            partners[lower], partners[lower + gap] = lower + gap, lower
            stages.append(partners)
    return np.array(stages, np.int32).reshape(-1, count)


def _sort(keys: jax.Array) -> jax.Array:
    def exchange(keys: jax.Array, partners: Any) -> tuple[jax.Array, None]:
        other = keys.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_lower = (partners > jnp.arange(len(keys)))[:, None]
        return jnp.where(is_lower, jnp.minimum(keys, other), jnp.maximum(keys, other)), None

    return jax.lax.scan(exchange, keys, _stages(len(keys)))[0]
