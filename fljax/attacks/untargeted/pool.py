"""The statistics of the benign updates that an adversary knows."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from fljax.attacks.view import View
from fljax.kernels import geometry
from fljax.kernels.geometry import ratio
from fljax.kernels.matrix import Matrix, matmul

Perturbation = Literal["unit", "sign", "std"]


class Ray(NamedTuple):
    """The points origin + t·unit, and how far they are from some rows, without forming them."""

    origin: jax.Array
    direction: jax.Array
    length: jax.Array  # Of the direction. t is a distance, which keeps its squares in range.
    start: jax.Array  # [n]; the squared distances at t = 0.
    slope: jax.Array  # [n]; ⟨origin − row, unit⟩.
    products: jax.Array  # [n, n]; of the rows less the origin. They come from the same pass.

    @classmethod
    def past(cls, rows: Matrix, origin: jax.Array, direction: Matrix) -> "Ray":
        """`direction` is a recipe for `[d]`, as storing it would cost more than computing it."""

        def sums(rows: jax.Array, origin: jax.Array, direction: jax.Array) -> Any:
            offsets = origin - rows
            squares = (jnp.square(x).sum(axis=-1) for x in (offsets, direction))
            return *squares, matmul(offsets, direction), matmul(offsets, offsets.T)

        start, squared_length, along, products = rows.summed(sums, origin, direction)
        length = jnp.sqrt(squared_length)
        return cls(origin, direction.dense(), length, start, ratio(along, length), products)

    def gamma(self, t: Any) -> jax.Array:
        """The multiple of the direction that goes this far."""
        return ratio(t, self.length)

    def at(self, t: Any) -> jax.Array:
        return self.origin + self.gamma(t) * self.direction

    def squared_distances(self, t: Any) -> jax.Array:
        return jnp.maximum(self.start + t * (2 * self.slope + t), 0)

    def squared_diameter(self, mask: jax.Array) -> jax.Array:
        """The largest squared distance among these rows. The origin must lie near them."""
        own = jnp.diagonal(self.products)
        return (own[:, None] + own - 2 * self.products).max(where=mask[:, None] & mask, initial=0)

    def farthest(self, squared_radius: jax.Array, mask: jax.Array) -> jax.Array:
        """The largest t ≥ 0 within this radius of every row of `mask`, or 0 if there is none."""
        root = jnp.sqrt(jnp.square(self.slope) + (squared_radius - self.start))  # NaN: a miss.
        high = (root - self.slope).min(where=mask, initial=jnp.inf)
        low = (-root - self.slope).max(where=mask, initial=0)
        return jnp.where((high >= low) & ~jnp.isnan(root).any(where=mask), high, 0)


class Pool:
    """All are defined in advance, and XLA computes only those that an attack uses."""

    def __init__(self, view: View) -> None:
        self.rows, self.mask, self.count = view.rows, view.pool, view.pool.sum()
        self.mean = self.rows.combine(ratio(self.mask, self.count))

        def deviation(rows: jax.Array, mean: jax.Array) -> jax.Array:
            return jnp.sqrt(matmul(ratio(self.mask, self.count - 1), jnp.square(rows - mean)))

        self.std = self.rows.per_column(deviation, self.mean)
        centre = geometry.typical_row(view.squared_norms, self.mask)
        self.squared_distances = geometry.squared_distances(self.rows, centre)

    def perturbation(self, kind: Perturbation, centre: jax.Array) -> Matrix:
        """The directions of Shejwalkar and Houmansadr, 2021."""
        if kind == "unit":
            factor = -ratio(1, jnp.linalg.norm(centre))
            return Matrix.of(centre).map(lambda centre: factor * centre)
        if kind == "sign":
            return Matrix.of(centre).map(lambda centre: -jnp.sign(centre))
        return Matrix.of(self.std).map(jnp.negative)
