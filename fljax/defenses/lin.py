"""The defence of Lin, Zhou, Wu and Liao (2024)."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.components import Setup
from fljax.defenses.base import Defense, Server, check_can_invert
from fljax.inversion import Inversion, Inverter, Search, Trigger, loss_change, symmetric, universal
from fljax.kernels.rows import put
from fljax.models import Weights
from fljax.training import Batch, Client
from fljax.training.local import shuffled
from fljax.values import Count, Index, Share

_FIRST_COST = 1e-3


class LinState(NamedTuple):
    scores: jax.Array  # [source, target]; the mean loss change of a universal inversion.
    found: Inversion  # The latest universal trigger for each target.


class _Copies(NamedTuple):
    """The stamped copies at the end of a client's data."""

    first: jax.Array  # The position of the first.
    pair: jax.Array  # [2].
    triggers: Trigger  # For each class of the pair.


class Lin(Defense, name="lin"):
    """The server picks the most vulnerable class pair; clients invert and harden it (Lin et al.).

    Each client inverts once a visit, on the global model. The paper gives the structure and
    `epsilon`. The other values are FLIP's for MNIST, or ours.
    """

    epsilon: Share = 0.3  # The chance that a client hardens a random pair instead.
    server_steps: Count = 400
    client_steps: Count = 200
    min_success: Share = 0.9
    enough: Index = 1  # A client inverts from a class if it has more images of it than this.
    max_images: Count = 64  # Of each class, in a client's inversion.
    stamped: Share = 0.5  # The share of an inverted class that gets a stamped copy.
    max_size: Share = 0.125  # Of the image; a larger trigger is not used.

    def check(self, setup: Setup) -> None:
        check_can_invert(setup, "lin")

    def init_server(self, key: jax.Array, server: Server) -> LinState:
        classes = jnp.arange(server.model.num_classes)
        nothing = Inversion.failed(classes, server.model.input_shape)
        return self._rescore(key, LinState(jnp.zeros(2 * classes.shape), nothing), server, classes)

    def message(self, key: jax.Array, state: LinState) -> jax.Array:
        return _most_vulnerable(state.scores)

    def after_round(self, key: jax.Array, state: LinState, server: Server) -> LinState:
        return self._rescore(key, state, server, _most_vulnerable(state.scores))

    def inverted(self, state: LinState) -> Inversion:
        return state.found

    def train(self, client: Client) -> tuple[Weights, Any]:
        pair = self.choose_pair(client.stream(0), client.message, client.model.num_classes)
        members = client.data.labels == pair[:, None]
        counts = members.sum(axis=1)
        counts = jnp.where(counts > self.enough, counts, 0)
        found = self._invert(client, pair, members, counts)

        usable = found.size <= self.max_size * math.prod(client.model.input_shape[:2])
        wanted = jnp.where(usable, jnp.floor(self.stamped * counts).astype(int), 0)
        order = shuffled(client.stream(1), members)
        place = jnp.arange(members.shape[1])
        sources = jnp.where(place < wanted[0], order[0], jnp.roll(order[1], wanted[0]))
        data = client.data.with_copies(sources, wanted.sum())
        copies = _Copies(client.data.size, pair, found.trigger)
        return super().train(dataclasses.replace(client, data=data, message=copies))

    def batch(self, client: Client, key: jax.Array, batch: Batch) -> Batch:
        first, pair, triggers = client.message
        own = triggers.take((batch.labels == pair[1]).astype(int))
        return batch._replace(inputs=own.stamp(batch.inputs, batch.positions >= first))

    def choose_pair(self, key: jax.Array, suggested: jax.Array, num_classes: int) -> jax.Array:
        """The server's pair or, with probability `epsilon`, any two different classes."""
        coin_key, pair_key = jax.random.split(key)
        drawn = jax.random.choice(pair_key, num_classes, (2,), replace=False)
        return jnp.where(jax.random.bernoulli(coin_key, self.epsilon), drawn, suggested)

    def _invert(
        self, client: Client, pair: jax.Array, members: jax.Array, counts: jax.Array
    ) -> Inversion:
        positions = shuffled(client.stream(2), members)[:, : self.max_images]
        used = jnp.arange(positions.shape[1]) < counts[:, None]
        images, labels = client.data.take(positions.ravel())
        goals = symmetric(jnp.where(used.ravel(), labels, -1), *pair)
        start = Search.random(client.stream(3), 2, client.model.input_shape, _FIRST_COST)
        steps = jnp.where(used.any(), self.client_steps, 0)
        predict = functools.partial(client.model.logits, client.weights)
        keys = jax.random.split(client.stream(4))
        inverter = Inverter(steps, self.min_success, cpu_block=32)
        return inverter.invert(keys, predict, images, goals, start)[0]

    def _rescore(
        self, key: jax.Array, state: LinState, server: Server, targets: jax.Array
    ) -> LinState:
        start_key, search_key = jax.random.split(key)
        images, labels = server.root
        start = Search.random(start_key, len(targets), images.shape[1:], _FIRST_COST)
        inverter = Inverter(self.server_steps, self.min_success)
        found, _ = server.invert(search_key, inverter, universal(labels, targets), start)
        change = loss_change(server.predict, images, start.trigger, found)
        in_class = jax.nn.one_hot(labels, server.model.num_classes, axis=0)
        by_class = in_class @ change.T / jnp.maximum(in_class.sum(axis=1, keepdims=True), 1)
        return LinState(state.scores.at[:, targets].set(by_class), put(state.found, targets, found))


def _most_vulnerable(scores: jax.Array) -> jax.Array:
    """The classes a < b with the largest sum of their two scores."""
    firsts, seconds = jnp.triu_indices(len(scores), k=1)
    best = jnp.argmax(scores[firsts, seconds] + scores[seconds, firsts])
    return jnp.stack([firsts[best], seconds[best]])
