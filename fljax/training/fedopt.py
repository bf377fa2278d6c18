"""The adaptive server optimisers of Reddi et al., 2021. Unlike optax's, they correct no bias."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax


def fedadam(
    learning_rate: Any, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3
) -> optax.GradientTransformation:
    """FedAdam."""
    return _adaptive(learning_rate, b1, tau, lambda v, g: b2 * v + (1 - b2) * g**2)


def fedyogi(
    learning_rate: Any, b1: float = 0.9, b2: float = 0.99, tau: float = 1e-3
) -> optax.GradientTransformation:
    """FedYogi."""
    return _adaptive(learning_rate, b1, tau, lambda v, g: v - (1 - b2) * g**2 * jnp.sign(v - g**2))


def _adaptive(
    rate: Any, b1: float, tau: float, second_moment: Callable[..., Any]
) -> optax.GradientTransformation:
    def init(params: Any) -> Any:
        return optax.tree.zeros_like(params), optax.tree.full_like(params, tau**2)

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        first = optax.tree.update_moment(updates, state[0], b1, 1)
        second = jax.tree.map(second_moment, state[1], updates)
        step = jax.tree.map(lambda m, v: -rate * m / (jnp.sqrt(v) + tau), first, second)
        return step, (first, second)

    return optax.GradientTransformation(init, update)
