"""Hardening batch by batch: invert on the local model, stamp, keep the labels, take a step.

FLIP and Lin et al. share this loop. They differ in their `Coach`, which says what to invert.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import optax

from fljax.inversion import Goals, Inversion, Inverter, Method, Search, Trigger
from fljax.inversion.inverter import FIRST_COST
from fljax.kernels import ranks
from fljax.kernels.rows import select
from fljax.models import Weights
from fljax.training import Batch, Client, Optimizer, Recipe, Step
from fljax.training.local import Descent, Learner, over_batches

_SECOND_COST = 1e-2
MAX_BATCHES = 110
_OF_THE_EXPERIMENT = ("proximal", "lr_factor", "correct")
_ADAM = Optimizer(optax.adam, (("b1", 0.5), ("b2", 0.9)))

# A client can only undo the backdoor that is there, while an attacker adds a whole one. So honest
# updates are lengthened. Without decay, the weights would then grow until training diverges.
FIRM_HARDENING = {"epochs": 4, "batch_size": 64, "lr": 0.007, "weight_decay": 5e-4, "boost": 5.0}
REACH = 0.5  # Those updates are noisy, so at most this share of their mean reaches the model.


class Task(NamedTuple):
    """The two triggers of one batch. A goal without members is not inverted."""

    goals: Goals  # Over the batch, followed by the coach's own images.
    start: Trigger
    cost: Any
    steps: Any  # Before the budget scales them.
    stampable: jax.Array  # [2, batch].
    stamps: jax.Array  # [2]; how many of those images get each trigger.
    max_size: jax.Array  # If a trigger is larger, none is used.

    @property
    def active(self) -> jax.Array:
        return self.goals.members.any(axis=1)


class Outcome(NamedTuple):
    """What came of a task."""

    found: Inversion
    used: jax.Array  # Whether something was inverted, and no trigger was too large.
    weights: Weights  # The model on which it was inverted.


class Coach(Protocol):
    """Chooses each batch's task, and remembers its outcome."""

    @property
    def images(self) -> jax.Array:
        """Beside the batch, for goals to use."""

    def assign(self, key: jax.Array, number: Any, batch: Batch, memory: Any) -> tuple[Task, Any]:
        """The task of the batch with this number, and the new memory."""

    def review(self, task: Task, outcome: Outcome, memory: Any) -> Any:
        """The new memory."""


@dataclasses.dataclass(frozen=True)
class Hardening:
    """The constants of a visit. The defences document them."""

    inverter: Method
    budget: Any
    epochs: Any
    batch_size: int
    lr: Any
    min_success: Any
    enough: int
    stamped: Any
    max_size: Any  # A share of the image.
    steps: Any
    short_steps: Any
    idle_steps: bool = True
    frozen_norm: bool = False
    coupled: bool = False
    weight_decay: Any = 0.0

    @classmethod
    def of(cls, defense: Any, **renamed: Any) -> Self:
        """Takes the defence's fields of the same names."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{k: v for k, v in vars(defense).items() if k in names} | renamed)

    @property
    def passes(self) -> Any:
        """For `Trainer.passes`. A quarter of a batch goes through each step of the inverter."""
        return self.epochs * (1 + self.budget * (self.steps + self.short_steps) / 8)

    def recipe(self, client: Client) -> Recipe:
        """Adam, with what the experiment sets for all who train."""
        recipe = Recipe(self.epochs, self.lr, None, self.weight_decay, self.batch_size, _ADAM)
        common = {name: getattr(client.recipe, name) for name in _OF_THE_EXPERIMENT}
        return dataclasses.replace(recipe, inference_mode=self.frozen_norm, **common)

    def visit(self, client: Client, coach: Coach, memory: Any) -> tuple[Weights, Any]:
        """Replaces local training. Returns the local model and the coach's memory."""
        recipe, hooks = self.recipe(client), client.hooks
        loss = functools.partial(hooks.loss, client.model)
        descent = Descent(client.model, client.weights, recipe, loss, hooks.needs_features)
        findings = findings_of(self.inverter, client)

        def harden(step: Step, key: jax.Array, batch: Batch, carry: tuple[Learner, Any]) -> Any:
            (learner, memory), keys = carry, jax.random.split(key, 5)
            task, memory = coach.assign(keys[0], step.number, batch, memory)
            objective = self.inverter.objective(client.model, learner.weights, findings)
            images = jnp.concatenate([batch.inputs, coach.images])
            search = Search.at(task.start, task.cost)
            found, _ = self._inverter(task).invert(keys[1:3], objective, images, task.goals, search)
            used = task.active.any() & ~(found.succeeded & (found.size > task.max_size)).any()
            memory = coach.review(task, Outcome(found, used, learner.weights), memory)

            batch = _stamped(keys[3], batch, task.stampable, used * task.stamps, found.trigger)
            batch = hooks.batch(jax.random.fold_in(key, len(keys)), batch)
            (params, buffers), moments = descent.step(keys[4], step.epoch, batch, learner)
            trained = Learner(Weights(hooks.after_local_step(step, params), buffers), moments)
            if not self.idle_steps:
                trained = optax.tree.where(used, trained, learner)
            return trained, memory

        start = (client.key, client.data, self.batch_size, self.epochs)
        learner, memory = over_batches(*start, harden, (descent.init(), memory), MAX_BATCHES)
        return learner.weights, memory

    def plentiful(self, labels: jax.Array, num_classes: int) -> jax.Array:
        """The classes with enough images to invert from. Negative labels are padding."""
        return (labels == jnp.arange(num_classes)[:, None]).sum(axis=1) > self.enough

    def share_of(self, count: jax.Array) -> jax.Array:
        """How many of these images to stamp. The margin absorbs rounding in float32."""
        return jnp.floor(self.stamped * count + 1e-4).astype(int)

    def pair_task(
        self, batch: Batch, pair: jax.Array, active: jax.Array, cached: Trigger, latest: Inversion
    ) -> Task:
        """Inverts from each active class of the pair to the other.

        Args:
            latest: The result of this period's first batch, if there was one.
        """
        members = active[:, None] & batch.mask & (batch.labels == pair[:, None])
        fewest = jnp.where(active, members.sum(axis=1), len(batch.labels)).min()
        resumed = (latest.succeeded | ~active).all()
        return Task(
            goals=Goals(members, pair[::-1], jnp.full(2, active.all())),
            start=select(latest.succeeded, latest.trigger, cached),
            cost=jnp.where(resumed, _SECOND_COST, FIRST_COST),
            steps=jnp.where(resumed, self.short_steps, self.steps),
            stampable=members,
            stamps=active * self.share_of(fewest),
            max_size=jnp.asarray(self.max_size * math.prod(batch.inputs.shape[1:3])),
        )

    def steps_of(self, task: Task) -> jax.Array:
        """The steps of its inversion, under the budget."""
        return jnp.where(task.active.any(), self.within_budget(task.steps), 0)

    def within_budget(self, steps: Any) -> jax.Array:
        """At least one step, unless nothing would be stamped."""
        scaled = jnp.maximum(jnp.round(self.budget * steps), 1)
        return jnp.where(self.stamped > 0, scaled, 0).astype(int)

    def _inverter(self, task: Task) -> Inverter:
        return Inverter(self.steps_of(task), self.min_success, ragged=True, coupled=self.coupled)


def findings_of(method: Method, client: Client) -> Any:
    """What the method learns about the global model from the client's data, once a visit."""
    clean = client.data.sample(client.stream(5))
    return method.examine(client.stream(6), client.model, client.weights, clean)


def _stamped(
    key: jax.Array, batch: Batch, stampable: jax.Array, counts: jax.Array, triggers: Trigger
) -> Batch:
    first, second = ranks.lowest(
        jax.random.uniform(key, batch.mask.shape), stampable, counts[:, None]
    )
    own = triggers.take(second.astype(int))
    return batch._replace(inputs=own.stamp(batch.inputs, first | second))
