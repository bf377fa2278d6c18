"""`fljax.scan`: inverts a trigger for every class of a model, and flags the small ones."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from fljax import data as sources
from fljax.arrays import in_float32
from fljax.data import Samples
from fljax.data.dataset import checked_samples
from fljax.inversion import Method, anomaly
from fljax.models import Model, Weights, weight_files
from fljax.models.model import is_nnx
from fljax.runtime.placement import Placement
from fljax.storage.loading import load
from fljax.storage.result import Result
from fljax.study.scans.search import Searcher
from fljax.study.scans.verdict import Scan
from fljax.values import Count, Index, Iterations, NonNegative, Seed, Share, conform, require

MAX_CLASSES = 1000
_MOST_PAIRED_CLASSES = 20  # By default. The matrix takes K² inversions.
_PAIR_STEPS = 100


@in_float32
def scan(
    model: Any,
    variables: Mapping[str, Any] | None = None,
    data: Any = None,
    *,
    inverter: Any = "neural_cleanse",
    images: int = 20,
    steps: int = 300,
    pair_steps: int | None = None,
    min_score: float = 1.5,
    max_ratio: float = 0.45,
    seed: int = 0,
    devices: int | None = None,
) -> Scan:
    """Looks for a backdoor with a small, fixed trigger. It is told nothing about an attack.

    Args:
        model: A run's result or folder; a linen module or a model's name, with its `variables` or
            its parameters; an NNX module; or a JAX function from images in [0, 1] to logits.
        data: Clean `(images, labels)`, or a source whose test set is used. A run has its own.
        images: Of each class, at most.
        steps: Of the inverter, for each class.
        pair_steps: For each entry of the class-distance matrix; 0 leaves it out. By default 100,
            or 0 above 20 classes.
        min_score: A flagged class has a higher anomaly score than this,
        max_ratio: and a trigger of at most this share of the median size.
    """
    method, seed = Method.resolve(inverter), conform(seed, Seed, "seed")
    images, steps = conform(images, Iterations, "images"), conform(steps, Count, "steps")
    pair_steps = conform(pair_steps, Index | None, "pair_steps")
    limits = conform(min_score, NonNegative, "min_score"), conform(max_ratio, Share, "max_ratio")
    placement = Placement.start(conform(devices, Count | None, "devices"), most=16)
    model, weights, clean = _subject(model, variables, data)
    shape, classes = model.input_shape, model.num_classes
    require(len(shape) == 3, f"scan needs images, not inputs of shape {shape}.")
    require(classes <= MAX_CLASSES, f"scan takes up to {MAX_CLASSES:,} classes, not {classes:,}.")
    require(
        clean.inputs.shape[1:] == shape and clean.labels.max() < classes,
        f"The model takes inputs of shape {shape} in {classes} classes, but the data has the shape "
        f"{clean.inputs.shape[1:]} and labels up to {clean.labels.max()}.",
    )
    if pair_steps is None:
        pair_steps = _PAIR_STEPS if classes <= _MOST_PAIRED_CLASSES else 0

    clean = _some_of_each(clean, images, seed)
    weights, clean = placement.put((weights, clean))
    searcher = Searcher(model, weights, clean, method, placement)
    class_key, pair_key = jax.random.split(jax.random.key(np.uint32(seed)))
    found = searcher.towards_each_class(class_key, steps)
    sizes = np.asarray(found.size, float)
    settings = {"inverter": method.spell(), "images": images, "steps": steps, "seed": seed}
    return Scan(
        flagged=anomaly.flagged(sizes, *limits),
        sizes=sizes,
        scores=anomaly.anomaly_scores(sizes),
        triggers=found.trigger,
        distances=searcher.distances(pair_key, pair_steps, found) if pair_steps else None,
        settings=settings
        | {"pair_steps": pair_steps, "min_score": limits[0], "max_ratio": limits[1]},
    )


def _subject(given: Any, variables: Any, data: Any) -> tuple[Model, Weights, Samples]:
    if variables is None and isinstance(given, str | os.PathLike | Result):
        run = given if isinstance(given, Result) else load(given)
        weights = run.trained_weights()
        return run.model, weights, run.source.dataset().test if data is None else _clean(data)
    require(data is not None, "scan needs clean images: give data=(images, labels).")
    clean = _clean(data)
    shape, classes = clean.inputs.shape[1:], int(clean.labels.max()) + 1
    if is_nnx(given) and not isinstance(given, type):
        variables = given if variables is None else variables
    elif variables is None:
        require(
            callable(given) and not isinstance(given, nn.Module | type),
            "scan takes a run, a linen module with its variables, or a function of images.",
        )
        classes = jax.eval_shape(given, jax.ShapeDtypeStruct((2, *shape), np.float32)).shape[-1]
        return Model(_Function(given), shape, classes).checked(), Weights({}, {}), clean
    model = Model.resolve(given, shape, classes)
    return (
        model,
        weight_files.fitted(model, variables, "variables"),
        clean,
    )


class _Function(nn.Module):
    function: Callable[[jax.Array], jax.Array]

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.function(images)


def _clean(data: Any) -> Samples:
    if isinstance(data, tuple | list) and len(data) == 2:
        return checked_samples(data[0], data[1], "clean")
    return sources.load(data).test


def _some_of_each(clean: Samples, count: int, seed: int) -> Samples:
    order = np.random.default_rng(seed).permutation(len(clean.labels))
    labels = clean.labels[order]
    return clean.take(np.concatenate([order[labels == y][:count] for y in np.unique(labels)]))
