"""Runs any JAX function with fast kernels in place of the operations that are slow on a CPU.

It works on the traced program, as linen's interceptors see modules but not `nn.max_pool`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fljax.kernels import lanes
from fljax.kernels.general_conv import conv
from fljax.kernels.layout import on_cpu
from fljax.kernels.windows import Windows, max_pool, sum_pool

_MOST_POOLED = 64  # Values in a window. A gather for each would compile slowly beyond.
_LEAST_SUMMED = 2**12
_TYPES = (jnp.float32, jnp.bfloat16)


def with_fast_kernels[R](function: Callable[[], R]) -> R:
    """Returns `function()`, to rounding. Loops, branches and `remat` inside it stay as they are."""
    if not (on_cpu() or lanes.by_products()):
        return function()
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(program))


def _evaluate(program: Any, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for step in jaxpr.eqns:
        primitive, operands = step.primitive, read(step.invars)
        with step.ctx.manager:
            if primitive.name == "jit" and not step.ctx.xla_metadata:
                results = _evaluate(step.params["jaxpr"], *operands)
            else:
                results = _fast(step, operands)
                if results is None:
                    results = primitive.bind(*operands, **primitive.get_bind_params(step.params))
                results = results if primitive.multiple_results else [results]
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _fast(step: Any, operands: list[Any]) -> Any:
    """The step's result by a faster way, or None if there is none."""
    avals = [atom.aval for atom in (*step.invars, *step.outvars)]
    if step.primitive.multiple_results or not all(a.size and a.dtype in _TYPES for a in avals):
        return None
    if not on_cpu():
        is_conv = step.primitive.name == "conv_general_dilated"
        return _conv(*operands, **step.params) if is_conv else None
    if all(a.dtype == jnp.float32 for a in avals):
        return _in_float32(step, operands, avals)
    # Winograd's transforms would round too much in bfloat16.
    result = _in_float32(step, [jnp.asarray(x, jnp.float32) for x in operands], avals)
    return None if result is None else result.astype(avals[-1].dtype)


def _in_float32(step: Any, operands: list[Any], avals: list[Any]) -> Any:
    name, params = step.primitive.name, step.params
    if name == "conv_general_dilated":
        return _conv(*operands, **params)
    if name in ("reduce_window_max", "reduce_window_sum"):
        return _pool(max_pool if name.endswith("max") else sum_pool, *operands, **params)
    if name == "reduce_sum" and _is_large(avals[0]):
        return sum_over(operands[0], params["axes"])
    # The gradient of a broadcast is such a sum.
    shape = avals[-1].shape
    if name == "broadcast_in_dim" and _is_large(avals[-1]) and avals[0].ndim:
        new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        return _broadcast(jnp.expand_dims(operands[0], new), shape)
    if name in ("add", "sub", "mul", "div") and _is_large(avals[-1]):
        whole = [x if np.shape(x) in ((), shape) else _broadcast(x, shape) for x in operands]
        return step.primitive.bind(*whole, **params)
    return None


def _is_large(aval: Any) -> bool:
    return aval.ndim > 2 and aval.size >= _LEAST_SUMMED


def sum_over(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """`x.sum(axes)`. On jax 0.10 a product with ones is far faster, but for the last axis."""
    axes = sorted(axes)
    if not axes or axes[-1] == x.ndim - 1:
        leading = [axis for axis in axes if axis != x.ndim - 1]
        return sum_over(x, leading).sum(-1) if leading else x.sum(axes)
    ones = jnp.ones([x.shape[axis] for axis in axes], x.dtype)
    return jnp.tensordot(ones, x, (list(range(len(axes))), axes))


def _broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    given = x.shape
    axes = [axis for axis, size in enumerate(shape) if given[axis] != size]

    @jax.custom_vjp
    def broadcast(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, shape)

    broadcast.defvjp(
        lambda x: (broadcast(x), None), lambda _, g: (sum_over(g, axes).reshape(given),)
    )
    return broadcast(x)


def _conv(x: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any) -> Any:
    if params["batch_group_count"] != 1 or x.ndim < 3:
        return None
    (batch, channels, *space), (outputs, inputs, *taps), result = dimension_numbers
    x, kernel = x.transpose(batch, *space, channels), kernel.transpose(*taps, inputs, outputs)
    geometry = (
        params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    )
    windows = Windows(x.shape[1:-1], kernel.shape[:-2], *geometry)
    y = conv(x, kernel, windows, params["feature_group_count"])
    return y.transpose(np.argsort([result[0], *result[2:], result[1]]))


def _pool(pool: Callable[..., jax.Array], x: jax.Array, **params: Any) -> Any:
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    geometry = [tuple(params[key]) for key in keys]
    untouched = (1, 1, (0, 0), 1, 1)  # The batch and the channels must be.
    if x.ndim < 3 or any((g[0], g[-1]) != (u, u) for g, u in zip(geometry, untouched, strict=True)):
        return None
    if np.prod(geometry[0]) > _MOST_POOLED:
        return None
    return pool(x, Windows(x.shape[1:-1], *(g[1:-1] for g in geometry)))
