"""FLIP's bounds for softmax regression, in float64.

Logits are `inputs @ weights`, with inputs `[n, d]` and weights `[d, classes]`. For a bias, append
a column of ones to the inputs. `change` is the weights with the defence minus those without it.

References:
    Zhang et al., FLIP, 2023: Theorems 1 and 2, and their corollary. The expression of Theorem 2
    and the corollary are as recalled, and were not checked against the paper.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike

from fljax.values import require


class LossBounds(NamedTuple):
    """For each sample. Their sums bound the change of the total loss."""

    lower: np.ndarray
    upper: np.ndarray


def losses(inputs: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """Each sample's cross-entropy."""
    return scipy.special.logsumexp(_leads(inputs, labels, weights), axis=1)


def loss_bounds(inputs: ArrayLike, labels: ArrayLike, change: ArrayLike) -> LossBounds:
    """Theorem 1: how far the change can move each sample's loss, from any weights.

    Example:
        >>> loss_bounds([[1, 2]], [0], np.eye(2))
        LossBounds(lower=array([0.]), upper=array([1.]))
    """
    leads = _leads(inputs, labels, change)
    return LossBounds(leads.min(axis=1), leads.max(axis=1))


def convex_bound(
    inputs: ArrayLike, labels: ArrayLike, weights: ArrayLike, change: ArrayLike
) -> np.ndarray:
    """A lower bound by convexity. It is never below Theorem 1's, and it can be positive."""
    probabilities = scipy.special.softmax(_leads(inputs, labels, weights), axis=1)
    return (probabilities * _leads(inputs, labels, change)).sum(axis=1)


def hardening_step(
    stamped: ArrayLike, labels: ArrayLike, weights: ArrayLike, lr: float
) -> np.ndarray:
    """The `change` of one gradient step on the summed loss of stamped inputs with true labels."""
    errors = scipy.special.softmax(_leads(stamped, labels, weights), axis=1)
    errors[np.arange(len(errors)), np.asarray(labels)] -= 1
    return -lr * np.asarray(stamped, float).T @ errors


def theorem_2_radius(stamped: ArrayLike, target: int, change: ArrayLike) -> float:
    """Theorem 2's α: the error of the inverted trigger, in the maximum norm, that it allows.

    It is never positive: it is NaN (0/0) if no sample's loss can fall, and else negative. For a
    radius that certifies something, use `certified_radius`.
    """
    leads, matrix = _leads(stamped, target, change), np.asarray(change, float)
    slope = (matrix[:, [target]] - matrix[:, leads.argmin(axis=1)]).sum(axis=1)
    return float(leads.min(axis=1).sum() / np.abs(slope).sum()) if slope.any() else math.nan


def certified_radius(
    stamped: ArrayLike, target: int, change: ArrayLike, *, bias: bool = False
) -> float:
    """No input within this radius of a stamped one, in the maximum norm, loses backdoor loss.

    A negative radius certifies nothing.

    Args:
        bias: Whether the last column of `stamped` is the constant 1, which no trigger changes.
    Example:
        >>> certified_radius([[1, 2]], 0, np.eye(2))
        0.5
    """
    leads, matrix = _leads(stamped, target, change).min(axis=0), np.asarray(change, float)
    norms = np.abs(matrix - matrix[:, [target]])[: -1 if bias else None].sum(axis=0)
    # A class whose lead does not depend on the input holds at any radius, or at none.
    radii = np.divide(leads, norms, out=np.where(leads < 0, -np.inf, np.inf), where=norms > 0)
    return float(radii.min())


def extra_rejections(before: ArrayLike, shifts: ArrayLike, threshold: float) -> int:
    """How many more losses exceed −ln(threshold) once they are shifted by their bounds.

    With lower bounds on backdoor samples this is the least number that the defence rejects in
    addition; with upper bounds on clean ones, the most.
    """
    require(0 < threshold <= 1, f"threshold must be above 0 and up to 1, not {threshold}.")
    before, limit = np.asarray(before, float), -math.log(threshold)
    return int(np.sum(before + np.asarray(shifts, float) > limit) - np.sum(before > limit))


def _leads(inputs: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """Each logit minus that of the label, `[n, classes]`. One label serves all samples."""
    x, y, w = np.asarray(inputs, float), np.asarray(labels), np.asarray(weights, float)
    require(
        x.ndim == w.ndim == 2 and x.shape[1] == len(w) and y.shape in ((), (len(x),)),
        "Expected inputs [n, d], labels [n] and weights [d, classes], not the shapes "
        f"{x.shape}, {y.shape} and {w.shape}.",
    )
    require(
        y.dtype.kind in "iu" and np.all((y >= 0) & (y < w.shape[1])),
        f"Labels must be whole numbers from 0 to {w.shape[1] - 1}.",
    )
    logits = x @ w
    return logits - logits[np.arange(len(x)), y][:, None]
