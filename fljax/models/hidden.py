"""Reading and overwriting a model's hidden layers, before their activation."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fljax.kernels.rewrite import with_fast_kernels
from fljax.models.adapter import Model, Weights
from fljax.models.layers import ConvPool, Hidden

# Gets a layer's number and its output `[batch, ..., channels]`, and returns what goes on instead.
Visit = Callable[[int, jax.Array], jax.Array]


def logits_through(model: Model, weights: Weights, inputs: jax.Array, visit: Visit) -> jax.Array:
    """Runs the model in inference mode, passing each hidden layer through `visit`.

    Those are the values that the model marks with `Hidden`. If it marks none, they are the outputs
    of its convolutions and dense layers, except the last.
    """
    return with_fast_kernels(lambda: _run(model, weights, inputs, visit))


def _run(model: Model, weights: Weights, inputs: jax.Array, visit: Visit) -> jax.Array:
    marked, count = _layers(model)
    numbers = iter(range(count))

    def through(x: jax.Array) -> jax.Array:
        number = next(numbers, None)
        return x if number is None else visit(number, x)

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if not _is_layer(context, marked):
            return method(*args, **kwargs)
        if isinstance(context.module, ConvPool):
            return method(*args, **kwargs, before_relu=through)
        return through(method(*args, **kwargs))

    with nn.intercept_methods(intercept):
        return model.plain_logits(weights, inputs)


def activations(model: Model, weights: Weights, inputs: jax.Array) -> tuple[jax.Array, list[Any]]:
    """The logits, and each hidden layer as `[batch, positions, channels]`."""
    seen = []

    def note(number: int, x: jax.Array) -> jax.Array:
        seen.append(x.reshape(len(x), -1, x.shape[-1]))
        return x

    return with_fast_kernels(lambda: (_run(model, weights, inputs, note), seen))


def _is_layer(context: Any, marked: bool) -> bool:
    kinds = Hidden if marked else (nn.Conv, nn.Dense, ConvPool)
    return context.method_name == "__call__" and isinstance(context.module, kinds)


@functools.lru_cache(maxsize=16)
def _layers(model: Model) -> tuple[bool, int]:
    """Whether the model marks its hidden layers, and their number."""
    calls = []

    def note(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        calls.append(context)
        return method(*args, **kwargs)

    with nn.intercept_methods(note):
        jax.eval_shape(model.plain_logits, model.shapes, jnp.zeros((2, *model.input_shape)))
    marked = any(isinstance(context.module, Hidden) for context in calls)
    return marked, sum(_is_layer(context, marked) for context in calls) - (not marked)
