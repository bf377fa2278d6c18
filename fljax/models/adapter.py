"""Gives any linen module one calling convention."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from fljax import components, fingerprint, spelling
from fljax.fingerprint import Fingerprint
from fljax.kernels.rewrite import with_fast_kernels
from fljax.models import inspection
from fljax.models.builtin import MODELS, default_model
from fljax.models.layers import train_batch_norm
from fljax.values import SettingError, conform, require, suggest

Params = Any

# The usual names of the argument or field that selects the mode, and its value in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "is_train": True,
    "inference": False,
    "deterministic": False,
    "use_running_average": False,
}


class Weights(NamedTuple):
    """Trained parameters, and the other linen collections, such as BatchNorm statistics."""

    params: Params
    buffers: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A linen module that maps `[batch, *input_shape]` to logits `[batch, num_classes]`."""

    module: nn.Module
    input_shape: tuple[int, ...]
    num_classes: int
    precision: str = "float32"  # Of its arithmetic. Weights, buffers and logits stay in float32.
    frozen: frozenset[str] = frozenset()  # The names of the parameters that nobody changes.
    fingerprint: Fingerprint | None = None  # Of a user's module, in whose place it is compared.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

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
        sizes = (input_shape, num_classes, precision)
        model = fingerprint.once(
            (value if isinstance(value, str) else id(value), *sizes),
            lambda: cls(_module(value, num_classes), *sizes).checked(),
        )
        names = inspection.parameter_names(model.shapes.params)
        require(names, f"The model {model._name} has no parameters.")
        return model

    def checked(self) -> Self:
        """Refuses a module that cannot work. A user's gets its fingerprint."""
        try:
            if type(self.module) in MODELS.values():
                return _checked(self)
            self._check_logits()
            model = dataclasses.replace(self, fingerprint=self.traced())
            return dataclasses.replace(model, frozen=_checked(model).frozen)
        except SettingError:
            raise
        except Exception as error:  # The user's module can raise anything.
            raise SettingError(
                f"The model {self._name} fails on inputs of shape {self.input_shape}: {error!r}"
            ) from error

    def traced(self) -> Fingerprint:
        """The fingerprint of what the module computes now, with its gradients."""
        model = dataclasses.replace(self, fingerprint=None)

        def uses(key: jax.Array, weights: Weights, inputs: jax.Array, mask: jax.Array) -> Any:
            def both_modes(params: Params, inputs: jax.Array) -> Any:
                current = weights._replace(params=params)
                trained, buffers = model.training_logits(key, current, inputs, mask)
                return (trained, model.logits(current, inputs)), buffers

            logits, pull_back, buffers = jax.vjp(both_modes, weights.params, inputs, has_aux=True)
            return model.init(key), logits, buffers, pull_back(logits)

        with fingerprint.version(object()):
            shapes, key = model.shapes, jax.eval_shape(jax.random.key, 0)
        return fingerprint.of(uses, key, shapes, self._example(), np.ones(2, bool))

    def freezing(self, patterns: Sequence[str]) -> Self:
        """The model in which the parameters or layers that match these are frozen too."""
        names, frozen = inspection.parameter_names(self.shapes.params), set(self.frozen)
        for pattern in patterns:
            matches = {
                n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, pattern + "/*")
            }
            require(matches, f"frozen={pattern} matches no parameter. {suggest(pattern, names)}")
            frozen |= matches
        require(len(frozen) < len(names), "Every parameter is frozen, so nothing could be trained.")
        return dataclasses.replace(self, frozen=frozenset(frozen)) if patterns else self

    def with_frozen(self, params: Params, kept: Params) -> Params:
        """`params`, with the frozen ones taken from `kept`."""
        if not self.frozen:
            return params
        return jax.tree.map(
            lambda is_frozen, a, b: b if is_frozen else a, self._marks, params, kept
        )

    def without_frozen(self, update: jax.Array) -> jax.Array:
        """A flat update, `[d]`, with 0 for the frozen parameters."""
        if not self.frozen:
            return update
        marks = jax.tree.map(jnp.full_like, self.shapes.params, self._marks)
        return jnp.where(ravel_pytree(marks)[0], 0, update)

    @property
    def revision(self) -> int:
        """As in `Component`. A built-in module can have one as a class attribute."""
        return getattr(self.module, "revision", 1)

    def spell(self) -> str:
        """The text that `resolve` turns back into this model."""
        arguments = {
            field.name: spelling.write_value(value)
            for field in dataclasses.fields(self.module)
            if field.name not in ("parent", "name")
            # A default such as an activation function has no spelling, and needs none.
            if spelling.is_literal(value := _tupled(getattr(self.module, field.name)))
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
        module, mode = self._in_mode(training=False)
        with self._as_it_is_now():
            variables = dict(module.init(key, jnp.zeros_like(self._example()), **mode))
        # What `sow` collects is a tuple that grows with each call, and no part of the model.
        buffers = {k: v for k, v in variables.items() if k != "params" and not _is_sown(v)}
        return Weights(variables.get("params", {}), buffers)

    def logits(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """Runs the model in inference mode."""
        return with_fast_kernels(lambda: self.plain_logits(weights, inputs))

    def plain_logits(self, weights: Weights, inputs: jax.Array) -> jax.Array:
        """`logits` as the module has them, for a caller that applies the fast kernels itself."""
        return self._apply(weights, inputs, training=False)

    def training_logits(
        self, key: jax.Array, weights: Weights, inputs: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Returns logits and new buffers. BatchNorm ignores the rows where `mask` is false."""
        # Linen takes a stream of any other name from "params".
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}
        options: dict[str, Any] = {"training": True, "rngs": rngs, "mutable": list(weights.buffers)}
        with nn.intercept_methods(functools.partial(train_batch_norm, mask)):
            return with_fast_kernels(lambda: self._apply(weights, inputs, **options))

    def _apply(self, weights: Weights, inputs: jax.Array, *, training: bool, **options: Any) -> Any:
        (module, mode), params = self._in_mode(training=training), weights.params
        if self.precision != "float32":  # Linen's layers compute in the type of what they get.
            params, inputs = jax.tree.map(lambda x: x.astype(self.precision), (params, inputs))
        with self._as_it_is_now():
            outputs = module.apply({"params": params, **weights.buffers}, inputs, **mode, **options)
        logits, buffers = outputs if training else (outputs, None)
        logits = jax.tree.map(lambda x: x.astype(jnp.float32), logits)
        return (logits, optax.tree.cast_like(buffers, weights.buffers)) if training else logits

    def _in_mode(self, *, training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """The module with its fields set for this mode, and the arguments of a call."""
        values = {name: on == training for name, on in _MODE_ARGUMENTS.items()}
        accepted = inspect.signature(self.module.__call__).parameters
        arguments = {name: values[name] for name in values if name in accepted}
        fields = {field.name for field in dataclasses.fields(self.module)} - arguments.keys()
        changes: dict[str, Any] = {name: values[name] for name in values if name in fields}
        return self.module.clone(**changes) if changes else self.module, arguments

    def _as_it_is_now(self) -> contextlib.AbstractContextManager[None]:
        """Keeps JAX from reusing the trace of a helper, such as a jitted one, that has changed."""
        return (
            fingerprint.version(self.fingerprint) if self.fingerprint else contextlib.nullcontext()
        )

    def _check_logits(self) -> None:
        with fingerprint.version(self.fingerprint or object()):
            logits = jax.eval_shape(self.logits, self.shapes, self._example())
        classes = self.num_classes
        require(
            getattr(logits, "shape", None) == (2, classes),
            f"The data have {classes} classes, so the model {self._name} must give logits of shape "
            f"{(2, classes)} for two inputs. It gives {jax.tree.map(jnp.shape, logits)}.",
        )

    def _example(self) -> Any:
        return jax.ShapeDtypeStruct((2, *self.input_shape), jnp.float32)

    @property
    def _name(self) -> str:
        return type(self.module).__name__

    @property
    def _key(self) -> Any:
        sizes = (self.input_shape, self.num_classes, self.precision)
        return self.fingerprint or self.module, *sizes, self.frozen

    @property
    def _marks(self) -> Params:
        """Whether each parameter is frozen."""
        names = inspection.parameter_names(self.shapes.params)
        return jax.tree.unflatten(
            jax.tree.structure(self.shapes.params), [n in self.frozen for n in names]
        )


@functools.lru_cache(maxsize=16)  # The cells of a sweep would each trace and run it again.
def _checked(model: Any) -> Any:
    """The model, with the parameters frozen that training cannot reach."""
    if not model.fingerprint:
        model._check_logits()
        return model
    require(
        not inspection.gives_probabilities(model.logits, model.shapes, (2, *model.input_shape)),
        f"The model {model._name} gives probabilities, but the loss and the threshold need logits. "
        "Remove its last softmax or sigmoid.",
    )

    def logits(params: Params) -> jax.Array:
        buffers, key = optax.tree.zeros_like(model.shapes.buffers), jax.random.key(0)
        inputs, mask = jnp.zeros_like(model._example()), jnp.ones(2, bool)
        return model.training_logits(key, Weights(params, buffers), inputs, mask)[0]

    return dataclasses.replace(
        model, frozen=inspection.without_gradient(logits, model.shapes.params)
    )


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _is_sown(collection: Any) -> bool:
    leaves = jax.tree.leaves(collection, is_leaf=lambda x: type(x) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)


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
