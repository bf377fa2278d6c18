"""Maps of faint changes to the whole image that raise each class: of its tones, or a warp.

Such a trigger hardly shows in any small square, so the squares' maps miss it.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

_FOCUS = 3  # Classes are drawn by this power of their gain.
_NOISE = 0.5  # Against gains whose root mean square is 1. It wakes units that give no gradient yet.
_SHARPNESS = 4.0  # Of the choice between two opposite moves.
_FULL_GAIN = 0.5  # A pixel with less moves only a part of the way.
_LEAST_STRENGTH = 0.25  # Of the greatest.
_TINY = 1e-9


class FaintMap(NamedTuple):
    """Fading sums of how much each move of each pixel raises each class, to first order."""

    gains: jax.Array  # [classes, pairs, 2 opposite moves, height, width, channels]

    @staticmethod
    def moves(images: jax.Array) -> jax.Array:
        """The most by which a stamp changes each pixel, `[images, pairs, 2, ...]`."""
        raise NotImplementedError

    @classmethod
    def blank(cls, num_classes: int, shape: tuple[int, ...]) -> Self:
        """Nothing seen yet."""
        return cls(jnp.zeros_like(cls.moves(jnp.zeros((num_classes, *shape)))))

    def stamp(self, key: jax.Array, images: jax.Array) -> jax.Array:
        """Changes each image by the map of a class that is drawn for it."""
        class_key, image_key, pixel_key, strength_key = jax.random.split(key, 4)
        count, axes = len(images), tuple(range(1, self.gains.ndim))
        totals = jax.nn.relu(self.gains).sum(axis=axes)
        targets = jax.random.categorical(
            class_key, _FOCUS * jnp.log(totals + _TINY), shape=(count,)
        )
        scales = jnp.sqrt(jnp.square(self.gains).mean(axis=axes, keepdims=True)) + _TINY
        gains = (self.gains / scales)[targets]
        for noise_key, shape in (
            (image_key, (*gains.shape[:3], 1, 1, 1)),
            (pixel_key, gains.shape),
        ):
            gains += _NOISE * jax.random.uniform(noise_key, shape, minval=-1)
        (first, second), (one, other) = (
            jnp.unstack(x, axis=2) for x in (gains, self.moves(images))
        )
        chosen = other + jax.nn.sigmoid(_SHARPNESS * (first - second)) * (one - other)
        change = jnp.clip(jnp.maximum(first, second) / _FULL_GAIN, 0, 1) * chosen
        strength = jax.random.uniform(strength_key, (count, 1, 1, 1), minval=_LEAST_STRENGTH)
        return images + strength * change.sum(axis=1)

    def after(self, fading: Any, gradients: jax.Array, images: jax.Array) -> Self:
        """Adds `[classes, images, ...]` of gradients, and of the clean images that were stamped."""
        seen = gradients[:, :, None, None] * jax.vmap(self.moves)(images)
        return type(self)(fading * self.gains + seen.mean(axis=1))


class Tones(FaintMap):
    """Each pixel may go a quarter of the way to white or to black."""

    @staticmethod
    def moves(images: jax.Array) -> jax.Array:
        return 0.25 * jnp.stack([1 - images, -images], axis=1)[:, None]


class Warps(FaintMap):
    """Each pixel may be read from 0.4 pixels above or below, and as far to the left or right."""

    @staticmethod
    def moves(images: jax.Array) -> jax.Array:
        wide = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
        vertical = jnp.stack([wide[:, :-2, 1:-1], wide[:, 2:, 1:-1]], axis=1)
        horizontal = jnp.stack([wide[:, 1:-1, :-2], wide[:, 1:-1, 2:]], axis=1)
        return 0.4 * (jnp.stack([vertical, horizontal], axis=1) - images[:, None, None])
