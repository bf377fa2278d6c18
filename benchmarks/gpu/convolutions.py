"""Each way to write a convolution, as local training uses it: with gradients, in a loop."""

import functools
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fljax.kernels import convolution, general_conv
from fljax.kernels.windows import Windows

_STEPS = 5
_TF32_ERROR = 0.05  # Of a gradient's length, with room for windows whose maximum changes.


def _pooled_by_lax(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return nn.max_pool(nn.relu(_by_lax(x, kernel, "VALID")), (2, 2), (2, 2))


def _pooled_by(form: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> jax.Array:
    return form(jnp.moveaxis(x, 0, -1), kernel, jnp.zeros(kernel.shape[-1]))


def _by_lax(x: jax.Array, kernel: jax.Array, padding: str = "SAME") -> jax.Array:
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layouts)


def _by_products(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return general_conv.conv(x, kernel, Windows.plain(x.shape[1:3], (3, 3), (1, 1), ((1, 1),) * 2))


_POOLED = {
    "lax.conv": _pooled_by_lax,
    "patches": functools.partial(_pooled_by, convolution.through_patches),
    "Fourier": functools.partial(_pooled_by, convolution.through_fourier),
}
_PLAIN = {"lax.conv": _by_lax, "Winograd": _by_products}
# The map's side, the kernel's shape, the clients at once, and the forms.
_LAYERS: dict[str, Any] = {
    "cnn, first layer": (28, (5, 5, 1, 20), 100, _POOLED),
    "resnet18, 8×8": (8, (3, 3, 128, 128), 10, _PLAIN),
    "cnn, second layer": (12, (5, 5, 20, 50), 100, _POOLED),
    "resnet18, 32×32": (32, (3, 3, 32, 32), 10, _PLAIN),
}


def _train(form: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> Any:
    def step(_: int, values: Any) -> Any:
        grads = jax.grad(lambda v: jnp.square(form(*v)).mean())(values)
        return jax.tree.map(lambda value, grad: value - 1e-3 * grad, values, grads)

    return jax.lax.fori_loop(0, _STEPS, step, (x, kernel))


def time_all(*, small: bool) -> None:
    print("\nConvolutions: milliseconds for a step of all clients, forward and both gradients.")
    rng = np.random.default_rng(0)
    for name, (side, shape, clients, forms) in list(_LAYERS.items())[: 2 if small else None]:
        clients, batch = (2, 4) if small else (clients, 64)
        x = jnp.asarray(rng.random((clients, batch, side, side, shape[2]), np.float32))
        kernels = jnp.asarray(rng.normal(0, 0.05, (clients, *shape)), jnp.float32)
        timings, moves = [], []
        for label, form in forms.items():
            program = jax.jit(jax.vmap(functools.partial(_train, form)))
            moves.append(np.asarray(program(x, kernels)[1] - kernels))
            started = time.perf_counter()
            jax.block_until_ready(program(x, kernels))
            timings.append(f"{label} {1000 * (time.perf_counter() - started) / _STEPS:.2f}")
            error = np.linalg.norm(moves[-1] - moves[0]) / np.linalg.norm(moves[0])
            assert error < _TF32_ERROR, f"{label} is {error:.1e} away from lax.conv."
        print(f"  {name}, {clients} × {batch} images: {', '.join(timings)}", flush=True)
