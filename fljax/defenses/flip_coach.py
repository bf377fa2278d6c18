"""What a FLIP client inverts in each batch, and what it remembers from visit to visit."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from fljax.defenses.hardening import Hardening, Outcome, Task
from fljax.defenses.trigger_cache import TriggerCache
from fljax.inversion import Goals, Inversion, Trigger, loss_change, mean_by_class
from fljax.inversion.inverter import FIRST_COST
from fljax.kernels import ranks
from fljax.kernels.geometry import ratio
from fljax.kernels.rows import take
from fljax.training import Batch, Client

_CORNER = (5, 14)  # The rows and columns that the released code's CIFAR-10 masks start on.
_CIFAR_RETRY_STEPS = 100


class FlipState(NamedTuple):
    """What a client keeps between visits."""

    warmed: jax.Array  # The targets that its warm-up has covered. A short visit leaves some over.
    distances: jax.Array  # [source, target]; the size of the latest trigger, or 0.
    priorities: jax.Array  # [source, target]; how fast that distance grows.
    cache: TriggerCache

    @classmethod
    def before_first_visit(cls, slots: int, num_classes: int, shape: tuple[int, ...]) -> Self:
        zeros = jnp.zeros((num_classes, num_classes))
        cache = TriggerCache.empty(slots, num_classes, shape)
        return cls(jnp.zeros((), int), zeros, zeros - jnp.inf, cache)


class _Period(NamedTuple):
    """One or two batches on the same pair. The arrays have an entry for each direction."""

    pair: jax.Array  # [source, target].
    held: jax.Array  # False if no pair could be chosen.
    begun: jax.Array  # Whether a batch of it is done.
    latest: Inversion
    total: jax.Array  # Of the sizes.
    inversions: jax.Array


class _Memory(NamedTuple):
    state: FlipState
    period: _Period


@dataclasses.dataclass(frozen=True)
class FlipCoach:
    """A warm-up towards each class in turn, and then the pairs whose distance grows fastest."""

    client: Client
    hardening: Hardening
    settings: Any  # The `FLIP`, with every field filled in.

    def __post_init__(self) -> None:
        _ = self._examples  # Cached now, and not with the tracers of the loop that first asks.

    @property
    def images(self) -> jax.Array:
        return self._examples[0]

    def arrive(self) -> _Memory:
        previous_source = 0 if self.settings.quirks else -1
        return _Memory(self.client.state, self._period(jnp.array([previous_source, 0]), False))

    def leave(self, memory: _Memory) -> FlipState:
        return self._closed(*memory)

    def assign(
        self, key: jax.Array, number: Any, batch: Batch, memory: _Memory
    ) -> tuple[Task, _Memory]:
        (state, period), (pair_key, start_key) = memory, jax.random.split(key)
        classes = self.client.model.num_classes
        plentiful = self.hardening.plentiful(jnp.where(batch.mask, batch.labels, -1), classes)
        warming = state.warmed < classes
        opens = ~warming & ((number < classes) | ((number - classes) % 2 == 0))
        state = self._closed(state, period._replace(inversions=opens * period.inversions))
        chosen = self._choose(pair_key, state.priorities, plentiful, period.pair)
        period = optax.tree.where(opens, chosen, period)

        active = period.held & plentiful[period.pair[0]] & plentiful[period.pair]
        fresh = self._fresh(start_key, both_ways=active.all())
        cached = state.cache.get(state.cache.slot_of[period.pair, period.pair[::-1]], fresh)
        task = self._pair_task(batch, period, active, cached)
        task = optax.tree.where(warming, self._warm_task(batch, plentiful, state, fresh), task)
        return task, _Memory(state, period)

    def review(self, task: Task, outcome: Outcome, memory: _Memory) -> _Memory:
        (state, period), found = memory, outcome.found
        classes = jnp.arange(self.client.model.num_classes)
        warming = state.warmed < len(classes)
        examples = task.goals.members[0, -len(self.images) :]
        warmed_from = (examples & (self._examples[1] == classes[:, None])).any(axis=1)
        cache = state.cache
        for way in (0, 1):
            sources = jnp.where(warming, warmed_from, classes == period.pair[way])
            pairs = sources[:, None] & (classes == found.targets[way])
            cache = cache.store(
                pairs & outcome.used & found.succeeded[way], found.trigger.take(way)
            )

        bare = state._replace(cache=take(cache, slice(0)))  # A branch would copy all of it.
        state = jax.lax.cond(warming, self._warmed, lambda *given: given[0], bare, task, outcome)
        counted = ~warming & outcome.used & task.active
        unit = jnp.where(self.settings.quirks & task.active.all(), 3, 1)
        sizes = unit * jnp.where(found.succeeded, found.size, task.start.size)
        period = period._replace(
            begun=jnp.asarray(True),
            latest=found,
            total=period.total + counted * sizes,
            inversions=period.inversions + counted,
        )
        return _Memory(state._replace(cache=cache), period)

    @functools.cached_property
    def _examples(self) -> tuple[jax.Array, jax.Array]:
        """The first few images of each class that the client has enough of; label −1 otherwise."""
        labels, classes = self.client.data.labels, self.client.model.num_classes
        members = labels == jnp.arange(classes)[:, None]
        first = ranks.order(jnp.zeros(len(labels)), members)[:, : max(self.hardening.enough, 1)]
        images, own = self.client.data.take(first.ravel())
        present = jnp.repeat(self.hardening.plentiful(labels, classes), first.shape[1])
        return images, jnp.where(present, own, -1)

    def _period(self, pair: jax.Array, held: Any) -> _Period:
        nothing = Inversion.failed(pair[::-1], self.client.model.input_shape)
        flags = jnp.asarray(held), jnp.asarray(False)
        return _Period(pair, *flags, nothing, jnp.zeros(2), jnp.zeros(2, int))

    def _choose(
        self, key: jax.Array, priorities: jax.Array, plentiful: jax.Array, previous: jax.Array
    ) -> _Period:
        coin_key, draw_key = jax.random.split(key)
        classes = jnp.arange(len(plentiful))
        explores = jax.random.bernoulli(coin_key, self.settings.explore)
        sources = plentiful & (explores | (classes != previous[0]))
        scores = jnp.where(explores, jax.random.uniform(draw_key, priorities.shape), priorities)
        scores = jnp.where(sources[:, None] & (classes[:, None] != classes), scores, -jnp.inf)
        last_best = scores.size - 1 - jnp.argmax(scores.ravel()[::-1])
        pair = jnp.stack(jnp.divmod(last_best, len(classes)))
        return self._period(jnp.where(sources.any(), pair, previous), sources.any())

    def _fresh(self, key: jax.Array, both_ways: jax.Array) -> Trigger:
        shape = self.client.model.input_shape
        fresh = self.hardening.inverter.start(key, 2, shape)
        if not self.settings.corner_start:
            return fresh
        rows, columns = jnp.indices((*shape[:2], 1))[:2]
        # In the symmetric case the released code indexes the rows with the columns' range.
        lit = jnp.where(both_ways, rows < _CORNER[1], (rows < _CORNER[0]) & (columns < _CORNER[1]))
        return fresh._replace(mask=jnp.where(lit, 1, 0.1 * fresh.mask))

    def _pair_task(self, batch: Batch, period: _Period, active: jax.Array, cached: Trigger) -> Task:
        task = self.hardening.pair_task(batch, period.pair, active, cached, period.latest)
        if self.settings.quirks:
            one_way, steps = ~active.all(), self.hardening.steps
            if self.settings.constants == "cifar10":
                one_way &= period.begun & ~period.latest.succeeded[0]
                steps = _CIFAR_RETRY_STEPS
            task = optax.tree.where(one_way, task._replace(steps=steps, cost=FIRST_COST), task)
        members = jnp.pad(task.goals.members, ((0, 0), (0, len(self.images))))
        return task._replace(goals=task.goals._replace(members=members))

    def _warm_task(
        self, batch: Batch, plentiful: jax.Array, state: FlipState, fresh: Trigger
    ) -> Task:
        target, labels, first = state.warmed, self._examples[1], jnp.array([[True], [False]])
        examples = plentiful.any() & (labels >= 0) & (labels != target)
        members = first & jnp.pad(examples, (len(batch.labels), 0))
        stampable = first & batch.mask & (batch.labels != target)
        towards_zero = state.cache.slot_of[:, 0].max() if self.settings.quirks else -1
        return Task(
            goals=Goals(members, jnp.full(2, target), jnp.zeros(2, bool)),
            start=state.cache.get(jnp.full(2, towards_zero), fresh),
            cost=jnp.asarray(FIRST_COST),
            steps=self.settings.steps_from_noise,
            stampable=stampable,
            stamps=self.hardening.share_of(stampable.sum(axis=1)),
            max_size=jnp.asarray(jnp.inf),
        )

    def _warmed(self, state: FlipState, task: Task, outcome: Outcome) -> FlipState:
        """Fills one target's column. After the last, it scales the priorities to at most 1."""
        model, target, found = self.client.model, state.warmed, take(outcome.found, slice(1))
        labels = jnp.where(task.goals.members[0, -len(self.images) :], self._examples[1], -1)
        by_class = functools.partial(mean_by_class, labels=labels, num_classes=model.num_classes)
        unit = model.input_shape[2] if self.settings.quirks else 1
        sizes = scores = by_class(jnp.full((1, len(labels)), unit * found.trigger.size))[:, 0]
        if self.settings.ranking == "loss_change":
            predict = functools.partial(model.logits, outcome.weights)
            change = loss_change(predict, self.images, task.start.take(slice(1)), found)
            scores = by_class(change)[:, 0]
        priorities = state.priorities.at[:, target].set(scores).at[target, target].set(-jnp.inf)
        scale = jnp.where((target + 1 == len(sizes)) & (priorities.max() > 0), priorities.max(), 1)
        distances = state.distances.at[:, target].set(sizes)
        return FlipState(target + 1, distances, priorities / scale, state.cache)

    def _closed(self, state: FlipState, period: _Period) -> FlipState:
        """Records a period's mean sizes, and moves the priorities towards their relative growth."""
        ways, inverted = (period.pair, period.pair[::-1]), period.inversions > 0
        size, before = ratio(period.total, period.inversions), state.distances[ways]
        priority = jnp.where(before > 0, (state.priorities[ways] + (size - before) / before) / 2, 0)
        size = jnp.where(size > 0, size, before)
        if self.settings.quirks:  # A period in one direction wipes the other.
            wiped = inverted.any() & ~inverted
            size, priority, inverted = size * ~wiped, priority * ~wiped, inverted | wiped

        def record(matrix: jax.Array, values: jax.Array) -> jax.Array:
            return matrix.at[ways].set(jnp.where(inverted, values, matrix[ways]))

        return state._replace(
            distances=record(state.distances, size), priorities=record(state.priorities, priority)
        )
