"""fljax's own trigger-inversion defence."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.components import Setup
from fljax.defenses.base import Defense, Server, check_can_invert
from fljax.inversion import Inversion, Inverter, Search, universal
from fljax.kernels.rows import join, select, take
from fljax.models import Params, Weights
from fljax.training import Batch, Client
from fljax.values import Count, NonNegative, Positive, Share


class AllTargetsState(NamedTuple):
    search: Search  # One for each class; it goes on from round to round.
    latest: Inversion  # This round's trigger for each class.
    bank: Inversion  # The smallest triggers so far.


class AllTargets(Defense, name="all_targets"):
    """The server inverts a trigger for every class; clients only stamp them on their images."""

    steps: Count = 30  # Of the inverter, in each round.
    images: Count = 20  # Root images for each class and step.
    restart: Share = 0.2  # The chance, for each class and round, that the search starts afresh.
    bank: Count = 10
    stamped: Share = 0.5  # Of each batch.
    margin: NonNegative = 20.0  # By which the true logit must beat the trigger's target.
    strength: NonNegative = 0.1  # The weight of the margin in the loss.
    max_grad_norm: Positive = 2.0

    def check(self, setup: Setup) -> None:
        check_can_invert(setup, "all_targets")

    def init_server(self, key: jax.Array, server: Server) -> AllTargetsState:
        shape, classes = server.model.input_shape, jnp.arange(server.model.num_classes)
        bank = Inversion.failed(jnp.zeros(self.bank, int), shape)
        return AllTargetsState(_fresh_search(key, server), Inversion.failed(classes, shape), bank)

    def message(self, key: jax.Array, state: AllTargetsState) -> Inversion:
        return join(state.bank, state.latest)

    def after_round(self, key: jax.Array, state: AllTargetsState, server: Server) -> Any:
        coin_key, start_key, search_key = jax.random.split(key, 3)
        classes = state.latest.targets
        restarts = jax.random.bernoulli(coin_key, self.restart, classes.shape)
        start = select(restarts, _fresh_search(start_key, server), state.search)
        inverter = Inverter(self.steps, patience=3, noise=0, limit=4, batch_size=self.images)
        goals = universal(server.root.labels, classes)
        latest, search = server.invert(search_key, inverter, goals, start)
        known = join(state.bank, latest)
        return AllTargetsState(search, latest, take(known, jnp.argsort(known.size)[: self.bank]))

    def inverted(self, state: AllTargetsState) -> Inversion:
        return state.latest

    def train(self, client: Client) -> tuple[Weights, Any]:
        recipe = dataclasses.replace(client.recipe, max_grad_norm=self.max_grad_norm)
        return super().train(dataclasses.replace(client, recipe=recipe))

    def batch(self, client: Client, key: jax.Array, batch: Batch) -> Batch:
        known: Inversion = client.message
        size = len(batch.labels)
        # Weights go with size⁻², so a failed inversion, of infinite size, is never drawn.
        drawn = take(known, jax.random.categorical(key, -2 * jnp.log(known.size), shape=(size,)))
        stamped = (jnp.arange(size) < self.stamped * batch.mask.sum()) & drawn.succeeded
        return batch._replace(
            inputs=drawn.trigger.stamp(batch.inputs, stamped),
            extra=jnp.where(stamped, drawn.targets, batch.labels),
        )

    def loss(self, client: Client, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        targets, rows = batch.extra, jnp.arange(len(logits))
        lead = logits[rows, batch.labels] - logits[rows, targets]
        shortfall = jnp.where(targets != batch.labels, jax.nn.relu(self.margin - lead), 0)
        return super().loss(client, logits, batch, params) + self.strength * batch.mean(shortfall)


def _fresh_search(key: jax.Array, server: Server) -> Search:
    free, cost = Search.random(key, server.model.num_classes, server.model.input_shape, 0.01)
    return Search(free._replace(mask=free.mask - 2), cost)  # A faint mask shrinks sooner.
