"""What a client knows, and the hooks through which attacks and defences change its training."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fljax.components import Logging, overrides
from fljax.models import Model, Params, Weights
from fljax.training.local import Batch, ClientData, Recipe, Step, fit, plain_loss

_HOOKS = ("batch", "loss", "after_local_step")


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The hooks of the plug-ins that share a client's training, as those of one."""

    stages: tuple[tuple["Trainer", "Client"], ...] = ()

    @property
    def needs_features(self) -> bool:
        return any(stage.needs_features for stage, _ in self.stages)

    @property
    def change_loss(self) -> bool:
        return any(overrides(stage, Trainer, "loss") for stage, _ in self.stages)

    def batch(self, key: jax.Array, batch: Batch) -> Batch:
        """Each changes the batch in turn, and keeps an `extra` of its own."""
        extras = []
        for number, (stage, client) in enumerate(self.stages):
            batch = stage.batch(client, stage_key(key, number), batch._replace(extra=None))
            extras.append(batch.extra)
        return batch._replace(extra=extras)

    def loss(self, model: Model, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        """The plain loss, plus what each one's differs from it."""
        losses = [
            stage.loss(client, logits, batch._replace(extra=extra), params)
            for (stage, client), extra in zip(self.stages, batch.extra, strict=True)
            if overrides(stage, Trainer, "loss")
        ]
        plain = plain_loss(model, logits, batch)
        return sum((loss - plain for loss in losses[1:]), losses[0]) if losses else plain

    def after_local_step(self, step: Step, params: Params) -> Params:
        """Each changes the parameters in turn."""
        for stage, client in self.stages:
            params = stage.after_local_step(client, step, params)
        return params


def stage_key(key: jax.Array, number: int) -> jax.Array:
    """The first of several plug-ins draws what it would draw alone."""
    return jax.random.fold_in(key, 2**30 + number) if number else key


def descend(client: "Client", most: Any = None) -> Weights:
    """Local training by the client's recipe, under its hooks, for at most so many steps."""
    hooks, start = client.hooks, (client.key, client.model, client.weights, client.data)
    return fit(
        *start,
        client.recipe,
        prepare=hooks.batch,
        loss=functools.partial(hooks.loss, client.model) if hooks.change_loss else None,
        project=hooks.after_local_step,
        most=most,
        with_features=hooks.needs_features,
    )


@dataclasses.dataclass(frozen=True)
class Client:
    """One client on one visit."""

    key: jax.Array  # Folded from the seed, the round and the client's id.
    model: Model
    weights: Weights  # The global model.
    data: ClientData
    recipe: Recipe
    message: Any  # What the defence sent from the server.
    state: Any  # What the defence left with this client on its last visit.
    server_lr: Any = dataclasses.field(default=1.0, kw_only=True)  # The public server rate.
    # In a chain of defences: the hooks of those before this one, and the training of those after.
    hooks: Hooks = dataclasses.field(default=Hooks(), kw_only=True)
    proceed: Callable[["Client"], Weights] = dataclasses.field(default=descend, kw_only=True)

    def stream(self, number: int) -> jax.Array:
        """A key for a plug-in's own draws, which leaves the order of the batches as it is."""
        return jax.random.fold_in(self.key, 2**31 - 1 - number)

    def boosted(self, local: Weights, factor: Any, reach: float) -> Weights:
        """Lengthens the update, as far as `server_lr` times the factor stays within `reach`."""
        factor = jnp.minimum(factor, jnp.maximum(reach / self.server_lr, 1))
        change = optax.tree.sub(local.params, self.weights.params)
        return local._replace(params=optax.tree.add_scale(local.params, factor - 1, change))


class Trainer(Logging):
    """Local training. Override `train` for all of it, or another hook for a part."""

    @property
    def needs_features(self) -> bool:
        """Whether `loss` reads `batch.features`, the inputs of the last dense layer."""
        return False

    def train(self, client: Any) -> tuple[Weights, Any]:
        """Returns the local model and the client's new state."""
        hooks = Hooks((*client.hooks.stages, (self, client)))
        return client.proceed(dataclasses.replace(client, hooks=hooks)), client.state

    def batch(self, client: Any, key: jax.Array, batch: Batch) -> Batch:
        """Changes a batch before the model sees it."""
        return batch

    def loss(self, client: Any, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        """The scalar to minimise."""
        return plain_loss(client.model, logits, batch)

    def after_local_step(self, client: Any, step: Step, params: Params) -> Params:
        """Changes the parameters after a step of the optimiser."""
        return params

    def passes(self, recipe: Recipe) -> Any:
        """Roughly how many passes a visit makes over the data. It only balances the devices."""
        return recipe.epochs

    @property
    def changes_training(self) -> bool:
        """Whether a hook is overridden."""
        return bool(overrides(self, Trainer, "train", *_HOOKS))
