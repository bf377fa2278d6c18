"""What a run needs of each device, as far as shapes tell before anything is compiled."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fljax.data import Dataset
from fljax.engine.plan import Plan
from fljax.models import Model, Weights

_COPIES_OF_UPDATES = 3  # As trained, by columns, and in sampled order.
_COPIES_IN_TRAINING = 5  # Weights, momentum, gradient, and a step's new weights and momentum.
_SHARE_FOR_CHUNK = 0.5  # Of the free memory. The rest is for what this estimate misses.
_SAMPLES_AT_ONCE = 8192  # Wider chunks gain little, and more of their clients wait for the largest.
_MOST_ROUNDS, _SHARE_FOR_SNAPSHOTS = 32, 0.02


def require_fit(plan: Plan, dataset: Dataset) -> None:
    """Refuses what certainly cannot fit. Activations are known only after compiling."""
    parts = _resident(plan, dataset)
    plan.placement.require_memory(sum(parts.values()), max(parts, key=parts.__getitem__))


def chunk_size(plan: Plan, dataset: Dataset, free: int) -> int:
    """How many clients an accelerator with this many free bytes should train at once."""
    batch, share = plan.recipe.batch_size, _share(plan)
    room = _SHARE_FOR_CHUNK * (free - sum(_resident(plan, dataset).values()))
    most = max(min(int(room // _training_bytes(plan.model, batch)), _SAMPLES_AT_ONCE // batch), 1)
    most = 1 << (most.bit_length() - 1)  # So that a little more free memory changes nothing.
    return -(-share // -(-share // most))  # Chunks of equal size leave the least padding.


def rounds_at_once(plan: Plan, limit: int) -> int:
    """How many rounds a dispatch may hold. It keeps each one's model, for evaluation."""
    affordable = int(_SHARE_FOR_SNAPSHOTS * limit // _bytes(plan.model.shapes))
    return max(min(affordable, _MOST_ROUNDS), 1)


def _resident(plan: Plan, dataset: Dataset) -> dict[str, int]:
    """The bytes that stay on a device throughout a round, by their remedy."""
    setup, model = plan.setup, _bytes(plan.model.shapes)
    own = _bytes(jax.eval_shape(lambda: plan.defense.init_client(setup)))
    states = setup.num_clients * own + _bytes(jax.eval_shape(lambda: plan.aggregator.init(setup)))
    # A round takes out the state of each of its clients, and makes a new one beside it.
    states += 2 * _share(plan) * own
    rows = 1 if plan.streams else _share(plan)
    fewer_rows = (
        "Lower clients_per_round, or add devices. fedavg and clipping at a fixed tau keep no "
        "updates, unless the attack crafts them."
    )
    return {
        "Use less data: each device holds all of it.": _bytes((dataset.train, dataset.test)),
        "Use a smaller model." if plan.streams else fewer_rows: _COPIES_OF_UPDATES * rows * model,
        "Lower clients: the method keeps state for each.": states,
    }


def _share(plan: Plan) -> int:
    return -(-plan.setup.clients_per_round // len(plan.placement.devices))


@functools.lru_cache(maxsize=16)
def _training_bytes(model: Model, batch_size: int) -> int:
    """Of one client's step: its copies of the weights, and activations with their gradients."""

    def saved(weights: Weights, inputs: jax.Array) -> Any:
        def logits(params: Any) -> jax.Array:
            mask, current = jnp.ones(batch_size, bool), weights._replace(params=params)
            return model.training_logits(jax.random.key(0), current, inputs, mask)[0]

        return jax.vjp(logits, weights.params)[1]

    inputs = jax.ShapeDtypeStruct((batch_size, *model.input_shape), jnp.float32)
    activations = _bytes(jax.eval_shape(saved, model.shapes, inputs))
    return _COPIES_IN_TRAINING * _bytes(model.shapes) + 2 * activations


def _bytes(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
