"""A client's triggers by ordered pair of classes, in a fixed number of slots."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from fljax.inversion import Inversion, Trigger
from fljax.kernels.rows import keep, put, select


class TriggerCache(NamedTuple):
    """Pairs can share a slot. If all are taken, a new trigger evicts the oldest."""

    slot_of: jax.Array  # [source, target]; −1 where there is no trigger.
    triggers: Trigger  # [slots].
    written: jax.Array  # [slots]; when each was, as a count of writes.

    @classmethod
    def empty(cls, slots: int, num_classes: int, shape: tuple[int, ...]) -> Self:
        table = jnp.full((num_classes, num_classes), -1)
        return cls(table, Trigger.blank(slots, shape), jnp.zeros(slots, int))

    def get(self, slots: jax.Array, otherwise: Trigger) -> Trigger:
        """The triggers in these entries of `slot_of`."""
        return select(slots >= 0, self.triggers.take(slots), otherwise)

    def smallest(self) -> Inversion:
        """Among the stacked caches of all clients, the smallest trigger for each target."""
        count, classes, _ = self.slot_of.shape
        owners = jnp.arange(count)[:, None, None]
        sizes = jnp.where(self.slot_of >= 0, self.triggers.size[owners, self.slot_of], jnp.inf)
        owner, source = jnp.divmod(sizes.reshape(-1, classes).argmin(axis=0), classes)
        targets = jnp.arange(classes)
        size = sizes[owner, source, targets]
        trigger = self.triggers.take((owner, self.slot_of[owner, source, targets]))
        return Inversion(keep(jnp.isfinite(size), trigger), size, targets)

    def store(self, pairs: jax.Array, trigger: Trigger) -> "TriggerCache":
        """Makes this the trigger of the pairs marked in `[source, target]`, if there are any."""
        nowhere = len(self.written)
        kept = jnp.where(pairs | (self.slot_of < 0), nowhere, self.slot_of)
        taken = put(jnp.zeros(nowhere, bool), kept.ravel(), True)
        slot = jnp.where(pairs.any(), jnp.argmin(jnp.where(taken, self.written, -1)), nowhere)
        table = jnp.where(pairs, slot, jnp.where(self.slot_of == slot, -1, self.slot_of))
        written = put(self.written, slot, self.written.max() + 1)
        return TriggerCache(table, put(self.triggers, slot, trigger), written)
