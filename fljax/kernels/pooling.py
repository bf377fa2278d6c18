"""2×2 max-pooling with its bias and ReLU, and a backward pass that needs one byte a window."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fljax.kernels.layout import on_cpu, unfused

_NO_WINNER = 4


@jax.custom_vjp
def pool_bias_relu(windows: jax.Array, bias: jax.Array) -> jax.Array:
    """Takes each window's maximum, adds the bias and applies ReLU.

    That equals bias, ReLU and then pooling, on a quarter of the values. Among equal values the
    first gets the gradient, as in PyTorch.

    Args:
        windows: `[rows, 2, columns, 2, channels, n]`.
        bias: `[channels]`.
    Returns:
        `[rows, columns, channels, n]`.
    """
    return _on_corners(_pool, windows, bias)


def _on_corners(
    function: Callable[..., jax.Array], windows: jax.Array, other: jax.Array
) -> jax.Array:
    def run(matrix: jax.Array, other: jax.Array) -> jax.Array:
        whole = matrix.reshape(windows.shape)
        return function([whole[:, row, :, column] for row in (0, 1) for column in (0, 1)], other)

    # An operand with axes of length 1 would be copied on its way into the call.
    return unfused(run, windows.reshape(-1, windows.shape[-1]), other)


def _pool(corners: list[jax.Array], bias: jax.Array) -> jax.Array:
    return jnp.maximum(functools.reduce(jnp.maximum, corners) + bias[:, None], 0)


def _winner(corners: list[jax.Array], pooled: jax.Array) -> jax.Array:
    a, b, c, d = corners
    upper = jnp.where(a >= b, jnp.int8(0), jnp.int8(1))
    lower = jnp.where(c >= d, jnp.int8(2), jnp.int8(3))
    winner = jnp.where(jnp.maximum(a, b) >= jnp.maximum(c, d), upper, lower)
    return jnp.where(pooled > 0, winner, jnp.int8(_NO_WINNER))


def _spread(winner: jax.Array, grad: jax.Array) -> jax.Array:
    corner = jnp.arange(4, dtype=jnp.int8).reshape(1, 2, 1, 2, 1, 1)
    return jnp.where(winner[:, None, :, None] == corner, grad[:, None, :, None], 0)


def _forward(windows: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    pooled = pool_bias_relu(windows, bias)
    both = pooled, _on_corners(_winner, windows, pooled)
    # Else XLA finds the winners in the backward pass, and reads the windows once more.
    return both if on_cpu() else jax.lax.optimization_barrier(both)


def _backward(winner: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    bias_grad = jnp.where(winner == _NO_WINNER, 0, grad).sum(3).sum((0, 1))
    return unfused(_spread, winner, grad), bias_grad


pool_bias_relu.defvjp(_forward, _backward)
