"""fljax's own defence: the server maps where every class can be triggered, and repairs that."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax.components import Setup
from fljax.defenses.base import Defense, check_can_invert
from fljax.inversion import Inversion, Sensitivity, Tones, Warps
from fljax.kernels.layout import on_cpu
from fljax.kernels.rows import in_blocks
from fljax.models import Model, Params, Weights
from fljax.server import Server
from fljax.training import Client, Recipe
from fljax.values import BatchSize, Count, Index, NonNegative, Positive, Share

_FADING = 0.8  # Of the maps, in each step.
_ANYWHERE = 0.5  # The share of the search's squares that ignore the maps.
_LEAST_RADIUS = 2
_SHIFT, _BLEND = 2, 0.6  # The most by which a root image is moved, and blended with another.
_MOMENTUM, _MAX_GRAD_NORM = 0.9, 4.0
_STAMPED_SOFTNESS, _CLEAN_SOFTNESS = 0.3, 1.0  # Logits, below which a distance counts squared.
_SLACK, _HASTE = 0.1, 2.0  # A reference whose loss is higher by 0.1 + 1 / 2 is replaced at once.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 120, 2048


class AllTargetsState(NamedTuple):
    maps: Sensitivity
    reference: Weights  # A moving average of the repaired models.


class AllTargets(Defense, name="all_targets", title="All-targets"):
    """The server finds the stamps that have come to raise any class, and trains that away.

    fljax's own method. The server sees only the aggregated model and its root set.
    """

    steps: Count = 6  # Of the search, in each round.
    images: BatchSize = 16  # Root images for each class and step.
    radius: Index = 6  # Of the largest square of a stamp, in pixels from its centre.
    repair_steps: Index = 16
    repair_images: BatchSize = 32  # In a step, each with and without a stamp.
    repair_lr: Positive = 0.016
    anchor: NonNegative = 1.5  # The weight of keeping the clean logits.
    trust: Share = 0.95  # The share of the reference's response to a stamp that may stay.
    memory: Share = 0.995  # The share of the reference that outlasts a round.
    effort: Count = 2  # Multiplies the honest clients' epochs.
    boost: Positive = 1.5  # Multiplies their updates, but by no more than 1 / server_lr.
    faint_images: Index = 4  # As `images`, for each of the two maps of faint changes. 0 has none.

    revision = 3

    def check(self, setup: Setup) -> None:
        check_can_invert(setup, "all_targets")

    def init_server(self, key: jax.Array, server: Server) -> AllTargetsState:
        sizes = server.model.num_classes, server.model.input_shape
        faint = (Tones.blank(*sizes), Warps.blank(*sizes)) if self.faint_images else ()
        return AllTargetsState(Sensitivity.blank(*sizes)._replace(faint=faint), server.weights)

    def message(self, key: jax.Array, state: AllTargetsState) -> Sensitivity:
        """Honest clients need nothing. Attackers could make the maps too, so they get them."""
        return state.maps

    def passes(self, recipe: Recipe) -> Any:
        return self.effort * recipe.epochs

    def train(self, client: Client) -> tuple[Weights, Any]:
        # Attackers who never succeed keep sending large updates, which honest ones must outweigh.
        recipe = dataclasses.replace(client.recipe, epochs=self.passes(client.recipe))
        local, state = super().train(dataclasses.replace(client, recipe=recipe))
        # A step beyond the clients' mean can make clean training swing.
        return client.boosted(local, self.boost, reach=1), state

    def after_round(self, key: jax.Array, state: AllTargetsState, server: Server) -> Any:
        def search(shared: Any, share: Any) -> Sensitivity:
            defense, models, root = shared
            return defense._search(server.model, models, root, *share)

        classes = jnp.arange(server.model.num_classes)
        shared = (self, (server.weights, state.reference), server.root.inputs)
        rows = (jax.random.split(key, len(classes)), classes, state.maps)
        return state._replace(maps=server.split(search, shared, rows))

    def repair(self, key: jax.Array, state: AllTargetsState, server: Server) -> tuple[Weights, Any]:
        sgd = optax.sgd(
            self.repair_lr * (server.recipe.lr_factor if server.recipe else 1), _MOMENTUM
        )
        optimizer = optax.chain(optax.clip_by_global_norm(_MAX_GRAD_NORM), sgd)
        radii = (min(_LEAST_RADIUS, self.radius), self.radius)

        def step(index: jax.Array, carry: Any) -> Any:
            params, moments = carry
            image_key, stamp_key, faint_key = jax.random.split(jax.random.fold_in(key, index), 3)
            clean = _varied(image_key, server.root.inputs, self.repair_images)
            stamped = state.maps.draw(stamp_key, len(clean), radii).trigger.stamp(clean)
            if state.maps.faint:
                stamped = jnp.concatenate([stamped, state.maps.stamp_faintly(faint_key, clean)])
            grads = jax.grad(self.repair_loss)(params, server, state.reference, clean, stamped)
            updates, moments = optimizer.update(grads, moments)
            # The rate falls to 0 over the second half, or the last steps' noise would stay.
            rate = jnp.minimum(1, 2 - 2 * index / self.repair_steps)
            return optax.tree.add_scale(params, rate, updates), moments

        start = server.weights.params
        params, _ = jax.lax.fori_loop(0, self.repair_steps, step, (start, optimizer.init(start)))
        repaired = server.weights._replace(params=params)
        share = jnp.maximum(1 - self.memory, _lag(server, state.reference, repaired))
        reference: Any = optax.incremental_update(repaired, state.reference, share)
        reference = optax.tree.cast_like(reference, repaired)  # A buffer may be a whole number.
        return repaired, state._replace(reference=reference)

    def repair_loss(
        self,
        params: Params,
        server: Server,
        reference: Weights,
        clean: jax.Array,
        stamped: jax.Array,
    ) -> jax.Array:
        """How far the stamps' effect is from the trusted one, and clean logits from the server's.

        Aiming beyond that, at stamps that lower their class, would teach the model to see the
        trigger, and attackers would then only have to turn a sign.

        Args:
            stamped: One copy of `clean` after another. Each adds its own term.
        """
        both = jnp.concatenate([clean, stamped])
        ours = server.model.logits(server.weights._replace(params=params), both)
        untrusted = ours - self.trust * server.model.logits(reference, both)
        before, *copies = jnp.split(untrusted, len(both) // len(clean))
        excess = sum(_length(after - before, _STAMPED_SOFTNESS) for after in copies)
        drift = ours[: len(clean)] - server.predict(clean)
        return excess + self.anchor * _length(drift, _CLEAN_SOFTNESS)

    def inverted(self, state: AllTargetsState, clients: Any) -> Inversion:
        return state.maps.triggers()

    def _search(
        self,
        model: Model,
        models: tuple[Weights, Weights],
        root: jax.Array,
        keys: jax.Array,
        classes: jax.Array,
        maps: Sensitivity,
    ) -> Sensitivity:
        """Brings the maps of these classes up to date, with what the reference does not explain."""
        count = self.images + self.faint_images * len(maps.faint)

        def excess(images: jax.Array, targets: jax.Array) -> jax.Array:
            new, old = (model.logits(weights, images) for weights in models)
            chosen = jax.nn.one_hot(targets, model.num_classes)
            return jnp.vdot(_centred(new - self.trust * old), chosen)

        def stamp(own: Sensitivity, key: jax.Array, index: jax.Array) -> Any:
            image_key, stamp_key, faint_key = jax.random.split(jax.random.fold_in(key, index), 3)
            clean = _varied(image_key, root, count)
            drawn = own.draw(stamp_key, self.images, (self.radius, self.radius), _ANYWHERE)
            stamped = [drawn.trigger.stamp(clean[: self.images])]
            stamped += [own.stamp_faintly(faint_key, clean[self.images :])] if own.faint else []
            return jnp.concatenate(stamped), clean, drawn.squares

        def step(index: jax.Array, maps: Sensitivity) -> Sensitivity:
            stamped, clean, inside = maps.for_each_class(lambda m, k: stamp(m, k, index), keys)
            rows = (jax.lax.collapse(stamped, 0, 2), classes.repeat(count))
            size = min(len(rows[0]), _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK)
            gradients = in_blocks(lambda block: jax.grad(excess)(*block), rows, size=size)
            (gradients, faint_gradients), (clean, faint_clean) = (
                jnp.split(x, [self.images], axis=1) for x in (gradients.reshape(clean.shape), clean)
            )
            maps = maps.after(_FADING, gradients, clean, inside)
            return maps.after_faint(_FADING, faint_gradients, faint_clean) if maps.faint else maps

        return jax.lax.fori_loop(0, self.steps, step, maps)


def _lag(server: Server, reference: Weights, latest: Weights) -> jax.Array:
    """The share of the way by which the reference must catch up with a model that still learns.

    Else all that is new would count as suspect, and the classes' own strokes would hide a backdoor.
    """
    inputs, labels = server.root
    old, new = (
        server.model.task.losses(server.model.logits(weights, inputs), labels).mean()
        for weights in (reference, latest)
    )
    return jnp.minimum(_HASTE * (old - new - _SLACK), 1)


def _varied(key: jax.Array, root: jax.Array, count: int) -> jax.Array:
    """Blends of root images, moved a little. They need no label, and 10 a class are too few."""
    pair_key, blend_key, shift_key = jax.random.split(key, 3)
    first, second = root[jax.random.randint(pair_key, (2, count), 0, len(root))]
    blends = first + jax.random.uniform(blend_key, (count, 1, 1, 1), maxval=_BLEND) * (
        second - first
    )
    return jnp.roll(blends, jax.random.randint(shift_key, (2,), -_SHIFT, _SHIFT + 1), (1, 2))


def _centred(logits: jax.Array) -> jax.Array:
    return logits - logits.mean(axis=1, keepdims=True)


def _length(logits: jax.Array, softness: float) -> jax.Array:
    """Not squared, so that the push does not fade as the backdoor does."""
    return jnp.sqrt(jnp.square(_centred(logits)).sum(axis=1) + softness**2).mean()
