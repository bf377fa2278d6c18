"""Pictures of a run's triggers, kept so that reports need no simulation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks import Attack
from fljax.data import Samples
from fljax.defenses import Defense
from fljax.engine.plan import Plan
from fljax.engine.state import State

GREY = 0.5  # Triggers are shown on it, so that dark pixels show too.


def pictures(plan: Plan, state: State) -> dict[str, np.ndarray]:
    """`planted` and `target` if there is a trigger; `inverted`, `targets` and `sizes` likewise."""
    shape = plan.model.input_shape
    if len(shape) != 3:
        return {}
    states = (state.attack, state.defense, state.clients)
    arrays = jax.device_get(_draw(shape, plan.model.num_classes, plan.attack, plan.defense, states))
    if np.all(arrays.get("planted") == GREY):  # The attack only changes labels.
        del arrays["planted"], arrays["target"]
    return arrays


@functools.partial(jax.jit, static_argnames=("shape", "classes"))
def _draw(
    shape: tuple[int, ...], classes: int, attack: Attack, defense: Defense, states: Any
) -> dict[str, Any]:
    grey = jnp.full((1, *shape), GREY)
    arrays: dict[str, Any] = {}
    labels = jnp.arange(classes)
    if triggered := attack.test_inputs(states[0], Samples(grey.repeat(classes, axis=0), labels)):
        source = jnp.argmax(triggered.labels != labels)
        arrays |= {"planted": triggered.inputs[source], "target": triggered.labels[source]}
    if found := defense.inverted(*states[1:]):
        stamped = found.trigger.stamp(grey)
        arrays |= {"inverted": stamped, "targets": found.targets, "sizes": found.size}
    return arrays
