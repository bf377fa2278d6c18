"""A trigger, whether planted or inverted."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Trigger(NamedTuple):
    """A mask `[..., height, width, 1]` and a pattern `[..., height, width, channels]` in [0, 1]."""

    mask: jax.Array
    pattern: jax.Array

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
