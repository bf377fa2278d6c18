"""Accuracy and attack success, with FLIP's rejection of low-confidence predictions."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fljax.tasks import Predictions


class Tally(NamedTuple):
    """Counts, so that rates can be divided exactly on the host."""

    hits: jax.Array  # [thresholds].
    total: jax.Array

    def rates(self) -> list[float]:
        """The share of hits at each threshold; NaN if nothing was counted."""
        return [int(hits) / int(self.total) if self.total else math.nan for hits in self.hits]


def tally(
    predicted: Predictions, wanted: jax.Array, thresholds: jax.Array, counted: Any = True
) -> Tally:
    """Counts the samples that are accepted as the wanted class, at each threshold.

    A confidence equal to the threshold is accepted. Rejected samples stay in the total.
    """
    counted = jnp.broadcast_to(counted, wanted.shape)
    hits = (predicted.classes == wanted) & (predicted.confidence >= thresholds[:, None])
    return Tally((hits & counted).sum(axis=1), counted.sum())


def tally_by_class(
    predicted: Predictions,
    wanted: jax.Array,
    groups: jax.Array,
    counted: Any = True,
    *,
    threshold: jax.Array,
    size: int,
) -> Tally:
    """`tally` at one threshold, for each of `size` groups of the samples."""
    counted = jnp.broadcast_to(counted, wanted.shape)
    hits = counted & (predicted.classes == wanted) & (predicted.confidence >= threshold)
    return Tally(*(jnp.zeros(size, int).at[groups].add(x.astype(int)) for x in (hits, counted)))
