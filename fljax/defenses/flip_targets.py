"""FLIP's visit with a trigger for each target class, inverted on the global model."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from fljax.defenses.hardening import MAX_BATCHES, Hardening, findings_of
from fljax.defenses.quick_search import QUICK_IMAGES, fresh_search, quick_inverter
from fljax.inversion import Inversion, Trigger, universal
from fljax.kernels.geometry import ratio
from fljax.kernels.rows import join, keep
from fljax.models import Weights
from fljax.training import Batch, Client, Trainer
from fljax.training.client import Hooks, descend

_POOL = 64  # The client's images on which it inverts.
_FIRST_COST = 0.01
_FOCUS = 6  # A trigger is drawn by its size to the negative of this power.
_REMEMBERED = 0.25  # The share of the stamps that go to the smallest trigger of any visit.


class Smallest(NamedTuple):
    """The smallest trigger that a client has ever found. It keeps this between visits."""

    trigger: Trigger  # [1].
    sizes: jax.Array  # [classes]; infinite, except for that trigger's target.

    @classmethod
    def before_first_visit(cls, num_classes: int, shape: tuple[int, ...]) -> Self:
        return cls(Trigger.blank(1, shape), jnp.full(num_classes, jnp.inf, jnp.float32))

    def after(self, found: Inversion) -> Self:
        best = found.size.argmin(keepdims=True)
        sizes = jnp.where(found.targets == best, found.size, jnp.inf)
        new = type(self)(found.trigger.take(best), sizes)
        return optax.tree.where(sizes.min() < self.sizes.min(), new, self)

    def by_target(self) -> Inversion:
        """Among the stacked states of all clients."""
        sizes, trigger = self.sizes.min(axis=0), self.trigger.take((self.sizes.argmin(axis=0), 0))
        return Inversion(keep(jnp.isfinite(sizes), trigger), sizes, jnp.arange(len(sizes)))


def visit(client: Client, hardening: Hardening, steps: Any, explore: Any) -> tuple[Weights, Any]:
    """Replaces local training. Returns the local model and the client's `Smallest`."""
    found = _invert(client, hardening, steps)
    smallest = client.state.after(found)
    odds = jnp.append(_REMEMBERED, (1 - _REMEMBERED) * _odds(found, explore))
    stamper = _Stamper(join(smallest.trigger, found.trigger), odds, hardening)
    hooks = Hooks(((stamper, client), *client.hooks.stages))
    trainee = dataclasses.replace(client, recipe=hardening.recipe(client), hooks=hooks)
    return descend(trainee, most=MAX_BATCHES), smallest


def _invert(client: Client, hardening: Hardening, steps: Any) -> Inversion:
    model, method = client.model, hardening.inverter
    images, labels = client.data.sample(client.stream(1), _POOL)
    goals = universal(labels, jnp.arange(model.num_classes))
    start = fresh_search(client.stream(2), method, model, _FIRST_COST)
    objective = method.objective(model, client.weights, findings_of(method, client))
    inverter = quick_inverter(hardening.within_budget(steps), hardening.min_success, QUICK_IMAGES)
    keys = jax.random.split(client.stream(3), model.num_classes)
    return inverter.invert(keys, objective, images, goals, start)[0]


def _odds(found: Inversion, explore: Any) -> jax.Array:
    """A backdoor makes its target's trigger the smallest. A failed one is never drawn."""
    by_size = jax.nn.softmax(-_FOCUS * jnp.log(found.size + 1e-3), where=found.succeeded)
    return (1 - explore) * by_size + explore * ratio(found.succeeded, found.succeeded.sum())


@dataclasses.dataclass(frozen=True)
class _Stamper(Trainer):
    """Stamps a share of each batch, and keeps the labels."""

    triggers: Trigger
    odds: jax.Array
    hardening: Hardening

    def batch(self, client: Any, key: jax.Array, batch: Batch) -> Batch:
        size = len(batch.labels)
        drawn = jax.random.categorical(key, jnp.log(self.odds), shape=(size,))
        chosen = jnp.arange(size) < self.hardening.share_of(batch.mask.sum())
        return batch._replace(inputs=self.triggers.take(drawn).stamp(batch.inputs, chosen))
