"""What a search starts from and what it minimises: the part of inversion that a user can swap."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from fljax.components import Component
from fljax.data import Samples
from fljax.models import Model, Weights
from fljax.trigger import Trigger

Predict = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A frozen model, and the terms that a search adds to the cross-entropy."""

    predict: Predict

    def forward(self, images: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
        """Returns the logits of stamped images, and a further loss for each."""
        return self.predict(images), 0

    def size_cost(self, trigger: Trigger, adapted: jax.Array) -> jax.Array:
        """The weight of each mask's size, given the one that the inverter has adapted."""
        return adapted

    def bar(self, wanted: Any) -> Any:
        """The share of its images on which a trigger must work, given the caller's."""
        return wanted


class Method(Component, kind="inverter"):
    """A way to invert triggers. Every defence that inverts takes one as `inverter`."""

    def start(self, key: jax.Array, count: int, shape: tuple[int, ...]) -> Trigger:
        """Fresh triggers for images of this shape."""
        return Trigger.uniform(jax.random.split(key, count), shape)

    def examine(self, key: jax.Array, model: Model, weights: Weights, clean: Samples) -> Any:
        """Arrays that guide the searches of one visit. Negative labels are padding."""
        return ()

    def objective(self, model: Model, weights: Weights, findings: Any) -> Objective:
        return Objective(functools.partial(model.logits, weights))


class NeuralCleanse(Method, name="neural_cleanse"):
    """Trades cross-entropy against the mask's size, at a cost that adapts (Wang et al., 2019)."""

    revision = 2
