"""The layers of the built-in models, which start and normalise as PyTorch's do."""

import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from fljax.kernels.convolution import conv_relu_pool

Norm = Literal["batch", "group"]
_GROUPS = 2  # As in Hsieh et al., 2020, who proposed GroupNorm for skewed clients.


def _uniform(fan_in: int) -> nn.initializers.Initializer:
    """U(±1/√fan_in), which the papers use for weights and biases alike."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=float: jax.random.uniform(key, shape, dtype, -bound, bound)


def dense(x: jax.Array, features: int) -> jax.Array:
    init = _uniform(x.shape[-1])
    return nn.Dense(features, kernel_init=init, bias_init=init)(x)


def conv(x: jax.Array, features: int, size: int = 3, stride: int = 1, *, bias: bool) -> jax.Array:
    """Padded alike on all sides, which linen's "SAME" is not at stride 2."""
    init = _uniform(size * size * x.shape[-1])
    options: dict[str, Any] = {"use_bias": bias, "kernel_init": init, "bias_init": init}
    return nn.Conv(features, (size, size), stride, size // 2, **options)(x)


def normalize(x: jax.Array, kind: Norm, train: bool) -> jax.Array:
    if kind == "group":
        return nn.GroupNorm(_GROUPS, epsilon=1e-5)(x)
    return BatchNorm(use_running_average=not train, momentum=0.9)(x)


class BatchNorm(nn.BatchNorm):
    """Over the last axis. Unlike linen's, its running variance is the unbiased one."""

    @nn.compact
    def __call__(self, x: jax.Array, *_: Any, mask: jax.Array | None = None) -> jax.Array:
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        centre, spread = mean.value, variance.value
        if not self.use_running_average:
            rows = x.reshape(-1, *shape)
            real = jnp.broadcast_to(True if mask is None else mask, (*x.shape[:-1], 1)).ravel()
            count = real.sum()
            centre = real / count @ rows
            spread = real / count @ jnp.square(rows - centre)
            unbiased = spread * count / jnp.maximum(count - 1, 1)
            mean.value = self.momentum * mean.value + (1 - self.momentum) * centre
            variance.value = self.momentum * variance.value + (1 - self.momentum) * unbiased
        factor = scale * jax.lax.rsqrt(spread + self.epsilon)
        return x * factor + (bias - centre * factor)


class ConvPool(nn.Module):
    """Unpadded convolution, ReLU and 2×2 max-pooling on `[height, width, channels, batch]`."""

    features: int
    size: int = 5

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[2], self.features)
        init = _uniform(math.prod(shape[:3]))
        kernel, bias = self.param("kernel", init, shape), self.param("bias", init, shape[3:])
        return conv_relu_pool(x, kernel, bias)
