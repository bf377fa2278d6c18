"""Accuracy and attack success, with FLIP's rejection of low-confidence predictions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fljax.training.local import cross_entropy


class Predictions(NamedTuple):
    """For each sample, the predicted class, its softmax probability, and the loss."""

    classes: jax.Array
    confidence: jax.Array
    loss: jax.Array


def predictions(logits: jax.Array, labels: jax.Array) -> Predictions:
    """Reads logits `[n, classes]`."""
    confidence = jax.nn.softmax(logits).max(axis=-1)
    return Predictions(logits.argmax(axis=-1), confidence, cross_entropy(logits, labels))


def hit_rate(
    predicted: Predictions,
    wanted: jax.Array,
    thresholds: jax.Array,
    counted: jax.Array | None = None,
) -> jax.Array:
    """For each threshold, the share of the counted samples accepted as the wanted class.

    A confidence equal to the threshold is accepted. Rejected samples stay in the denominator.
    """
    hits = (predicted.classes == wanted) & (predicted.confidence >= thresholds[:, None])
    return jnp.mean(hits, axis=1, where=counted)
