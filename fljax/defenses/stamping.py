"""A trigger-inversion defence of fljax's own, in which the server never changes the model."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.components import Setup
from fljax.defenses.base import Defense, check_can_invert
from fljax.defenses.quick_search import fresh_search, quick_inverter
from fljax.inversion import Inversion, Method, NeuralCleanse, Search, Trigger, universal
from fljax.kernels.rows import join, select, take
from fljax.models import Params, Weights
from fljax.server import Server
from fljax.training import Batch, Client
from fljax.trigger import squares
from fljax.values import Count, Index, NonNegative, Positive, Share


class StampingState(NamedTuple):
    search: Search  # One for each class; it goes on from round to round.
    latest: Inversion  # This round's trigger for each class.
    bank: Inversion  # The smallest triggers so far.


class Stamping(Defense, name="stamping", title="Stamping"):
    """The server inverts a trigger for every class; clients only stamp them on their images.

    fljax's own method. The server sees only the aggregated model and its root set.
    """

    steps: Count = 20  # Of the inverter, in each round.
    images: Count = 16  # Root images for each class and step.
    min_success: Share = 0.6  # A low bar finds a backdoor while it is still forming.
    restart: Share = 0.1  # The chance, for each class and round, that the search starts afresh.
    bank: Count = 10  # The smallest triggers so far, which are sent beside the latest.
    stamped: Share = 0.75  # Of each batch.
    partial: Share = 0.7  # Of the stamps, those that are only a square part of their trigger.
    radius: Index = 3  # Of that square, in pixels from its centre.
    margin: NonNegative = 20.0  # By which the true logit should beat the trigger's target.
    strength: NonNegative = 1.0  # The weight of the margin in the loss.
    max_grad_norm: Positive = 8.0
    inverter: Method = NeuralCleanse()

    def check(self, setup: Setup) -> None:
        check_can_invert(setup, "stamping")

    def init_server(self, key: jax.Array, server: Server) -> StampingState:
        shape, classes = server.model.input_shape, jnp.arange(server.model.num_classes)
        bank = Inversion.failed(jnp.zeros(self.bank, int), shape)
        return StampingState(
            self._fresh_search(key, server), Inversion.failed(classes, shape), bank
        )

    def message(self, key: jax.Array, state: StampingState) -> Inversion:
        return join(state.bank, state.latest)

    def after_round(self, key: jax.Array, state: StampingState, server: Server) -> Any:
        coin_key, start_key, search_key = jax.random.split(key, 3)
        classes = state.latest.targets
        restarts = jax.random.bernoulli(coin_key, self.restart, classes.shape)
        start = select(restarts, self._fresh_search(start_key, server), state.search)
        inverter = quick_inverter(self.steps, self.min_success, self.images)
        goals = universal(server.root.labels, classes)
        latest, search = server.invert(search_key, self.inverter, inverter, goals, start)
        known = join(state.bank, latest)
        return StampingState(search, latest, take(known, jnp.argsort(known.size)[: self.bank]))

    def inverted(self, state: StampingState, clients: Any) -> Inversion:
        return state.latest

    def train(self, client: Client) -> tuple[Weights, Any]:
        recipe = dataclasses.replace(client.recipe, max_grad_norm=self.max_grad_norm)
        return super().train(dataclasses.replace(client, recipe=recipe))

    def batch(self, client: Client, key: jax.Array, batch: Batch) -> Batch:
        known: Inversion = client.message
        size = len(batch.labels)
        choice_key, part_key = jax.random.split(key)
        # Weights go with size⁻⁴, so a failed inversion, of infinite size, is never drawn.
        choice = jax.random.categorical(choice_key, -4 * jnp.log(known.size), shape=(size,))
        drawn = take(known, choice)
        stamped = (jnp.arange(size) < self.stamped * batch.mask.sum()) & drawn.succeeded
        return batch._replace(
            inputs=self.parts(part_key, drawn.trigger).stamp(batch.inputs, stamped),
            extra=jnp.where(stamped, drawn.targets, batch.labels),
        )

    def loss(self, client: Client, logits: jax.Array, batch: Batch, params: Params) -> jax.Array:
        targets, rows = batch.extra, jnp.arange(len(logits))
        lead = logits[rows, batch.labels] - logits[rows, targets]
        shortfall = jnp.where(targets != batch.labels, jax.nn.relu(self.margin - lead), 0)
        return super().loss(client, logits, batch, params) + self.strength * batch.mean(shortfall)

    def parts(self, key: jax.Array, triggers: Trigger) -> Trigger:
        """Cuts some of the stacked triggers down to a square around one of their own pixels.

        An inverted trigger mixes the backdoor with strokes of the target class. Trained on the
        whole, a model learns to spot those strokes and keeps the backdoor.
        """
        count, height, width, _ = triggers.mask.shape
        place, coin = jax.random.uniform(key, (2, count, 1))
        mass = jnp.cumsum(jnp.square(triggers.mask).reshape(count, -1), axis=1)
        row, column = jnp.divmod((mass < place * mass[:, -1:]).sum(axis=1, keepdims=True), width)
        reach = jnp.where(coin < self.partial, self.radius, height + width)
        square = squares(jnp.hstack([row, column]) - reach, 2 * reach + 1, (height, width))
        return triggers._replace(mask=jnp.where(square, triggers.mask, 0))

    def _fresh_search(self, key: jax.Array, server: Server) -> Search:
        return fresh_search(key, self.inverter, server.model, cost=0.03)
