"""The defence of Lin, Zhou, Wu and Liao (2024)."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp

from fljax.components import Setup
from fljax.defenses.base import Defense, check_can_invert
from fljax.defenses.hardening import FIRM_HARDENING, REACH, Hardening, Outcome, Task, findings_of
from fljax.defenses.quick_search import (
    QUICK_IMAGES,
    QUICK_STEPS,
    QUICK_SUCCESS,
    fresh_search,
    quick_inverter,
)
from fljax.inversion import (
    Inversion,
    Inverter,
    Method,
    NeuralCleanse,
    Search,
    Trigger,
    loss_change,
    mean_by_class,
    symmetric,
    universal,
)
from fljax.inversion.inverter import FIRST_COST
from fljax.kernels.rows import put, select
from fljax.models import Weights
from fljax.server import Server
from fljax.training import Batch, Client, Recipe
from fljax.training.local import shuffled
from fljax.values import BatchSize, Count, Index, NonNegative, Portion, Positive, Share, require

_LITERAL: dict[str, Any] = {
    "server_steps": 400,
    "client_steps": 200,
    "min_success": 0.9,
    "max_images": 64,
    "stamped": 0.5,
    "score": "loss_change",
    "budget": 1.0,
    "epochs": 10,
    "batch_size": 64,
    "lr": 0.01,
    "short_steps": 50,
    "boost": 1.0,
    "weight_decay": 0.0,
}
_CALIBRATED = _LITERAL | FIRM_HARDENING | {"server_steps": 150, "score": "per_pixel"}
_CALIBRATED |= {"client_steps": QUICK_STEPS, "min_success": QUICK_SUCCESS}
_CALIBRATED |= {"max_images": 32, "stamped": 1.0}
_COLOUR_LR = 0.001  # FLIP's for CIFAR-10.
_OF_PER_BATCH = ("budget", "short_steps")
_OF_ADAM = ("epochs", "batch_size", "lr", "weight_decay")
_UNUSED = {"calibrated": _OF_PER_BATCH, "once": _OF_PER_BATCH + _OF_ADAM, "per_batch": ()}
# The loss change is near 1 for every search that succeeds, so `per_pixel` rests on the triggers'
# sizes. For those the masks must shrink in few steps, and every class is searched in each round.
_SHRINKING_COST, _SERVER_IMAGES = 1e-2, 11


class LinState(NamedTuple):
    scores: jax.Array  # [source, target]; from the universal inversions.
    found: Inversion  # The latest universal trigger for each target.


class _Copies(NamedTuple):
    """The stamped copies at the end of a client's data."""

    first: jax.Array  # The position of the first.
    pair: jax.Array  # [2].
    triggers: Trigger  # For each class of the pair.


class Lin(Defense, name="lin", title="Lin et al.", cites="lin2024"):
    """The server picks the most vulnerable class pair; clients invert and harden it (Lin et al.).

    The paper gives the structure and `epsilon`. The other values are FLIP's for MNIST, or ours. A
    field that is None takes its value from `variant`.
    """

    epsilon: Share = 0.3  # The chance that a client hardens a random pair instead.
    server_steps: Count | None = None
    client_steps: Count | None = None
    min_success: Share | None = None
    enough: Index = 1  # A client inverts from a class if it has more images of it than this.
    max_images: Count | None = None  # Of each class, in a client's inversion.
    stamped: Share | None = None  # The share of an inverted class that gets a stamped copy.
    max_size: Share = 0.125  # Of the image; a larger trigger is not used.
    inverter: Method = NeuralCleanse()
    # `once` inverts on the global model and trains as usual, and `calibrated` trains with Adam.
    # `per_batch` inverts in each batch, as in FLIP's loop.
    variant: Literal["calibrated", "once", "per_batch"] = "calibrated"
    budget: Portion | None = None
    epochs: Count | None = None
    batch_size: BatchSize | None = None
    lr: Positive | None = None
    short_steps: Count | None = None
    score: Literal["per_pixel", "loss_change"] | None = None  # By which the server picks its pair.
    boost: Positive | None = None  # Multiplies the update, but by no more than 0.5 / server_lr.
    weight_decay: NonNegative | None = None  # Added to Adam's gradient.

    revision = 2

    @property
    def has_own_loop(self) -> bool:
        return self.variant == "per_batch"

    def suited_to(self, setup: Setup) -> Self:
        defaults = _CALIBRATED if self.variant == "calibrated" else _LITERAL
        if self.variant == "calibrated" and setup.input_shape[-1] >= 3:
            defaults = defaults | {"lr": _COLOUR_LR}
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        return dataclasses.replace(self, **unset)

    def check(self, setup: Setup) -> None:
        check_can_invert(setup, "lin")
        for name in _UNUSED[self.variant]:
            require(
                getattr(self, name) in (None, _LITERAL[name]),
                f"lin's {name} has no effect with variant={self.variant}. It is per_batch's.",
            )

    def init_server(self, key: jax.Array, server: Server) -> LinState:
        classes = jnp.arange(server.model.num_classes)
        nothing = Inversion.failed(classes, server.model.input_shape)
        return self._rescore(key, LinState(jnp.zeros(2 * classes.shape), nothing), server, classes)

    def message(self, key: jax.Array, state: LinState) -> jax.Array:
        if self.score == "loss_change":
            return _most_vulnerable(state.scores)
        # The best source is nearly always the same, and hardening only that one leaves the rest.
        scores = jnp.fill_diagonal(jnp.maximum(state.scores, 1e-9), 0, inplace=False)
        target = scores.sum(axis=0).argmax()
        return jnp.stack([jax.random.categorical(key, jnp.log(scores[:, target])), target])

    def after_round(self, key: jax.Array, state: LinState, server: Server) -> LinState:
        everyone = state.found.targets
        targets = everyone if self.score == "per_pixel" else _most_vulnerable(state.scores)
        return self._rescore(key, state, server, targets)

    def inverted(self, state: LinState, clients: Any) -> Inversion:
        return state.found

    def passes(self, recipe: Recipe) -> Any:
        if self.variant == "per_batch":
            return self._hardening.passes
        return self.epochs if self.variant == "calibrated" else recipe.epochs

    def train(self, client: Client) -> tuple[Weights, Any]:
        pair = self.choose_pair(client.stream(0), client.message, client.model.num_classes)
        if self.variant == "per_batch":
            coach = _PairCoach(client, self._hardening, pair)
            local = self._hardening.visit(client, coach, coach.arrive())[0]
        else:
            local = super().train(self._with_copies(client, pair))[0]
        return client.boosted(local, self.boost, REACH), client.state

    def _with_copies(self, client: Client, pair: jax.Array) -> Client:
        members = client.data.labels == pair[:, None]
        counts = members.sum(axis=1)
        counts = jnp.where(counts > self.enough, counts, 0)
        found = self._invert(client, pair, members, counts)

        usable = found.size <= self.max_size * math.prod(client.model.input_shape[:2])
        wanted = jnp.where(usable, self._hardening.share_of(counts), 0)
        order = shuffled(client.stream(1), members)
        place = jnp.arange(members.shape[1])
        sources = jnp.where(place < wanted[0], order[0], jnp.roll(order[1], wanted[0]))
        data = client.data.with_copies(sources, wanted.sum())
        copies = _Copies(client.data.size, pair, found.trigger)
        recipe = self._hardening.recipe(client) if self.variant == "calibrated" else client.recipe
        return dataclasses.replace(client, data=data, message=copies, recipe=recipe)

    def batch(self, client: Client, key: jax.Array, batch: Batch) -> Batch:
        first, pair, triggers = client.message
        own = triggers.take((batch.labels == pair[1]).astype(int))
        return batch._replace(inputs=own.stamp(batch.inputs, batch.positions >= first))

    def choose_pair(self, key: jax.Array, suggested: jax.Array, num_classes: int) -> jax.Array:
        """The server's pair or, with probability `epsilon`, any two different classes."""
        coin_key, pair_key = jax.random.split(key)
        drawn = jax.random.choice(pair_key, num_classes, (2,), replace=False)
        return jnp.where(jax.random.bernoulli(coin_key, self.epsilon), drawn, suggested)

    @property
    def _hardening(self) -> Hardening:
        return Hardening.of(self, steps=self.client_steps)

    def _invert(
        self, client: Client, pair: jax.Array, members: jax.Array, counts: jax.Array
    ) -> Inversion:
        positions = shuffled(client.stream(2), members)[:, : self.max_images]
        used = jnp.arange(positions.shape[1]) < counts[:, None]
        images, labels = client.data.take(positions.ravel())
        goals = symmetric(jnp.where(used.ravel(), labels, -1), *pair)
        model, weights = client.model, client.weights
        steps = used.any() * self._hardening.steps
        if self.variant == "calibrated":
            start = fresh_search(client.stream(3), self.inverter, model, _SHRINKING_COST, 2)
            inverter = quick_inverter(steps, self.min_success, QUICK_IMAGES)
        else:
            fresh = self.inverter.start(client.stream(3), 2, model.input_shape)
            start = Search.at(fresh, FIRST_COST)
            inverter = Inverter(steps, self.min_success, ragged=True)
        objective = self.inverter.objective(model, weights, findings_of(self.inverter, client))
        keys = jax.random.split(client.stream(4))
        return inverter.invert(keys, objective, images, goals, start)[0]

    def _rescore(
        self, key: jax.Array, state: LinState, server: Server, targets: jax.Array
    ) -> LinState:
        start_key, search_key = jax.random.split(key)
        images, labels = server.root
        fresh = self.inverter.start(start_key, len(targets), images.shape[1:])
        per_pixel, goals = self.score == "per_pixel", universal(labels, targets)
        start = Search.at(fresh, _SHRINKING_COST if per_pixel else FIRST_COST)
        images_at_once = _SERVER_IMAGES if per_pixel else None
        inverter = Inverter(self.server_steps, self.min_success, batch_size=images_at_once)
        found, _ = server.invert(search_key, self.inverter, inverter, goals, start)
        change = loss_change(server.predict, images, start.trigger, found)
        by_class = mean_by_class(change, labels, server.model.num_classes)
        by_class /= jnp.maximum(found.size, 1) if per_pixel else 1
        return LinState(state.scores.at[:, targets].set(by_class), put(state.found, targets, found))


class _Triggers(NamedTuple):
    cached: Trigger  # The last usable ones of this visit.
    latest: Inversion


@dataclasses.dataclass(frozen=True)
class _PairCoach:
    """Periods of two batches, all on one pair."""

    client: Client
    hardening: Hardening
    pair: jax.Array

    @property
    def images(self) -> jax.Array:
        return jnp.zeros((0, *self.client.model.input_shape))

    def arrive(self) -> _Triggers:
        shape = self.client.model.input_shape
        fresh = self.hardening.inverter.start(self.client.stream(3), 2, shape)
        return _Triggers(fresh, Inversion.failed(self.pair[::-1], shape))

    def assign(
        self, key: jax.Array, number: Any, batch: Batch, memory: _Triggers
    ) -> tuple[Task, _Triggers]:
        labels = jnp.where(batch.mask, batch.labels, -1)
        active = self.hardening.plentiful(labels, self.client.model.num_classes)[self.pair]
        latest = memory.latest._replace(size=jnp.where(number % 2, memory.latest.size, jnp.inf))
        return self.hardening.pair_task(batch, self.pair, active, memory.cached, latest), memory

    def review(self, task: Task, outcome: Outcome, memory: _Triggers) -> _Triggers:
        found = outcome.found
        return _Triggers(
            select(outcome.used & found.succeeded, found.trigger, memory.cached), found
        )


def _most_vulnerable(scores: jax.Array) -> jax.Array:
    """The classes a < b with the largest sum of their two scores."""
    firsts, seconds = jnp.triu_indices(len(scores), k=1)
    best = jnp.argmax(scores[firsts, seconds] + scores[seconds, firsts])
    return jnp.stack([firsts[best], seconds[best]])
