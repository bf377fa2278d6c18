"""Backdoors with a fixed pixel pattern."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks import triggers
from fljax.attacks.base import Attack, Attacker
from fljax.components import Setup
from fljax.data import Samples
from fljax.inversion import Trigger
from fljax.models import Weights
from fljax.training import Batch, Recipe
from fljax.values import Count, Index, NonNegative, Positive, Real, Share, require

_FAINT = 0.1  # A trigger of value 1 that differs less from what it covers, on average, gets 0.


class BadNets(Attack, name="badnets"):
    """Every attacker trains on the whole pixel trigger (Gu et al., 2017).

    The training defaults are DBA's for MNIST. Scaling follows Bagdasaryan et al., 2020.
    """

    target: Index = 2
    row: Index = 0  # The trigger's top-left corner.
    col: Index = 0
    value: Real | tuple[Share, ...] | None = None  # Or a colour. None is 1, or 0 on a white ground.
    poison: Share = 20 / 64  # Of each batch.
    redraw: bool = True  # False poisons the same samples in every epoch and round.
    epochs: Count = 10
    lr: Positive = 0.05
    lr_decay: Positive = 0.1  # Applied after 20 % and again after 80 % of the epochs.
    momentum: Share = 0.9
    weight_decay: NonNegative = 5e-4
    scale: Positive | None = None  # Of the update. None replaces the model under `single_shot`.

    def check(self, setup: Setup) -> None:
        require(
            self.target < setup.num_classes,
            f"The attack's target={self.target} is not a class: use 0 to {setup.num_classes - 1}.",
        )
        triggers.places(setup.input_shape, self.row, self.col)
        values, is_image = np.array(self._value), len(setup.input_shape) == 3
        require(
            values.shape in ((), setup.input_shape[2:]),
            f"The attack's value={self.value} does not suit inputs of shape {setup.input_shape}. "
            "Give one number, or one for each channel of an image.",
        )
        require(
            not is_image or 0 <= values.min() <= values.max() <= 1,
            f"The attack's value must be a number from 0 to 1 on images, not {self.value}.",
        )

    def suited_to(self, train: Samples) -> Self:
        if self.value is not None:
            return self
        places = triggers.places(train.inputs.shape[1:], self.row, self.col)
        ground = triggers.covered(train.inputs, places)
        return dataclasses.replace(self, value=float(np.abs(ground - 1).mean() >= _FAINT))

    def check_test_set(self, test: Samples) -> None:
        require(
            np.any(test.labels != self.target),
            f"All test samples are of the attack's target={self.target}. Choose another.",
        )
        places = triggers.places(test.inputs.shape[1:], self.row, self.col)
        covered = triggers.covered(test.inputs, places)
        changed = np.mean(np.abs(covered - self._value).max(axis=(1, 2)) > 1 / 255)
        require(
            changed >= 0.1,
            f"The trigger changes only {100 * changed:.1f} % of the test inputs, which already "
            f"have the value {self._value} there. Set the attack's value, row or col.",
        )

    def passes(self, recipe: Recipe) -> Any:
        return self.epochs

    def train(self, client: Attacker) -> tuple[Weights, Any]:
        own = Recipe(
            self.epochs, self._lr, self.momentum, self.weight_decay, client.recipe.batch_size
        )
        local, state = super().train(dataclasses.replace(client, recipe=own))
        scale = client.boost if self.scale is None else self.scale
        scaled = jax.tree.map(lambda w, g: w + (scale - 1) * (w - g), local, client.weights)
        return scaled, state

    def batch(self, client: Attacker, key: jax.Array, batch: Batch) -> Batch:
        size = len(batch.labels)
        # Batches are shuffled, so their first samples are a fresh random choice.
        place, count = (
            (jnp.arange(size), size) if self.redraw else (batch.positions, client.data.size)
        )
        poisoned = place < jnp.maximum(jnp.round(self.poison * count), self.poison > 0)
        return batch._replace(
            inputs=self.trigger(batch.inputs.shape[1:], client).stamp(batch.inputs, poisoned),
            labels=jnp.where(poisoned, self.target, batch.labels),
        )

    def test_inputs(self, state: Any, clean: Samples) -> Samples:
        stamped = self.trigger(clean.inputs.shape[1:]).stamp(clean.inputs)
        return Samples(stamped, jnp.full_like(clean.labels, self.target))

    def trigger(self, shape: tuple[int, ...], attacker: Attacker | None = None) -> Trigger:
        """The trigger that this attacker trains on; without one, the trigger used in tests."""
        pixels = triggers.places(shape, self.row, self.col)
        chosen = True if attacker is None else self._own_pixels(len(pixels), attacker)
        return triggers.paint(shape, pixels, self._value, chosen)

    @property
    def _value(self) -> Any:
        return 1.0 if self.value is None else self.value

    def _own_pixels(self, count: int, attacker: Attacker) -> Any:
        return True

    def _lr(self, epoch: jax.Array) -> Any:
        drops = sum(5 * epoch >= fifths * self.epochs for fifths in (1, 4))
        return self.lr * self.lr_decay**drops


class DBA(BadNets, name="dba"):
    """Each attacker trains on one part of the trigger; tests use all of it (Xie et al., 2020).

    Four attackers take a bar each. Fewer share the pixels equally; more take the bars in turn.
    """

    def _own_pixels(self, count: int, attacker: Attacker) -> Any:
        parts = min(max(attacker.num_attackers, 1), 4, count)
        return np.arange(count) * parts // count == attacker.rank % parts
