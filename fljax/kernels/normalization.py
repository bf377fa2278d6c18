"""Batch normalisation in few passes over its input."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fljax.kernels.layout import on_cpu, unfused


def _column_sums(term: Callable[..., jax.Array], arrays: Any, *constants: jax.Array) -> jax.Array:
    """Sums `term(rows…, constants…)`. Parts are added as they are made, so little is stored."""
    if not on_cpu():
        return term(*arrays, *constants).sum(axis=0)
    count = len(arrays[0])
    size = count // math.gcd(count, 8)

    def fold(*operands: jax.Array) -> jax.Array:
        rows, fixed = operands[: len(arrays)], operands[len(arrays) :]
        parts = [term(*(x[at : at + size] for x in rows), *fixed) for at in range(0, count, size)]
        return sum(parts[1:], parts[0])

    return jnp.ones(size, arrays[0].dtype) @ unfused(fold, *arrays, *constants)


@jax.custom_vjp
def batch_norm(
    x: jax.Array, shares: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalises the columns of `[n, channels]` under the rows' `shares`, which sum to 1.

    Returns:
        The result, and the mean and the biased variance, which have no gradient.
    """
    mean = shares @ x if on_cpu() else (shares[:, None] * x).sum(axis=0)  # A product is TF32.
    variance = _column_sums(lambda x, w, mean: w * jnp.square(x - mean), (x, shares[:, None]), mean)
    return (x - mean) * (scale * jax.lax.rsqrt(variance + epsilon)) + bias, mean, variance


def _forward(
    x: jax.Array, shares: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: Any
) -> Any:
    _, mean, variance = results = batch_norm(x, shares, scale, bias, epsilon)
    return results, (x, shares, scale, mean, jax.lax.rsqrt(variance + epsilon))


def _backward(saved: Any, grads: Any) -> Any:
    (x, shares, scale, mean, inverse), grad = saved, grads[0]
    bias_grad = _column_sums(lambda grad: grad, (grad,))
    scale_grad = inverse * _column_sums(lambda grad, x, mean: grad * (x - mean), (grad, x), mean)
    through_statistics = shares[:, None] * (bias_grad + (x - mean) * (inverse * scale_grad))
    return scale * inverse * (grad - through_statistics), None, scale_grad, bias_grad, None


batch_norm.defvjp(_forward, _backward)
