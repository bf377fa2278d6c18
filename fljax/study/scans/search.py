"""The inversions of a scan: towards every class, and between every two."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax.data import Samples, as_inputs
from fljax.inversion import Goals, Inversion, Inverter, Method, Search, universal
from fljax.kernels.rows import join, select, take
from fljax.models import Model, Weights
from fljax.runtime.placement import Placement
from fljax.server import Server

_AT_ONCE = 16  # Targets in one call.
_IMAGES_A_STEP, _PAIR_IMAGES = 32, 8
_FIRST_COST, _PATIENCE = 1e-2, 5


@dataclasses.dataclass(frozen=True)
class Searcher:
    """A frozen model, with clean images of each class."""

    model: Model
    weights: Weights
    clean: Samples
    method: Method
    placement: Placement

    def towards_each_class(self, key: jax.Array, steps: int) -> Inversion:
        """The smallest trigger found that sends the other classes to each class."""
        classes = self.model.num_classes
        size = min(classes, _AT_ONCE)
        parts = [
            self._call(_universal, key, steps, np.minimum(first + np.arange(size), classes - 1))
            for first in range(0, classes, size)
        ]
        return jax.device_get(take(join(*parts), slice(classes)))

    def distances(self, key: jax.Array, steps: int, found: Inversion) -> np.ndarray:
        """A trigger's size for each `[source, target]`: 0 to itself, infinite if none works."""
        rows = [self._call(_from_class, key, steps, (source, found)) for source in found.targets]
        return np.where(np.eye(len(rows), dtype=bool), 0, np.stack(rows))

    def _call(self, program: Any, key: jax.Array, steps: int, given: Any) -> Any:
        arrays = (self.weights, self.clean, self.method, key, steps, given)
        return _run(program, self.model, self.placement, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    program: Any, model: Model, placement: Placement, weights: Weights, clean: Samples, *more: Any
) -> Any:
    images = Samples(as_inputs(clean.inputs), clean.labels)
    return program(Server(model, weights, images, placement.split), *more)


def _universal(
    server: Server, method: Method, key: jax.Array, steps: Any, targets: jax.Array
) -> Inversion:
    """Two searches a target. A bright start wakes units that give no gradient to a grey one."""
    start_key, search_key = jax.random.split(jax.random.fold_in(key, targets[0]))
    count = len(targets)
    fresh = method.start(start_key, 2 * count, server.model.input_shape)
    free, cost = Search.at(fresh, _FIRST_COST)
    start = Search(free._replace(pattern=free.pattern.at[count:].add(1)), cost)
    inverter = Inverter(steps, patience=_PATIENCE, batch_size=_IMAGES_A_STEP, limit=4)
    goals = universal(server.root.labels, jnp.tile(targets, 2))
    found, _ = server.invert(search_key, method, inverter, goals, start)
    grey, bright = take(found, slice(count)), take(found, slice(count, None))
    return select(bright.size < grey.size, bright, grey)


def _from_class(server: Server, method: Method, key: jax.Array, steps: Any, given: Any) -> Any:
    """The sizes from one class to each, starting from the universal triggers."""
    (source, found), labels = given, server.root.labels
    start_key, search_key = jax.random.split(jax.random.fold_in(key, source))
    own = (labels == source) & (jnp.cumsum(labels == source) <= _PAIR_IMAGES)
    goals = Goals(
        own & (found.targets != source)[:, None], found.targets, jnp.zeros(len(found.targets), bool)
    )
    fresh = method.start(start_key, len(found.targets), server.model.input_shape)
    start = Search.at(select(found.succeeded, found.trigger, fresh), _FIRST_COST)
    inverter = Inverter(steps, 0.85, patience=_PATIENCE, batch_size=_PAIR_IMAGES, limit=4)
    return server.invert(search_key, method, inverter, goals, start)[0].size
