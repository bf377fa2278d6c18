"""What the server holds. Rules and defences get the same view of it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fljax.data import Samples
from fljax.inversion import Goals, Inversion, Inverter, Method, Search
from fljax.models import Model, Weights
from fljax.training import ClientData, Recipe, fit
from fljax.training.augment import Augment, NoAugment


@dataclasses.dataclass(frozen=True)
class Server:
    """What the server knows: never a single update, nor anything of the attack."""

    model: Model
    weights: Weights  # The global model.
    root: Samples  # A few clean samples of each class, which no client holds.
    split: Callable[..., Any]  # `Placement.split`, which divides rows among the devices.
    recipe: Recipe | None = None  # The honest clients', in this round.
    augment: Augment = NoAugment()
    round: Any = 0  # From 1. It is 0 before the first.

    def predict(self, inputs: jax.Array) -> jax.Array:
        """The global model's logits."""
        return self.model.logits(self.weights, inputs)

    def train(self, key: jax.Array, samples: Samples, recipe: Recipe, **options: Any) -> Weights:
        """The global model, trained on these samples under the experiment's augmentation.

        Args:
            options: As in `training.fit`.
        """
        size = len(samples.labels)
        data = ClientData(samples, jnp.arange(size), jnp.asarray(size), self.augment)
        return fit(key, self.model, self.weights, data, recipe, **options)

    def invert(
        self, key: jax.Array, method: Method, inverter: Inverter, goals: Goals, start: Search
    ) -> tuple[Inversion, Search]:
        """Inverts triggers on the root set, with the goals divided among the devices."""

        def invert_share(shared: Any, share: Any) -> tuple[Inversion, Search]:
            (method, findings, inverter, weights, images), (keys, goals, start) = shared, share
            objective = method.objective(self.model, weights, findings)
            return inverter.invert(keys, objective, images, goals, start)

        findings = method.examine(key, self.model, self.weights, self.root)
        rows = (jax.random.split(key, len(goals.targets)), goals, start)
        shared = (method, findings, inverter, self.weights, self.root.inputs)
        return self.split(invert_share, shared, rows)
