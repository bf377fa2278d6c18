"""The models of the papers. Inputs are `[batch, ...]` in [0, 1]; outputs are logits."""

import math

import flax.linen as nn
import jax

from fljax.kernels.convolution import conv_relu_pool
from fljax.kernels.layout import batch_last, swap_leading
from fljax.values import require


def _uniform(fan_in: int) -> nn.initializers.Initializer:
    """U(±1/√fan_in), which the papers use for weights and biases alike."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=float: jax.random.uniform(key, shape, dtype, -bound, bound)


def _dense(x: jax.Array, features: int) -> jax.Array:
    init = _uniform(x.shape[-1])
    return nn.Dense(features, kernel_init=init, bias_init=init)(x)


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


class CNN(nn.Module):
    """The network of DBA and FLIP: 5×5 convolutions of 20 and 50 channels, then 500 units."""

    num_classes: int = 10

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        require(
            images.ndim == 4 and min(images.shape[1:3]) >= 16,
            f"cnn needs images of at least 16×16, not inputs of shape {images.shape[1:]}. "
            "Try --model=logistic.",
        )
        x = ConvPool(20)(batch_last(images))
        x = ConvPool(50)(x)
        # Channel-major, so that the dense layer's weights mean what PyTorch's do.
        x = swap_leading(x.reshape(-1, *x.shape[2:])).reshape(-1, len(images)).T
        return _dense(nn.relu(_dense(x, 500)), self.num_classes)


class Logistic(nn.Module):
    """Softmax regression on the flattened input."""

    num_classes: int = 10

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _dense(inputs.reshape(len(inputs), -1), self.num_classes)


MODELS: dict[str, type[nn.Module]] = {"cnn": CNN, "logistic": Logistic}
