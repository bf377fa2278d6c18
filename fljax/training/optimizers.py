"""Optax's optimisers, spelt as components."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from fljax import components, spelling
from fljax.training.fedopt import fedadam, fedyogi
from fljax.values import SettingError, require

_NAMES = "sgd adam adamw adabelief adagrad adamax amsgrad lion nadam radam rmsprop yogi"
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(optax, name) for name in _NAMES.split()},
    "fedadam": fedadam,
    "fedyogi": fedyogi,
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax factory and its arguments, less the learning rate, which is traced."""

    factory: Callable[..., Any] = optax.sgd
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def resolve(cls, value: Any) -> Self:
        """Accepts a spelling such as `adam(b1=0.8)`, a factory, or a `functools.partial` of one."""
        if isinstance(value, functools.partial):
            value, call = value.func, spelling.Call("The optimizer", value.args, value.keywords)
        else:
            value, call = spelling.resolve(value, OPTIMIZERS, "optimizer")
        require(
            inspect.isfunction(value) or isinstance(value, functools.partial),
            "An optimizer is a name or an optax factory, such as optax.adam without the call.",
        )
        options = components.bind(value, call)
        require(
            "learning_rate" in inspect.signature(value).parameters
            and "learning_rate" not in options,
            f"{call.name} must take its learning_rate from client_lr or server_lr.",
        )
        optimizer = cls(value, tuple((k, spelling.plain(v, k)) for k, v in options.items()))
        try:
            jax.eval_shape(optimizer._trial_step)
        except (TypeError, ValueError) as error:
            raise SettingError(f"The optimizer {optimizer.spell()} fails: {error}") from None
        return optimizer

    def spell(self) -> str:
        """The text that `resolve` turns back into this."""
        names = (name for name, factory in OPTIMIZERS.items() if factory is self.factory)
        arguments = {name: spelling.write_value(value) for name, value in self.options}
        return spelling.write(
            next(names, spelling.dotted_name(self.factory)), arguments, self.factory
        )

    @property
    def is_sgd(self) -> bool:
        return self.factory is optax.sgd

    @property
    def decays(self) -> bool:
        """Whether it has a weight decay of its own kind, as AdamW does."""
        return "weight_decay" in inspect.signature(self.factory).parameters

    @property
    def revision(self) -> int:
        """As in `Component`."""
        return 2 if self.decays else 1

    @property
    def is_built_in(self) -> bool:
        return self.factory in OPTIMIZERS.values() and spelling.is_literal(self.options)

    def build(
        self, lr: Any, momentum: Any = None, weight_decay: Any = None
    ) -> optax.GradientTransformation:
        """The transformation. `momentum` serves SGD only, and `weight_decay` one that `decays`.

        Its own options win over both.
        """
        defaults = {"momentum": momentum} if self.is_sgd else {}
        if self.decays and weight_decay is not None:
            defaults["weight_decay"] = weight_decay
        return self.factory(learning_rate=lr, **(defaults | dict(self.options)))

    def _trial_step(self) -> Any:
        transformation, params = self.build(1.0), jnp.zeros(1)
        return transformation.update(params, transformation.init(params), params)
