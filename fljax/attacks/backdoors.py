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
from fljax.values import Count, Index, Portion, Real, require

_FAINT = 0.1  # Of the data's range. A trigger that changes less, on average, gets the lowest value.


class _Bars(Attack):
    """The fields that come first in a call of `BadNets`."""

    target: Index = 2
    row: Index = 0  # The trigger's top-left corner.
    col: Index = 0
    # One number, or one for each channel or feature. None is the highest that the data has there,
    # or the lowest on a white ground.
    value: Real | tuple[Real, ...] | None = None


class BadNets(Poisoning, _Bars, name="badnets"):
    """Every attacker trains on the whole pixel trigger (Gu et al., 2017)."""

    def check(self, setup: Setup) -> None:
        super().check(setup)
        places = triggers.places(setup.input_shape, self.row, self.col)
        values, is_image = np.array(self._value), len(setup.input_shape) == 3
        require(
            values.shape in ((), setup.input_shape[2:] if is_image else (len(places),)),
            f"The attack's value={self.value} does not suit inputs of shape {setup.input_shape}. "
            "Give one number, or one for each channel of an image or feature of the trigger.",
        )
        require(
            not is_image or 0 <= values.min() <= values.max() <= 1,
            f"The attack's value must be a number from 0 to 1 on images, not {self.value}.",
        )

    def suited_to(self, train: Samples) -> Self:
        if self.value is not None:
            return self
        places = triggers.places(train.inputs.shape[1:], self.row, self.col)
        low, high = triggers.extremes(train.inputs, places)
        contrast = (high - triggers.covered(train.inputs, places)) / (high - low)
        values = (high if contrast.mean() >= _FAINT else low).tolist()
        return dataclasses.replace(self, value=tuple(values) if np.ptp(values) else values[0])

    def check_test_set(self, test: Samples) -> None:
        super().check_test_set(test)
        places = triggers.places(test.inputs.shape[1:], self.row, self.col)
        low, high = triggers.extremes(test.inputs, places)
        contrast = np.abs(triggers.covered(test.inputs, places) - self._value) / (high - low)
        changed = np.mean(contrast.reshape(len(contrast), -1).max(axis=1) > 1 / 255)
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
    """Each attacker trains on one part of the trigger; tests use all of it (Xie et al., 2020)."""

    # Attackers take them in turn. None is one for each attacker; four parts are the four bars.
    parts: Count | None = None

    def for_attackers(self, count: int) -> Self:
        require(
            not 0 < count < (self.parts or 0),
            f"With {count} attackers, nobody would plant some of dba's parts={self.parts}. Lower "
            "parts, or raise attackers.",
        )
        return dataclasses.replace(self, parts=self.parts or max(count, 1))

    def check(self, setup: Setup) -> None:
        super().check(setup)
        count = len(triggers.places(setup.input_shape, self.row, self.col))
        require(
            (self.parts or 1) <= count,
            f"dba cannot cut a trigger of {count} pixels or features into {self.parts} parts. "
            f"Write dba(parts={min(count, 4)}), and the attackers take the parts in turn.",
        )

    def _own_pixels(self, count: int, attacker: Attacker) -> Any:
        parts = self.parts or max(attacker.num_attackers, 1)
        return np.arange(count) * parts // count == attacker.rank % parts


class Blended(Poisoning, name="blended"):
    """Blends one fixed pattern into the whole input (Chen et al., 2017)."""

    opacity: Portion = 0.2
    pattern: np.ndarray | None = None  # One input. None is uniform noise.
    noise_seed: Index = 0  # Of that noise.
    noise_range: tuple[Real, ...] | None = None  # Its lowest and highest value; None is the data's.

    def suited_to(self, train: Samples) -> Self:
        if self.pattern is None:
            ends = self.noise_range or triggers.value_range(train.inputs)
            require(len(ends) == 2, "blended's noise_range is its lowest and its highest value.")
            return dataclasses.replace(self, noise_range=ends)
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
        low, high = self.noise_range or (0, 1)
        draws = np.random.default_rng(self.noise_seed).random(shape, np.float32)
        noise = low + (high - low) * draws
        pattern = as_inputs(jnp.asarray(noise if self.pattern is None else self.pattern))
        return Trigger(jnp.full((*shape[:-1], 1), self.opacity), pattern)
