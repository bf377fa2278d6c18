"""Slow, obvious versions to test against. They share no arithmetic with fljax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np


def conv(x, kernel):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "VALID", dimension_numbers=layout, precision="highest"
    )


def conv_relu_pool(x, kernel, bias):
    return nn.max_pool(nn.relu(conv(x, kernel) + bias), (2, 2), (2, 2))


def dense(layer, x):
    return x.reshape(len(x), -1) @ layer["kernel"] + layer["bias"]


def logits(params, x):
    if "ConvPool_0" not in params:
        return dense(params["Dense_0"], x)
    for name in ("ConvPool_0", "ConvPool_1"):
        x = conv_relu_pool(x, params[name]["kernel"], params[name]["bias"])
    return dense(params["Dense_1"], nn.relu(dense(params["Dense_0"], x.transpose(0, 3, 1, 2))))


@jax.jit
def gradient(params, x, y):
    return jax.grad(lambda p: -jax.nn.log_softmax(logits(p, x))[jnp.arange(len(y)), y].mean())(
        params
    )


def sgd(params, batches, momentum=0.9, weight_decay=5e-4):
    """PyTorch's SGD over (inputs, labels, learning rate) triples."""
    velocity = jax.tree.map(np.zeros_like, params)
    for x, y, lr in batches:
        velocity = jax.tree.map(
            lambda v, g, w: momentum * v + np.asarray(g) + weight_decay * w,
            velocity,
            gradient(params, x, y),
            params,
        )
        params = jax.tree.map(lambda w, v, lr=lr: w - np.float32(lr) * v, params, velocity)
    return params


def softmax(z):
    exp = np.exp(z - z.max(axis=1, keepdims=True))
    return exp / exp.sum(axis=1, keepdims=True)


def invert(weight, images, target, mask, pattern, *, cost, steps, summed=False, patience=10):
    """The inverter without its noise, in float64, for the linear model `x @ weight`.

    Returns the best size, the best mask, and the final mask and cost.
    """
    kappa = 2 - 1e-7
    free = [np.arctanh((np.float64(z) - 0.5) * kappa) for z in (mask, pattern)]
    first, second = [0, 0], [0, 0]
    best_size, best_mask, up, down = np.inf, np.zeros_like(mask), 0, 0
    for step in range(1, steps + 1):
        m, p = (np.tanh(z) / kappa + 0.5 for z in free)
        z = ((1 - m) * images + m * p).reshape(len(images), -1) @ weight
        error = softmax(z) - np.eye(z.shape[1])[target]
        by_pixel = (error @ weight.T).reshape(images.shape) / (1 if summed else len(images))
        grads = [
            (by_pixel * (p - images)).sum(axis=0).sum(axis=-1, keepdims=True) + cost,
            (by_pixel * m).sum(axis=0),
        ]
        for i in range(2):
            g = grads[i] * (1 - np.tanh(free[i]) ** 2) / kappa
            first[i], second[i] = 0.5 * first[i] + 0.5 * g, 0.9 * second[i] + 0.1 * g**2
            scale = np.sqrt(second[i] / (1 - 0.9**step)) + 1e-8
            free[i] = free[i] - 0.1 * first[i] / (1 - 0.5**step) / scale
        works = np.mean(z.argmax(axis=1) == target) >= 0.9
        if works and m.sum() < best_size:
            best_size, best_mask = m.sum(), m
        up, down = (up + 1, 0) if works else (0, down + 1)
        if up == patience:
            cost, up = cost * 1.5, 0
        if down == patience:
            cost, down = cost / 1.5**1.5, 0
    return best_size, best_mask, np.tanh(free[0]) / kappa + 0.5, cost
