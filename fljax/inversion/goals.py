"""Universal, asymmetric and symmetric inversion, as goals for one inverter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Goals(NamedTuple):
    """For each trigger, the images of a pool that it must send to its target."""

    members: jax.Array  # [triggers, images], boolean. A trigger with none fails, at no cost.
    targets: jax.Array  # [triggers].
    summed: jax.Array  # [triggers]; whether the loss is the sum over images, not the mean.


def universal(labels: jax.Array, targets: jax.Array) -> Goals:
    """One trigger for each target, from all other classes. Negative labels are padding."""
    members = (labels >= 0) & (labels != targets[:, None])
    return Goals(members, targets, jnp.zeros(len(targets), bool))


def asymmetric(labels: jax.Array, source: Any, target: Any) -> Goals:
    """One trigger, from class `source` to class `target`."""
    return Goals((labels == source)[None], jnp.array([target]), jnp.zeros(1, bool))


def symmetric(labels: jax.Array, first: Any, second: Any) -> Goals:
    """Two independent triggers: from `first` to `second`, and back.

    Their losses are sums, as in MOTH and FLIP. If only one of the classes is among the labels,
    this is the asymmetric inversion from that class.
    """
    members = labels == jnp.array([[first], [second]])
    return Goals(members, jnp.array([second, first]), jnp.full(2, members.any(axis=1).all()))
