"""The inverter of Neural Cleanse, MOTH and FLIP, for many triggers at once.

References:
    Wang et al., Neural Cleanse, 2019. Tao et al., Model Orthogonalization (MOTH), 2022.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax.inversion.goals import Goals
from fljax.inversion.methods import Objective, Predict
from fljax.kernels import lanes
from fljax.kernels.layout import on_cpu
from fljax.kernels.rows import join, select
from fljax.tasks import cross_entropy
from fljax.training.local import shuffled
from fljax.trigger import Trigger

FIRST_COST = 1e-3  # Of a search that starts afresh.
_KAPPA = 2 - 1e-7  # Keeps artanh finite at 0 and 1.
_COST_UP, _COST_DOWN = 1.5, 1.5**1.5
_CPU_BLOCK, _ACCELERATOR_BLOCK = 112, 2048
_RAGGED_BLOCKS = (32, 24, 16, 8)
RAGGED_ACCELERATOR_BLOCK = 32


class Search(NamedTuple):
    """Where the search for each trigger stands. Pass it back in to carry on."""

    free: Trigger  # Before the tanh that maps it into [0, 1].
    cost: jax.Array  # [triggers]; the weight of the mask's size in the loss.

    @classmethod
    def at(cls, trigger: Trigger, cost: Any) -> "Search":
        """Starts from stacked triggers."""
        return cls(_encode(trigger), jnp.full(len(trigger.mask), cost, jnp.float32))

    @property
    def trigger(self) -> Trigger:
        return _decode(self.free)


class Inversion(NamedTuple):
    """The smallest trigger that worked for each goal. A failure has a zero mask."""

    trigger: Trigger
    size: jax.Array  # [triggers], in pixels; infinite for a failure.
    targets: jax.Array

    @property
    def succeeded(self) -> jax.Array:
        return jnp.isfinite(self.size)

    @classmethod
    def failed(cls, targets: jax.Array, shape: tuple[int, ...]) -> "Inversion":
        """Nothing found yet for these targets."""
        count = len(targets)
        return cls(Trigger.blank(count, shape), jnp.full(count, jnp.inf, jnp.float32), targets)


class _Carry(NamedTuple):
    search: Search
    moments: Any
    streak: jax.Array  # [triggers]; steps in a row that worked (positive) or did not (negative).
    best: Inversion


class _Pairs(NamedTuple):
    """The (trigger, image) pairs of a step, packed end to end and taken a block at a time."""

    objective: Objective
    images: jax.Array
    goals: Goals
    order: jax.Array  # [triggers, images]; each goal's own images come first.
    counts: jax.Array  # [triggers]; its images in a step.

    def add(self, trigger: Trigger, step: jax.Array, first: Any, block: int, sums: Any) -> Any:
        """Adds a block to each trigger's gradient, without the size's cost, and its successes."""
        goals, counts, ends = self.goals, self.counts, jnp.cumsum(self.counts)
        scale = jnp.where(goals.summed, 1, 1 / jnp.maximum(counts, 1))
        pair = first + jnp.arange(block)
        real = pair < ends[-1]
        owner = jnp.minimum((pair[:, None] >= ends).sum(axis=1), len(ends) - 1)
        available = jnp.maximum(goals.members.sum(axis=1), 1)
        place = (pair - ends[owner] + (step + 1) * counts[owner]) % available[owner]
        chosen, targets = self.images[self.order[owner, place]], goals.targets[owner]

        def loss(trigger: Trigger) -> tuple[jax.Array, jax.Array]:
            logits, more = self.objective.forward(trigger.take(owner).stamp(chosen), targets)
            losses = jnp.where(real, scale[owner] * cross_entropy(logits, targets) + more, 0)
            return losses.sum(), real & (logits.argmax(axis=1) == targets)

        grads, hits = jax.grad(loss, has_aux=True)(trigger)
        return optax.tree.add(sums[0], grads), sums[1].at[owner].add(hits)

    def sum(self, trigger: Trigger, step: jax.Array, blocks: tuple[int, ...], sums: Any) -> Any:
        """Adds all pairs, in blocks of these falling sizes."""

        def add(first: jax.Array, block: int, index: jax.Array, sums: Any) -> Any:
            return self.add(trigger, step, first + index * block, block, sums)

        done = jnp.zeros((), int)
        for block, smaller in zip(blocks, (*blocks[1:], 0), strict=True):
            count = jnp.maximum(-((done + smaller - self.counts.sum()) // block), 0)
            sums = jax.lax.fori_loop(0, count, functools.partial(add, done, block), sums)
            done += count * block
        return sums


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=("steps", "min_success", "patience", "limit", "lr"),
    meta_fields=("noise", "batch_size", "ragged", "coupled"),
)
@dataclasses.dataclass(frozen=True)
class Inverter:
    """Minimises cross-entropy towards the target plus cost × mask size, by Adam.

    The cost rises while a trigger works and falls while it does not. Triggers are independent,
    but their images share one batch, and images that belong to no goal cost nothing.
    """

    steps: Any
    min_success: Any = 0.9  # The share of its images that a working trigger sends to the target.
    patience: Any = 10  # Steps in a row before the cost changes.
    noise: float = 0.01  # A new best is jittered by this much in place of its step; 0 is off.
    limit: Any = None  # Bounds the free variables, so that a pixel can come back to life.
    batch_size: int | None = None  # Images per trigger and step; None is all of its images.
    lr: Any = 0.1
    ragged: bool = False  # Whether the goals often hold only a few of the pool's images.
    coupled: bool = False  # As in FLIP's code: a new best discards the other triggers' step too.

    def invert(
        self, keys: jax.Array, objective: Objective, images: jax.Array, goals: Goals, start: Search
    ) -> tuple[Inversion, Search]:
        """Searches for one trigger for each goal.

        Args:
            keys: One for each trigger, so that grouping triggers changes only rounding.
            images: The pool, `[images, height, width, channels]`, in [0, 1].
        """
        images, goals = jax.tree.map(jnp.asarray, (images, goals))
        optimizer = optax.adam(self.lr, b1=0.5, b2=0.9)
        order_keys, noise_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        limit = min(self.batch_size or len(images), len(images))
        order = jax.vmap(shuffled)(order_keys, goals.members)
        pairs = _Pairs(objective, images, goals, order, jnp.minimum(goals.members.sum(1), limit))
        blocks = self._block_sizes(len(keys) * limit)
        no_sums = (optax.tree.zeros_like(start.free), jnp.zeros_like(pairs.counts))

        def step(index: jax.Array, carry: _Carry) -> _Carry:
            return update(index, carry, pairs.sum(carry.search.trigger, index, blocks, no_sums))

        def step_in_parts(number: jax.Array, both: Any) -> Any:
            """One block of a step. A loop over the blocks would wait for the host in each step."""
            (carry, sums), (index, part) = both, jnp.divmod(number, parts)
            sums = pairs.add(carry.search.trigger, index, part * blocks[0], blocks[0], sums)
            ended = (update(index, carry, sums), no_sums)
            return optax.tree.where(part + 1 == parts, ended, (carry, sums))

        def update(index: jax.Array, carry: _Carry, sums: Any) -> _Carry:
            (free, cost), moments, streak, best = carry
            trigger, pull_back = jax.vjp(_decode, free)
            grads, success = sums[0], sums[1] / jnp.maximum(pairs.counts, 1)
            size_cost = objective.size_cost(trigger, cost)
            grads = grads._replace(mask=grads.mask + size_cost[:, None, None, None])
            updates, moments = optimizer.update(pull_back(grads)[0], moments)
            free = optax.tree.add(free, updates)

            works = (success >= objective.bar(self.min_success)) & goals.members.any(axis=1)
            improved = works & (trigger.size < best.size)
            best = select(improved, Inversion(trigger, trigger.size, goals.targets), best)
            if self.coupled:
                free = select(improved.any(), carry.search.free, free)
                improved &= jnp.cumsum(improved) == improved.sum()  # Only the last is jittered.
            if self.noise:
                fresh = jax.vmap(jax.random.fold_in, (0, None))(noise_keys, index)
                free = select(improved, _encode(self._jitter(fresh, trigger)), free)
            if self.limit is not None:
                free = jax.tree.map(lambda x: jnp.clip(x, -self.limit, self.limit), free)
            cost, streak = self._adapt(cost, streak, works)
            return _Carry(Search(free, cost), moments, streak, best)

        nothing = Inversion.failed(goals.targets, images.shape[1:])
        carry = _Carry(start, optimizer.init(start.free), jnp.zeros(len(keys), int), nothing)
        if on_cpu():
            carry = jax.lax.fori_loop(0, self.steps, step, carry)
        else:
            parts = jnp.maximum(-(-pairs.counts.sum() // blocks[0]), 1)
            carry, _ = lanes.loop(self.steps * parts, step_in_parts, (carry, no_sums))
        return carry.best, carry.search

    def _jitter(self, keys: jax.Array, trigger: Trigger) -> Trigger:
        draws = Trigger.uniform(keys, trigger.pattern.shape[1:])
        return jax.tree.map(lambda x, draw: x + self.noise * (2 * draw - 1), trigger, draws)

    def _adapt(self, cost: jax.Array, streak: jax.Array, works: jax.Array) -> Any:
        streak = jnp.where(works, jnp.maximum(streak, 0) + 1, jnp.minimum(streak, 0) - 1)
        due = jnp.abs(streak) >= self.patience
        changed = jnp.where(works, cost * _COST_UP, cost / _COST_DOWN)
        # A search that goes on for many rounds must not drive the cost to 0 or infinity.
        return jnp.where(due, jnp.clip(changed, 1e-12, 1e12), cost), jnp.where(due, 0, streak)

    def _block_sizes(self, most: int) -> tuple[int, ...]:
        """Multiples of the vector width that fit the cache and leave little padding, falling."""
        if not on_cpu():
            return (min(most, RAGGED_ACCELERATOR_BLOCK if self.ragged else _ACCELERATOR_BLOCK),)
        if self.ragged:
            return _RAGGED_BLOCKS
        sizes = range(16, _CPU_BLOCK + 1, 16)
        return (min(sizes, key=lambda size: math.ceil(most / size) * (size + 8)),)


def loss_change(predict: Predict, images: jax.Array, start: Trigger, found: Inversion) -> jax.Array:
    """MOTH's score: the share of each image's loss that inversion removed, `[triggers, images]`.

    It is 0 where the inversion failed or the loss was 0 at the start.
    """

    def losses(goal: tuple[Trigger, jax.Array]) -> jax.Array:
        trigger, target = goal
        return cross_entropy(predict(trigger.stamp(images)), jnp.full(len(images), target))

    both = join((start, found.targets), (found.trigger, found.targets))
    before, after = jnp.split(jax.lax.map(losses, both), 2)
    return jnp.where(found.succeeded[:, None] & (before > 0), (before - after) / before, 0)


def mean_by_class(values: jax.Array, labels: jax.Array, num_classes: int) -> jax.Array:
    """Averages `[triggers, images]` to `[classes, triggers]`. Negative labels are padding."""
    in_class = jax.nn.one_hot(labels, num_classes, axis=0)
    return in_class @ values.T / jnp.maximum(in_class.sum(axis=1, keepdims=True), 1)


@jax.custom_jvp
def _tanh(x: jax.Array) -> jax.Array:
    """XLA's is exactly ±1 from about 8 on. With its slope of 0, a pixel at 0 or 1 never moves."""
    return jnp.tanh(x)


_tanh.defjvps(lambda tangent, _, x: tangent / jnp.square(jnp.cosh(x)))


def _decode(free: Trigger) -> Trigger:
    return jax.tree.map(lambda x: _tanh(x) / _KAPPA + 0.5, free)


def _encode(trigger: Trigger) -> Trigger:
    return jax.tree.map(lambda x: jnp.arctanh((jnp.clip(x, 0, 1) - 0.5) * _KAPPA), trigger)
