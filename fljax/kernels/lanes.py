"""A loop whose instances share a few lanes under `vmap`, so that a short one waits for no other.

Plain `vmap` runs every instance for as long as the longest. Here the steps of all instances are
laid end to end and cut into equal lanes, as in McNaughton, Scheduling with Deadlines and Loss
Functions, 1959. An instance that is cut takes its first steps at the start of one lane and its
last at the end of the lane before, so it is never in both at once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from fljax.kernels.rows import select, take

_Step = Callable[[list[Any], jax.Array, Any], Any]  # Of the constants, an index and a carry.


class Lanes(NamedTuple):
    """How many instances of a loop take a step at once."""

    share: float = 1.0  # Of the instances: their mean length over the longest fills the lanes.
    fewest: int = 1  # With fewer, a step would take no less time.
    most: int = 2**30
    block: int = 1  # Steps between two waits for the host.
    by_products: bool = False  # Whether convolutions are matrix products, and not the library's.

    def width(self, instances: int) -> int:
        return min(max(round(self.share * instances), self.fewest), self.most, instances)

    def length(self, counts: Any) -> Any:
        """The steps of each lane, for instances with these counts. It takes NumPy's arrays too."""
        longest, even = counts.max(), -(-counts.sum() // self.width(len(counts)))
        return -(-even.clip(min=longest) // self.block) * self.block


# Under `in_use(Lanes(...))`, loops are traced for those lanes.
in_use = jax.make_user_context(None)


def by_products() -> bool:
    """Whether the lanes in use want their convolutions as matrix products."""
    return in_use.value is not None and in_use.value.by_products


def loop[Carry](count: Any, body: Callable[[jax.Array, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop` from 0. The instances of all `vmap`s around it share the lanes in use."""
    lanes = in_use.value
    if lanes is None:
        return jax.lax.fori_loop(0, count, body, carry)
    with in_use(lanes._replace(share=1.0)):  # An inner loop has only the instances of one step.
        program, after = jax.make_jaxpr(body, return_shape=True)(jnp.int32(0), carry)
    if _types(after) != _types(carry):  # As in `fori_loop`, a Python number takes the body's type.
        return loop(count, body, jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), carry, after))

    def step(constants: list[Any], index: jax.Array, leaves: Any) -> Any:
        return list(map(jnp.asarray, jax.core.eval_jaxpr(program.jaxpr, constants, index, *leaves)))

    given = (jnp.maximum(count, 0).astype(int), list(program.consts), jax.tree.leaves(carry))
    alone = _shared_loop(step, lanes, [np.zeros(1, int)] * len(program.consts))
    leaves = alone(*jax.tree.map(lambda x: jnp.asarray(x)[None], given))
    return jax.tree.unflatten(jax.tree.structure(carry), take(leaves, 0))


def _types(tree: Any) -> list[Any]:
    return [jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)]


def _shared_loop(step: _Step, lanes: Lanes, owners: list[np.ndarray]) -> Any:
    """The loop of many instances. `owners` has the row that each one reads of each constant."""
    run = custom_vmap(functools.partial(_run, step, lanes, owners))

    @run.def_vmap
    def widen(size: int, batched: Any, counts: jax.Array, constants: Any, carry: Any) -> Any:
        def joined(x: jax.Array, is_batched: bool) -> jax.Array:
            whole = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return jax.lax.collapse(whole, 0, 2)

        def repeated(own: np.ndarray, is_batched: bool) -> np.ndarray:
            stride = own.max() + 1 if is_batched else 0
            return (stride * np.arange(size)[:, None] + own).ravel()

        rows = jax.tree.map(repeated, owners, batched[1])
        constants = jax.tree.map(lambda x, b: joined(x, b) if b else x, constants, batched[1])
        counts, carry = joined(counts, batched[0]), jax.tree.map(joined, carry, batched[2])
        leaves = _shared_loop(step, lanes, rows)(counts, constants, carry)
        return [x.reshape(size, len(x) // size, *x.shape[1:]) for x in leaves], [True] * len(leaves)

    return run


def _run(
    step: _Step, lanes: Lanes, owners: Any, counts: jax.Array, constants: Any, carry: Any
) -> Any:
    width, length = lanes.width(len(counts)), lanes.length(counts)
    axes = [0 if len(x) > 1 else None for x in constants]

    def advance(instances: Any, indices: jax.Array, carry: Any) -> Any:
        own = [_rows(x, rows, instances) for x, rows in zip(constants, owners, strict=True)]
        if width == 1:  # Without `vmap`, convolutions and branches stay as they are written.
            own = [x if axis is None else x[0] for x, axis in zip(own, axes, strict=True)]
            return take(step(own, indices[0], take(carry, 0)), None)
        return jax.vmap(step, (axes, 0, 0))(own, indices, carry)

    def each_in_its_lane(time: jax.Array, carry: Any) -> Any:
        # The body never sees an index past the end, for which it might loop without end.
        after = advance(None, jnp.clip(counts - 1, 0, time), carry)
        return select(time < counts, after, carry)

    def in_turns(time: jax.Array, carry: Any) -> Any:
        instances, indices = _schedule(counts, length, jnp.arange(width) * length + time)
        busy = jnp.minimum(instances, len(counts) - 1)
        after = advance(busy, indices, [_gather(x, busy) for x in carry])
        # Idle lanes write past the end, each to a place of its own.
        places = jnp.where(instances == busy, instances, len(counts) + jnp.arange(width))
        return [
            x.at[places].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)
            for x, new in zip(carry, after, strict=True)
        ]

    def run_block(number: jax.Array, carry: Any) -> Any:
        turn = each_in_its_lane if width == len(counts) else in_turns
        return jax.lax.fori_loop(
            0, lanes.block, lambda i, x: turn(number * lanes.block + i, x), carry
        )

    return jax.lax.fori_loop(0, length // lanes.block, run_block, carry)


def _schedule(counts: jax.Array, length: jax.Array, places: jax.Array) -> Any:
    """The instance at each of these places of the lanes laid end to end, and its step there."""
    ends = jnp.cumsum(counts)
    instances = (places[:, None] >= ends).sum(axis=1)
    start, end = _gather(ends - counts, instances), _gather(ends, instances)
    cut = (start // length + 1) * length
    indices = jnp.where(places >= cut, places - cut, places - start + jnp.maximum(end - cut, 0))
    return instances, jnp.where(instances < len(counts), indices, 0)


def _rows(constant: jax.Array, owners: np.ndarray, instances: Any) -> jax.Array:
    """What these instances read of a constant, or all of them. One that all share has no rows."""
    if len(constant) == 1:
        return constant[0]
    if len(constant) == len(owners):
        return constant if instances is None else _gather(constant, instances)
    return _gather(constant, owners if instances is None else jnp.asarray(owners)[instances])


def _gather(x: jax.Array, rows: Any) -> jax.Array:
    return x.at[rows].get(mode="clip", wrap_negative_indices=False)
