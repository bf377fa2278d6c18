"""Reading and overwriting a model's hidden layers, before their activation."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fljax.kernels.rewrite import with_fast_kernels
from fljax.models.adapter import Layer, Weights
from fljax.models.model import Model

# Gets a layer's number and its output `[batch, ..., channels]`, and returns what goes on instead.
Visit = Callable[[int, jax.Array], jax.Array]


def logits_through(model: Model, weights: Weights, inputs: jax.Array, visit: Visit) -> jax.Array:
    """Runs the model in inference mode, passing each hidden layer through `visit`.

    Those are the values that the model marks with `Hidden`. If it marks none, they are the outputs
    of its convolutions and dense layers, except the last.
    """
    return with_fast_kernels(lambda: _run(model, weights, inputs, visit))


def _run(model: Model, weights: Weights, inputs: jax.Array, visit: Visit) -> jax.Array:
    marked = any(layer.kind == "hidden" for layer in model.layers)
    kinds = ("hidden",) if marked else ("conv", "dense")
    numbers = iter(range(sum(layer.kind in kinds for layer in model.layers) - (not marked)))

    def watch(layer: Layer) -> Any:
        number = next(numbers, None) if layer.kind in kinds else None
        return None if number is None else functools.partial(visit, number)

    return model.plain_logits(weights, inputs, watch)


def activations(model: Model, weights: Weights, inputs: jax.Array) -> tuple[jax.Array, list[Any]]:
    """The logits, and each hidden layer as `[batch, positions, channels]`."""
    seen = []

    def note(number: int, x: jax.Array) -> jax.Array:
        seen.append(x.reshape(len(x), -1, x.shape[-1]))
        return x

    return with_fast_kernels(lambda: (_run(model, weights, inputs, note), seen))
