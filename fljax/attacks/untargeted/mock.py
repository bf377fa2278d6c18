"""The rounds that an adversary makes up, to see what a rule would do with an update."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from fljax.aggregators import Aggregate
from fljax.aggregators.krum import Selector
from fljax.attacks.untargeted.pool import Pool
from fljax.attacks.view import View
from fljax.kernels.geometry import ratio
from fljax.kernels.matrix import Matrix

_LONE_SPREAD = 0.8  # One update shows no spread, so this share of it is taken as one.
_SIZE_SPREAD = 0.3  # The deviation of the logarithm of honest updates' norms.


@dataclasses.dataclass(frozen=True)
class Mock:
    """Copies of a candidate beside the pool, as in the code of Shejwalkar and Houmansadr, 2021.

    Under own knowledge it is the real round in miniature: the attackers' honest updates play the
    honest clients, so there are fewer copies, and the rule assumes just as many.
    """

    view: View
    pool: Pool
    copies: jax.Array

    @classmethod
    def of(cls, view: View) -> Self:
        seats, attackers = len(view.seats), view.seats.sum()
        fewer = jnp.maximum(jnp.minimum(attackers**2 // seats, seats - 1), 1)
        return cls(view, Pool(view), jnp.where(view.pool_is_own, fewer, attackers))

    def aggregate(self, candidate: jax.Array) -> Aggregate:
        """Runs the server's rule. The copies sit where the attackers do."""
        probe, seats = self.view.rule, self.view.seats
        assert probe is not None
        is_copy = seats & (seats.cumsum() <= self.copies)
        source, mask = self._seat_pool(is_copy)
        rows = _seated(self.pool.rows.map(lambda rows: rows[source]), is_copy, candidate)
        if self.view.knowledge == "honest":  # The rule keeps its f, and each stage of a chain too.
            return probe(rows, mask)
        return probe(rows, mask, self.copies)

    def is_selected(self, selector: Selector, distances: jax.Array) -> jax.Array:
        """Whether the selector takes all copies, or nothing else, at these squared distances."""
        is_copy = jnp.arange(len(self.view.seats)) < self.copies
        source, mask = self._seat_pool(is_copy)
        to_copy = jnp.where(is_copy, 0, distances[source])
        between = self.pool.squared_distances[source][:, source]
        between = jnp.where(
            is_copy[:, None], to_copy, jnp.where(is_copy, to_copy[:, None], between)
        )
        chosen = selector.select(between, mask, selector.assumed(mask.sum(), self._f(mask.sum())))
        return (chosen & is_copy).sum() >= jnp.minimum(self.copies, chosen.sum())

    def _seat_pool(self, is_copy: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Fills the other seats in order. Returns each seat's row, and the seats in use."""
        places = jnp.maximum((~is_copy).cumsum() - 1, 0)
        source = jnp.argsort(~self.pool.mask, stable=True).at[places].get(mode="clip")
        return source, is_copy | (places < self.pool.count)

    def _f(self, count: jax.Array) -> Any:
        rule = self.view.rule and self.view.rule.aggregator
        known = rule.wanted(count) if rule else None
        return (
            self.copies if known is None else jnp.where(self.view.pool_is_own, self.copies, known)
        )


@dataclasses.dataclass(frozen=True)
class StandIns:
    """A round of full size under own knowledge, with honest updates drawn to resemble the pool."""

    view: View
    mean: jax.Array  # The estimate of the honest updates' common part.
    std: jax.Array
    rows: Matrix

    @classmethod
    def of(cls, key: jax.Array, view: View, pool: Pool) -> Self:
        std = jnp.where(pool.count > 1, pool.std, _LONE_SPREAD * jnp.abs(pool.mean))
        # The mean of a few rows is partly their noise, and that part is not common (James–Stein).
        noise_share = ratio(jnp.square(std).sum() / pool.count, jnp.square(pool.mean).sum())
        trust = jnp.maximum(1 - noise_share, 0)
        mean, seats = trust * pool.mean, len(view.seats)
        column_key, row_key, mixing_key = jax.random.split(key, 3)
        factors = jax.random.bits(row_key, (1 + seats, 1)) | 1
        kin = jnp.argsort(~pool.mask, stable=True)[jnp.arange(seats) % pool.count]
        kinship = jax.random.normal(mixing_key, (seats, 1))
        quantiles = (jnp.maximum((~view.seats).cumsum(), 1) - 0.5) / jnp.maximum(
            (~view.seats).sum(), 1
        )
        sizes = jnp.exp(_SIZE_SPREAD * (jax.scipy.special.ndtri(quantiles) - _SIZE_SPREAD))

        def draw(own: jax.Array, bits: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
            # Multiply-shift hashing: uniform noise of variance 1, from one random number a column.
            noise = (bits * factors).view(jnp.int32) * (3**0.5 / 2**31)
            noise = std * (noise[1:] + noise[0] * jnp.sqrt(trust / pool.count))
            # Noise alone is orthogonal to everything, so half the variance is that of real updates.
            return sizes[:, None] * (mean + (noise + kinship * (own[kin] - mean)) / 2**0.5)

        bits = jax.random.bits(column_key, std.shape)
        return cls(view, mean, std, pool.rows.map(draw, bits, mean, std))

    def aggregate(self, candidate: jax.Array) -> Aggregate:
        """Runs the server's rule with every attacker sending the candidate."""
        probe, seats = self.view.rule, self.view.seats
        assert probe is not None
        return probe(_seated(self.rows, seats, candidate), jnp.ones_like(seats))


def _seated(rows: Matrix, seats: jax.Array, candidate: jax.Array) -> Matrix:
    return rows.map(lambda rows, sent: jnp.where(seats[:, None], sent, rows), candidate)
