"""Pictures of a run's triggers, kept so that reports need no simulation."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.attacks import Attack
from fljax.data import Samples, as_inputs
from fljax.defenses import Defense
from fljax.engine.plan import Plan
from fljax.engine.state import State
from fljax.kernels.rows import take
from fljax.models import Model
from fljax.runtime import stored_programs

GREY = 0.5  # Triggers are shown on it, so that dark pixels show too.
_ROUNDING = 1e-5


def pictures(plan: Plan, state: State, example: np.ndarray) -> dict[str, np.ndarray]:
    """`planted` and `target` if there is a trigger; `inverted`, `targets` and `sizes` likewise.

    Args:
        example: One stored input, for a trigger that does not show on grey, such as a warp.
    """
    if example.ndim != 3:
        return {}
    backdoors, states = plan.attack.backdoors(state.attack), (state.defense, state.clients)
    drawn = stored_programs.call(_draw, plan.model, example, backdoors, plan.defense, states)
    arrays, planted = jax.device_get(drawn)
    shown = (picture for picture in planted if picture.pop("change") > _ROUNDING)
    return arrays | next(shown, {})  # An attack may change only labels.


@functools.partial(jax.jit, static_argnames="model")
def _draw(
    model: Model, example: Any, backdoors: list[tuple[Attack, Any]], defense: Defense, states: Any
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    classes = model.num_classes
    grey, labels = jnp.full((1, *example.shape), GREY), jnp.arange(classes)
    arrays, planted = {}, []
    for (attack, state), ground in itertools.product(backdoors, (grey, as_inputs(example)[None])):
        if triggered := attack.test_inputs(state, Samples(ground.repeat(classes, axis=0), labels)):
            image, target = take(triggered, jnp.argmax(triggered.labels != labels))
            change = jnp.abs(image - ground).max()
            planted.append({"planted": image, "target": target, "change": change})
    if found := defense.inverted(*states):
        stamped = found.trigger.stamp(grey)
        arrays = {"inverted": stamped, "targets": found.targets, "sizes": found.size}
    return arrays, planted
