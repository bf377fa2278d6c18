"""Gives any linen module one calling convention."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from fljax import components, spelling
from fljax.kernels.rewrite import with_fast_kernels
from fljax.models.builtin import MODELS, default_model
from fljax.models.layers import train_batch_norm
from fljax.values import SettingError, conform, require

Params = Any

# The usual names of the argument that selects the mode, and its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class Weights(NamedTuple):
    """Trained parameters, and the other linen collections, such as BatchNorm statistics."""

    params: Params
    buffers: Any


@dataclasses.dataclass(frozen=True)
class Model:
    """A linen module that maps `[batch, *input_shape]` to logits `[batch, num_classes]`."""

    module: nn.Module
    input_shape: tuple[int, ...]
    num_classes: int
    precision: str = "float32"  # Of its arithmetic. Weights, buffers and logits stay in float32.

    @classmethod
    def resolve(
        cls, value: Any, input_shape: tuple[int, ...], num_classes: int, precision: str = "float32"
    ) -> Self:
        """Builds the model from a spelling, a linen class or module, or None for the default."""
        value = default_model(input_shape) if value is None else value
        require(
            value is not None,
            f"There is no default model for inputs of shape {input_shape}. "
            f"Set the model to {', '.join(MODELS)}, or to a linen module.",
        )
        return cls._checked(cls(_module(value, num_classes), input_shape, num_classes, precision))

    @staticmethod
    @functools.lru_cache(maxsize=16)  # The cells of a sweep would each trace it three times.
    def _checked(model: Any) -> Any:
        name, input_shape = type(model.module).__name__, model.input_shape
        num_classes = model.num_classes
        try:
            logits = jax.eval_shape(model.logits, model.shapes, model._example())
        except SettingError:
            raise
        except Exception as error:  # The user's module can raise anything.
            raise SettingError(
                f"The model {name} fails on inputs of shape {input_shape}: {error!r}"
            ) from error
        require(
            getattr(logits, "shape", None) == (2, num_classes),
            f"The data have {num_classes} classes, so the model {name} must give logits of shape "
            f"{(2, num_classes)} for two inputs. It gives {jax.tree.map(jnp.shape, logits)}.",
        )
        require(jax.tree.leaves(model.shapes.params), f"The model {name} has no parameters.")
        return model

    def spell(self) -> str:
        """The text that `resolve` turns back into this model."""
        arguments = {
            field.name: spelling.write_value(value)
            for field in dataclasses.fields(self.module)
            if field.name not in ("parent", "name")
            # A default such as an activation function has no spelling, and needs none.
            if spelling.is_literal(value := getattr(self.module, field.name))
            or value is not field.default
        }
        return spelling.write(components.name_of(type(self.module), MODELS), arguments, self.module)

    @functools.cached_property
    def shapes(self) -> Weights:
        """The weights' shapes and types."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def last_layer(self) -> range | None:
        """Where the weights of the last `nn.Dense` to run lie among the flat parameters."""
        last: list[str] = []

        def note_dense(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.Dense):
                last[:] = *context.module.path, "kernel"
            return method(*args, **kwargs)

        with nn.intercept_methods(note_dense):
            jax.eval_shape(lambda: self.init(jax.random.key(0)))
        start = 0
        for path, leaf in jax.tree.leaves_with_path(self.shapes.params):
            if path == tuple(map(jax.tree_util.DictKey, last)):
                return range(start, start + leaf.size)
            start += leaf.size
        return None

    def init(self, key: jax.Array) -> Weights:
        """Draws initial weights."""
        variables = dict(self.module.init(key, self._example(), **self._mode(training=False)))
        return Weights(variables.pop("params", {}), variables)

    def logits(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Runs the model in inference mode."""
        return with_fast_kernels(lambda: self.plain_logits(weights, inputs))

    def plain_logits(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """`logits` as the module has them, for a caller that applies the fast kernels itself."""
        return self._apply(weights, inputs, **self._mode(training=False))

    def training_logits(
        self, key: jax.Array, weights: Weights, inputs: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Returns logits and new buffers. BatchNorm ignores the rows where `mask` is false."""
        options = {"rngs": {"dropout": key}, "mutable": list(weights.buffers)}
        options |= self._mode(training=True)
        with nn.intercept_methods(functools.partial(train_batch_norm, mask)):
            return with_fast_kernels(lambda: self._apply(weights, inputs, **options))

    def _apply(self, weights: Weights, inputs: jax.Array, **options: Any) -> Any:
        if self.precision == "float32":
            return self.module.apply(
                {"params": weights.params, **weights.buffers}, inputs, **options
            )
        # Linen's layers compute in the type of what they are given.
        params, inputs = jax.tree.map(lambda x: x.astype(self.precision), (weights.params, inputs))
        outputs = self.module.apply({"params": params, **weights.buffers}, inputs, **options)
        return jax.tree.map(
            lambda x: x.astype(jnp.float32) if x.dtype == self.precision else x, outputs
        )

    def _mode(self, *, training: bool) -> dict[str, Any]:
        accepted = inspect.signature(self.module.__call__).parameters
        return {name: on == training for name, on in _MODE_ARGUMENTS.items() if name in accepted}

    def _example(self) -> Any:
        return jnp.zeros((2, *self.input_shape))


def clamp_variances(buffers: Any) -> Any:
    """Scaled or mixed updates can push a running variance below 0, which would give NaN."""

    def clamp(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        return jnp.maximum(leaf, 0) if path[-1] == jax.tree_util.DictKey("var") else leaf

    return jax.tree.map_with_path(clamp, buffers)


def _module(value: Any, num_classes: int) -> nn.Module:
    call = spelling.Call("model")
    if isinstance(value, str):
        call = spelling.parse(value, "model")
        value = spelling.find(call.name, MODELS, "model")
    if isinstance(value, type) and issubclass(value, nn.Module):
        parameters, arguments = inspect.signature(value).parameters, {}
        if "num_classes" in parameters:
            arguments["num_classes"] = num_classes
        for name, given in components.bind(value, call).items():
            label = f"{call.name}: {name}"
            arguments[name] = conform(
                spelling.plain(given, label), parameters[name].annotation, label
            )
        value = components.construct(value, arguments)
    require(isinstance(value, nn.Module), f"The model must be a name or a linen module: {value!r}.")
    return value
