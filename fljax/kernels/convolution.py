"""Convolution, ReLU and pooling as matrix products.

The gradients of `lax.conv` are many times slower inside a compiled loop on a CPU than outside it,
and local training is such a loop. On a GPU only a measurement can tell which is faster.
"""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels import fourier, lanes
from fljax.kernels.layout import on_cpu, swap_leading, take_rows
from fljax.kernels.pooling import pool_bias_relu


def conv_relu_pool(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Unpadded convolution, bias, ReLU and 2×2 max-pooling, in the form that needs less work.

    Args:
        x: `[height, width, in, batch]`.
        kernel: `[rows, columns, in, out]`, as in linen.
        bias: `[out]`.
    Returns:
        `[(height − rows + 1) // 2, (width − columns + 1) // 2, out, batch]`.
    """
    chex.assert_shape(kernel, (None, None, x.shape[2], len(bias)))
    if not on_cpu():  # Its products round to TF32, which the Fourier form would magnify.
        return (through_patches if lanes.by_products() else through_library)(x, kernel, bias)
    rows, columns, inputs, outputs = kernel.shape
    by_patches = 4 * math.prod(_pooled(x, kernel)) * (rows + 1) * (columns + 1) * inputs * outputs
    if by_patches <= fourier.multiply_adds(x.shape[:2], kernel.shape):
        return through_patches(x, kernel, bias)
    return through_fourier(x, kernel, bias)


def _pooled(x: jax.Array, kernel: jax.Array) -> tuple[int, int]:
    return (x.shape[0] - kernel.shape[0] + 1) // 2, (x.shape[1] - kernel.shape[1] + 1) // 2


def through_library(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`conv_relu_pool` by XLA's own convolution, which on a GPU is cuDNN's."""
    (height, width), layouts = _pooled(x, kernel), ("HWCN", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layouts)
    windows = y[:, : 2 * height, : 2 * width].reshape(-1, 2, width, 2, len(bias), 1)
    return jnp.moveaxis(pool_bias_relu(windows, bias).reshape(len(y), height, width, -1), 0, -1)


def through_patches(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`conv_relu_pool` for few input channels.

    The four positions of a pooling window are four sets of output channels of one convolution,
    which is a pixel larger and has stride 2. That needs about a third of the patches.
    """
    height, width = _pooled(x, kernel)
    rows, columns, inputs, outputs = kernel.shape
    batch = x.shape[-1]
    row, column, channel, top, left = np.indices((rows + 1, columns + 1, inputs, height, width))
    source = np.ravel_multi_index((2 * top + row, 2 * left + column, channel), x.shape[:3])
    patches = take_rows(x.reshape(-1, batch), source.ravel()).reshape(-1, height * width * batch)
    shifted = [
        jnp.pad(kernel, ((down, 1 - down), (right, 1 - right), (0, 0), (0, 0)))
        for down in (0, 1)
        for right in (0, 1)
    ]
    weights = jnp.moveaxis(jnp.stack(shifted), -1, 1).reshape(4 * outputs, -1)
    pooled = pool_bias_relu((weights @ patches).reshape(1, 2, 1, 2, outputs, -1), bias)
    return swap_leading(pooled.reshape(outputs, -1, batch)).reshape(height, width, outputs, batch)


def through_fourier(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`conv_relu_pool` for many channels on a small map."""
    height, width = _pooled(x, kernel)
    used = x[: 2 * height + kernel.shape[0] - 1, : 2 * width + kernel.shape[1] - 1]
    y = fourier.conv(used, kernel)
    return pool_bias_relu(y.reshape(height, 2, width, 2, *y.shape[2:]), bias)
