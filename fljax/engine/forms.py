"""The ways in which an accelerator can run its clients' convolutions, and which one it should."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fljax.data import Samples
from fljax.engine.plan import Plan
from fljax.engine.workload import clients_of_a_device
from fljax.kernels.lanes import in_use
from fljax.models import Weights
from fljax.runtime.timing import Trial
from fljax.training import ClientData
from fljax.training.local import fit

FIXED = "products"  # Where runs must repeat exactly. On an H100 it is the fastest for every model.
_FORMS: dict[str, dict[str, Any]] = {
    "grouped": {},  # One call of cuDNN for all lanes.
    FIXED: {"by_products": True},
    "one lane": {"most": 1},  # cuDNN's plain convolutions are its best.
}
_LARGE_STEP = 2  # If this many lanes fill the device, one may do.


def candidates(plan: Plan) -> list[str]:
    """A CPU has none, and so has a model without convolutions."""
    lanes = plan.placement.lanes
    if lanes is None or not any(layer.kind == "conv" for layer in plan.model.layers):
        return []
    return [name for name in _FORMS if name != "one lane" or lanes.fewest <= _LARGE_STEP]


def in_form(plan: Plan, name: str | None) -> Plan:
    """The plan that runs in this form."""
    if name is None or plan.placement.lanes is None:
        return plan
    lanes = plan.placement.lanes._replace(**_FORMS[name])
    return dataclasses.replace(plan, placement=dataclasses.replace(plan.placement, lanes=lanes))


def trial(plan: Plan, runs: int) -> Trial:
    """A block of plain steps in each form, in the lanes that so many such runs fill."""
    placement, model, size = plan.placement, plan.model, plan.recipe.batch_size
    lanes = placement.lanes
    assert lanes is not None
    width = lanes.width(runs * min(clients_of_a_device(plan), placement.chunk_size))
    rows = jnp.arange(lanes.block * size) % size
    key, shape = jax.random.key(0), (size, *model.input_shape)
    inputs = jax.random.uniform(key, shape).astype(model.task.dtype)
    samples = Samples(inputs, jnp.arange(size) % model.num_classes)

    def train(weights: Weights, samples: Samples, key: jax.Array) -> Weights:
        data = ClientData(samples, rows, jnp.int32(len(rows)))
        return fit(key, model, weights, data, dataclasses.replace(plan.recipe, epochs=1))

    def lower(name: str) -> Any:
        with in_use(lanes._replace(share=1.0, **_FORMS[name])):
            return jax.jit(jax.vmap(train, (None, None, 0))).lower(*arguments)

    arguments = (jax.jit(model.init)(key), samples, jax.random.split(key, width))
    trials = {name: functools.partial(lower, name) for name in candidates(plan)}
    precision = (model.precision, jax.config.values["jax_default_matmul_precision"])
    subject = (placement.devices[0].device_kind, model.layers, model.shapes, precision, size, width)
    return Trial(repr(subject), trials, arguments)
