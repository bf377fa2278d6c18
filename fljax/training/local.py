"""Mini-batch training on one client's samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fljax.data import Samples, as_inputs
from fljax.models import Model, Params, Weights
from fljax.training.optimizers import Optimizer


class Batch(NamedTuple):
    """One step's samples. The real ones come first; the last batch of an epoch is padded."""

    inputs: jax.Array  # [batch, ...], float32.
    labels: jax.Array  # [batch].
    mask: jax.Array  # [batch]; false on padding.
    positions: jax.Array  # [batch]; each sample's place in the client's data.
    extra: Any = None  # Whatever a plug-in's `batch` wants to tell its `loss`.

    def mean(self, values: jax.Array) -> jax.Array:
        """Averages `[batch]` over the real samples."""
        return jnp.where(self.mask, values, 0).sum() / jnp.maximum(self.mask.sum(), 1)


class ClientData(NamedTuple):
    """A client's samples: the first `size` of `rows`, which index a store that all share."""

    store: Samples
    rows: jax.Array  # [capacity].
    size: jax.Array

    @property
    def mask(self) -> jax.Array:
        """Which positions hold a sample, `[capacity]`."""
        return jnp.arange(len(self.rows)) < self.size

    @property
    def labels(self) -> jax.Array:
        """The label at each position, or −1 where there is no sample, `[capacity]`."""
        return jnp.where(self.mask, self.store.labels[self.rows], -1)

    def take(self, positions: jax.Array) -> Samples:
        """Loads the samples at these positions."""
        rows = self.rows[positions]
        return Samples(as_inputs(self.store.inputs[rows]), self.store.labels[rows])

    def with_copies(self, positions: jax.Array, count: jax.Array) -> "ClientData":
        """Appends copies of the samples at the first `count` of `positions`."""
        rows = jnp.pad(self.rows, (0, len(positions)), mode="edge")
        rows = jax.lax.dynamic_update_slice(rows, self.rows[positions], (self.size,))
        return ClientData(self.store, rows, self.size + count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to train. The optimiser starts afresh on every visit."""

    epochs: Any
    lr: Any  # A number, or a function of the epoch, counted from 0.
    momentum: Any
    weight_decay: Any
    batch_size: int = dataclasses.field(metadata={"static": True})
    optimizer: Optimizer = dataclasses.field(default=Optimizer(), metadata={"static": True})
    max_grad_norm: Any = None
    proximal: Any = None  # FedProx's mu: the loss gains mu/2 · ‖local − global‖².

    def transformation(self, epoch: Any) -> optax.GradientTransformation:
        """Clipping, then weight decay added to the gradient as in PyTorch, then the optimiser."""
        clip = self.max_grad_norm
        return optax.chain(
            optax.identity() if clip is None else optax.clip_by_global_norm(clip),
            optax.add_decayed_weights(self.weight_decay),
            self.optimizer.build(self.lr(epoch) if callable(self.lr) else self.lr, self.momentum),
        )


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The loss of each sample, `[batch]`."""
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def shuffled(key: jax.Array, mask: jax.Array) -> jax.Array:
    """The indices along the last axis, with those where `mask` is true first, in random order."""
    return jnp.argsort(jnp.where(mask, jax.random.uniform(key, mask.shape), 2))


def fit(
    key: jax.Array,
    model: Model,
    weights: Weights,
    data: ClientData,
    recipe: Recipe,
    *,
    prepare: Callable[[jax.Array, Batch], Batch],
    loss: Callable[[jax.Array, Batch, Params], jax.Array],
) -> Weights:
    """Trains for `recipe.epochs`, reshuffling in each and keeping the last short batch.

    The number of steps is traced, so a small client does no work for the size of a large one.

    Args:
        prepare: Changes each batch before the model sees it, given a fresh key.
        loss: Maps (logits, the prepared batch, parameters) to a scalar.
    """
    size = recipe.batch_size

    def objective(params: Params, buffers: Any, key: jax.Array, batch: Batch) -> Any:
        current = Weights(params, buffers)
        logits, buffers = model.training_logits(key, current, batch.inputs, batch.mask)
        return loss(logits, batch, params), buffers

    def run_epoch(epoch: jax.Array, carry: Any) -> Any:
        order_key, steps_key = jax.random.split(jax.random.fold_in(key, epoch))
        order = shuffled(order_key, data.mask)
        optimizer = recipe.transformation(epoch)

        def step(index: jax.Array, carry: Any) -> Any:
            (params, buffers), moments = carry
            batch_key, model_key = jax.random.split(jax.random.fold_in(steps_key, index))
            places = index * size + jnp.arange(size)
            positions = order[places % data.size]
            batch = prepare(batch_key, Batch(*data.take(positions), places < data.size, positions))
            grads, buffers = jax.grad(objective, has_aux=True)(params, buffers, model_key, batch)
            if recipe.proximal is not None:
                drift = optax.tree.sub(params, weights.params)
                grads = optax.tree.add_scale(grads, recipe.proximal, drift)
            updates, moments = optimizer.update(grads, moments, params)
            return Weights(optax.apply_updates(params, updates), buffers), moments

        return jax.lax.fori_loop(0, -(-data.size // size), step, carry)

    moments = recipe.transformation(0).init(weights.params)
    return jax.lax.fori_loop(0, recipe.epochs, run_epoch, (weights, moments))[0]
