"""Moving data without letting XLA fuse the move into a slow loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

# Under `for_any_device(True)`, a program is traced in the same way on every machine.
for_any_device = jax.make_user_context(False)


def on_cpu() -> bool:
    """Whether programs run on a CPU, where small blocks that stay in the cache win."""
    return not for_any_device.value and jax.default_backend() == "cpu"


def unfused[R](function: Callable[..., R], *arrays: Any) -> R:
    """Runs `function` as a loop of its own. Keep it out of what is differentiated.

    On a CPU, XLA fuses the reshape before a matrix product into the loop that feeds it. The
    index arithmetic then stops vectorisation, which makes that loop several times slower.
    `lax.optimization_barrier` does not prevent this on jax 0.10.
    """
    if not on_cpu():
        return function(*arrays)
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _unfused_linear(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    like = jax.typeof(x)

    @jax.custom_vjp
    def move(x: jax.Array) -> jax.Array:
        return unfused(function, x)

    def move_back(grad: jax.Array) -> jax.Array:
        # Traced only now: the forward pass's trace may have ended, and its constants with it.
        return jax.linear_transpose(function, like)(grad)[0]

    move.defvjp(lambda x: (move(x), None), lambda _, grad: (unfused(move_back, grad),))
    return move(x)


def take_rows(x: jax.Array, rows: np.ndarray) -> jax.Array:
    """`x[rows]` for constant indices that are in range."""
    return _unfused_linear(functools.partial(_take, rows=rows), x)


@jax.custom_vjp
def swap_leading(x: jax.Array) -> jax.Array:
    """`[a, b, n]` to `[b, a, n]`, as a gather, which XLA cannot defer into the next loop."""
    if not on_cpu():
        return x.swapaxes(0, 1)
    a, b, n = x.shape
    order = np.arange(a * b).reshape(a, b).T.ravel()
    return unfused(functools.partial(_take, rows=order), x.reshape(a * b, n)).reshape(b, a, n)


swap_leading.defvjp(lambda x: (swap_leading(x), None), lambda _, grad: (swap_leading(grad),))


def batch_last(x: jax.Array) -> jax.Array:
    """`[batch, ...]` to `[..., batch]`."""
    return _unfused_linear(jnp.transpose, x.reshape(len(x), -1)).reshape(*x.shape[1:], len(x))
