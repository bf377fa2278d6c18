"""A trigger, whether planted or inverted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Trigger(NamedTuple):
    """A mask `[..., height, width, 1]` and a pattern `[..., height, width, channels]` in [0, 1]."""

    mask: jax.Array
    pattern: jax.Array

    @classmethod
    def blank(cls, count: int, shape: tuple[int, ...]) -> "Trigger":
        """Triggers that change nothing, for images of this shape."""
        return cls(jnp.zeros((count, *shape[:2], 1)), jnp.zeros((count, *shape)))

    @classmethod
    def uniform(cls, keys: jax.Array, shape: tuple[int, ...]) -> "Trigger":
        """Noise: a trigger for each key, for images of this shape."""
        height, width, channels = shape
        draws = jax.vmap(lambda key: jax.random.uniform(key, (channels + 1, height * width)))(keys)
        planes = draws.swapaxes(1, 2).reshape(len(keys), height, width, channels + 1)
        return cls(planes[..., :1], planes[..., 1:])

    @property
    def size(self) -> jax.Array:
        """The sum of the mask, in pixels."""
        return self.mask.sum(axis=(-3, -2, -1))

    def take(self, index: Any) -> "Trigger":
        """Selects among stacked triggers."""
        return Trigger(self.mask[index], self.pattern[index])

    def stamp(self, images: jax.Array, where: jax.Array | None = None) -> jax.Array:
        """Blends one trigger, or one for each image, into the images that `where` selects."""
        mask = self.mask
        if where is not None:
            mask = jnp.where(where.reshape(-1, *[1] * (images.ndim - 1)), mask, 0)
        return (1 - mask) * images + mask * self.pattern


def squares(corners: jax.Array, side: Any, shape: tuple[int, ...]) -> jax.Array:
    """Boolean masks `[n, height, width, 1]` of squares, from their top-left corners `[n, 2]`."""
    rows, columns = (jnp.arange(shape[axis]) - corners[:, axis, None] for axis in (0, 1))
    rows, columns = ((offset >= 0) & (offset < side) for offset in (rows, columns))
    return rows[:, :, None, None] & columns[:, None, :, None]
