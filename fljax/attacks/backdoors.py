"""Backdoors with a fixed trigger."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from fljax.attacks import triggers
from fljax.attacks.base import Attack, Attacker
from fljax.attacks.poisoning import Poisoning
from fljax.components import Setup
from fljax.data import Samples
from fljax.data.dataset import as_inputs, stored_inputs
from fljax.inversion import Trigger
from fljax.values import Index, Portion, Real, Share, require

_FAINT = 0.1  # A trigger of value 1 that differs less from what it covers, on average, gets 0.


class _Bars(Attack):
    """The fields that come first in a call of `BadNets`."""

    target: Index = 2
    row: Index = 0  # The trigger's top-left corner.
    col: Index = 0
    value: Real | tuple[Share, ...] | None = None  # Or a colour. None is 1, or 0 on a white ground.


class BadNets(Poisoning, _Bars, name="badnets"):
    """Every attacker trains on the whole pixel trigger (Gu et al., 2017)."""

    def check(self, setup: Setup) -> None:
        super().check(setup)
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
        super().check_test_set(test)
        places = triggers.places(test.inputs.shape[1:], self.row, self.col)
        covered = triggers.covered(test.inputs, places)
        changed = np.mean(np.abs(covered - self._value).max(axis=(1, 2)) > 1 / 255)
        require(
            changed >= 0.1,
            f"The trigger changes only {100 * changed:.1f} % of the test inputs, which already "
            f"have the value {self._value} there. Set the attack's value, row or col.",
        )

    def trigger(
        self, shape: tuple[int, ...], attacker: Attacker | None = None, state: Any = ()
    ) -> Trigger:
        pixels = triggers.places(shape, self.row, self.col)
        chosen = True if attacker is None else self._own_pixels(len(pixels), attacker)
        return triggers.paint(shape, pixels, self._value, chosen)

    @property
    def _value(self) -> Any:
        return 1.0 if self.value is None else self.value

    def _own_pixels(self, count: int, attacker: Attacker) -> Any:
        return True


class DBA(BadNets, name="dba"):
    """Each attacker trains on one part of the trigger; tests use all of it (Xie et al., 2020).

    Four attackers take a bar each. Fewer share the pixels equally; more take the bars in turn.
    """

    def _own_pixels(self, count: int, attacker: Attacker) -> Any:
        parts = min(max(attacker.num_attackers, 1), 4, count)
        return np.arange(count) * parts // count == attacker.rank % parts


class Blended(Poisoning, name="blended"):
    """Blends one fixed pattern into the whole input (Chen et al., 2017)."""

    opacity: Portion = 0.2
    pattern: np.ndarray | None = None  # One input. None is uniform noise.
    noise_seed: Index = 0  # Of that noise.

    def suited_to(self, train: Samples) -> Self:
        if self.pattern is None:
            return self
        (pattern,) = stored_inputs([self.pattern], "blended's pattern values")
        require(
            pattern.shape == train.inputs.shape[1:],
            f"blended's pattern has the shape {pattern.shape}, but the data's inputs have "
            f"{train.inputs.shape[1:]}.",
        )
        return dataclasses.replace(self, pattern=pattern)

    def trigger(
        self, shape: tuple[int, ...], attacker: Attacker | None = None, state: Any = ()
    ) -> Trigger:
        noise = np.random.default_rng(self.noise_seed).random(shape, np.float32)
        pattern = as_inputs(jnp.asarray(noise if self.pattern is None else self.pattern))
        return Trigger(jnp.full((*shape[:-1], 1), self.opacity), pattern)
