"""Runs a module of `flax.linen`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from fljax import components, spelling
from fljax.models.adapter import (
    Adapter,
    Kind,
    Layer,
    Training,
    Watch,
    Weights,
    first_argument,
    mode_values,
)
from fljax.models.builtin import MODELS
from fljax.models.layers import ConvPool, Hidden, train_batch_norm

_KINDS: dict[Kind, tuple[type, ...]] = {
    "conv": (nn.Conv, ConvPool),
    "dense": (nn.Dense,),
    "norm": (nn.BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.InstanceNorm),
    "embedding": (nn.Embed,),
    "hidden": (Hidden,),
}


class Linen(Adapter):
    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = module, type(module).__name__

    def init(self, key: jax.Array, inputs: jax.Array) -> Weights:
        module, mode = self._in_mode(training=False)
        variables = dict(module.init(key, inputs, **mode))
        # What `sow` collects is a tuple that grows with each call, and no part of the model.
        buffers = {k: v for k, v in variables.items() if k != "params" and not _is_sown(v)}
        return Weights(variables.get("params", {}), buffers)

    def apply(
        self, weights: Weights, inputs: jax.Array, training: Training | None, watch: Watch | None
    ) -> tuple[Any, Any]:
        module, mode = self._in_mode(training=training is not None)
        variables = {"params": weights.params, **weights.buffers}
        watching = nn.intercept_methods(functools.partial(_show, watch)) if watch else None
        with watching or contextlib.nullcontext():
            if training is None:
                return module.apply(variables, inputs, **mode), weights.buffers
            # Linen takes a stream of any other name from "params".
            rngs = {"dropout": training.key, "params": jax.random.fold_in(training.key, 1)}
            with nn.intercept_methods(functools.partial(train_batch_norm, training.mask)):
                mutable = list(weights.buffers)
                return module.apply(variables, inputs, **mode, rngs=rngs, mutable=mutable)

    def spell(self) -> str:
        arguments = {
            field.name: spelling.write_value(value)
            for field in dataclasses.fields(self.module)
            if field.name not in ("parent", "name")
            # A default such as an activation function has no spelling, and needs none.
            if spelling.is_literal(value := _tupled(getattr(self.module, field.name)))
            or value is not field.default
        }
        return spelling.write(components.name_of(type(self.module), MODELS), arguments, self.module)

    def _in_mode(self, *, training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """The module with its fields set for this mode, and the arguments of a call."""
        accepted = inspect.signature(self.module.__call__).parameters
        fields = {field.name for field in dataclasses.fields(self.module)} - accepted.keys()
        changes = mode_values(fields, training=training)
        module = self.module.clone(**changes) if changes else self.module
        return module, mode_values(accepted, training=training)


def _show(watch: Watch, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, change = context.module, None
    for kind, classes in _KINDS.items():
        if isinstance(layer, classes) and context.method_name == "__call__":
            change = watch(Layer(kind, "/".join(context.module.path), first_argument(args, kwargs)))
    if change and isinstance(layer, ConvPool):
        return method(*args, **kwargs, before_relu=change)
    output = method(*args, **kwargs)
    return change(output) if change else output


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _is_sown(collection: Any) -> bool:
    leaves = jax.tree.leaves(collection, is_leaf=lambda x: type(x) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)
