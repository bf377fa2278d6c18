"""Maps of how much each pixel can raise each class's logit, and stamps that are drawn from them.

An inverter settles on one trigger for a class, often a stroke of that class. A map holds every
place at once, so a backdoor shows while it is still far too weak to change a prediction.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.inversion.faint import FaintMap
from fljax.inversion.inverter import Inversion
from fljax.kernels.rows import take
from fljax.trigger import Trigger, squares

_FOCUS = 3  # Places are drawn by this power of their gain.
_STRAY = 0.05  # The chance of any pixel of a square, which wakes units that give no gradient yet.
_BOOST = 1.5  # Pixels above 1 / 1.5 of their square's highest gain are always stamped.
_EDGE = 0.1  # A soft edge to that chance keeps rounding from deciding about a pixel.
_PRIOR = 0.05  # Visits with no gain, added in each step, so that a single one counts for little.
_TINY = 1e-6
_SHOWN_GAIN = 5.0  # Logits.


class Stamps(NamedTuple):
    """Stacked triggers, each with the class whose map it came from and the square that holds it."""

    trigger: Trigger
    targets: jax.Array
    squares: jax.Array


class Sensitivity(NamedTuple):
    """Fading sums over stamped images, each `[classes, height, width, channels or 1]`."""

    slope: jax.Array  # Of the gradient of the class's logit.
    level: jax.Array  # Of that gradient times the clean image.
    visits: jax.Array
    faint: tuple[FaintMap, ...] = ()  # Further maps, of changes to the whole image.

    @classmethod
    def blank(cls, num_classes: int, shape: tuple[int, ...]) -> "Sensitivity":
        """Nothing seen yet."""
        plane = jnp.zeros((num_classes, *shape[:2], 1))
        return cls(jnp.zeros((num_classes, *shape)), plane, plane + _PRIOR)

    @property
    def pattern(self) -> jax.Array:
        """The value of each pixel that raises the class most."""
        return (self.slope > 0).astype(jnp.float32)

    @property
    def gain(self) -> jax.Array:
        """By how much that value raises the logit, to first order."""
        best = jax.nn.relu(self.slope).sum(axis=-1, keepdims=True)
        return jax.nn.relu(best - self.level) / self.visits + _TINY

    def draw(self, key: jax.Array, count: int, radii: tuple[int, int], anywhere: Any = 0) -> Stamps:
        """Stamps within squares whose radii lie in this range, around pixels of high gain.

        Args:
            anywhere: The share of the squares that go around any pixel instead.
        """
        place_key, side_key, shift_key, pixel_key = jax.random.split(key, 4)
        gain = self.gain
        odds = (gain[..., 0] / gain.max()) ** _FOCUS
        odds = (1 - anywhere) * odds / odds.sum() + anywhere / odds.size
        targets, *pixel = _draw_indices(place_key, odds, count)
        sides = 2 * jax.random.randint(side_key, (count, 1), radii[0], radii[1] + 1) + 1
        shifts = sides * jax.random.uniform(shift_key, (count, 2), minval=0.25, maxval=0.75)
        corners = jnp.stack(pixel, axis=1) - shifts.astype(int)
        # Kept within the image, or its edges would be searched least.
        corners = jnp.maximum(jnp.minimum(corners, jnp.array(gain.shape[1:3]) - sides), 0)
        inside = squares(corners, sides, gain.shape[1:])
        near = jnp.where(inside, gain[targets], 0)
        chance = _STRAY + _BOOST * near / near.max(axis=(1, 2), keepdims=True)
        mask = jnp.clip(0.5 + (chance - jax.random.uniform(pixel_key, near.shape)) / _EDGE, 0, 1)
        return Stamps(Trigger(inside * mask, self.pattern[targets]), targets, inside)

    def stamp_faintly(self, key: jax.Array, images: jax.Array) -> jax.Array:
        """Changes the whole of each image. The faint maps take equal shares, in their order."""
        count = len(self.faint)
        parts = zip(
            self.faint, jax.random.split(key, count), jnp.array_split(images, count), strict=True
        )
        return jnp.concatenate([own.stamp(own_key, part) for own, own_key, part in parts])

    def after(
        self, fading: Any, gradients: jax.Array, images: jax.Array, where: jax.Array
    ) -> "Sensitivity":
        """Adds `[classes, images, ...]` of gradients and of the clean images, inside `where`."""
        slope = jnp.where(where, gradients, 0)
        level = (slope * images).sum(axis=-1, keepdims=True)
        seen = Sensitivity(slope.sum(axis=1), level.sum(axis=1), where.sum(axis=1) + _PRIOR)
        sums = jax.tree.map(lambda old, new: fading * old + new, self._replace(faint=()), seen)
        return sums._replace(faint=self.faint)

    def after_faint(self, fading: Any, gradients: jax.Array, images: jax.Array) -> "Sensitivity":
        """`after` for the faint maps, which share each class's images as in `stamp_faintly`."""
        shares = (jnp.array_split(x, len(self.faint), axis=1) for x in (gradients, images))
        parts = zip(self.faint, *shares, strict=True)
        return self._replace(faint=tuple(own.after(fading, *seen) for own, *seen in parts))

    def triggers(self) -> Inversion:
        """For each class, the fewest pixels whose gains add up to 5 logits."""
        gain = self.gain
        falling = jnp.sort(gain.reshape(len(gain), -1), descending=True)
        totals = falling.cumsum(axis=1)
        least = jnp.where(totals - falling < _SHOWN_GAIN, falling, jnp.inf).min(axis=1)
        reached = totals[:, -1] >= _SHOWN_GAIN
        mask = gain >= jnp.where(reached, least, jnp.inf)[:, None, None, None]
        trigger = Trigger(mask.astype(jnp.float32), self.pattern)
        return Inversion(trigger, jnp.where(reached, trigger.size, jnp.inf), jnp.arange(len(gain)))

    def for_each_class(self, function: Callable[..., Any], *rows: Any) -> Any:
        """Maps `function(maps, *row)` over the classes, each with maps that hold only its own."""
        return jax.vmap(lambda one, *row: function(take(one, None), *row))(self, *rows)


def _draw_indices(key: jax.Array, odds: jax.Array, count: int) -> list[jax.Array]:
    """Draws entries by their odds. Axis by axis, that takes few random numbers."""
    indices: list[jax.Array] = []
    for axis, axis_key in enumerate(jax.random.split(key, odds.ndim)):
        marginal = odds.sum(axis=tuple(range(axis + 1, odds.ndim)))[*indices]
        indices.append(jax.random.categorical(axis_key, jnp.log(marginal), shape=(count,)))
    return indices
