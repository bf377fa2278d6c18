"""A loop in shared lanes gives what each instance gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fljax.kernels import lanes
from fljax.kernels.lanes import Lanes

MODULUS = 1009


def by_hand(count, factor, offset):
    """The result depends on the order of the steps."""
    value = 1
    for index in range(count):
        value = (value * factor + index + offset) % MODULUS
    return value


def in_lanes(count, factor, offset):
    return lanes.loop(count, lambda index, value: (value * factor + index + offset) % MODULUS, 1)


@pytest.mark.parametrize(
    "given", [Lanes(), Lanes(most=1), Lanes(0.3, block=4), Lanes(0.6, 2, 5, 8)]
)
def test_the_instances_of_two_vmaps_share_the_lanes(given):
    rng = np.random.default_rng(0)
    with lanes.in_use(given):
        program = jax.jit(jax.vmap(jax.vmap(in_lanes, (0, 0, None)), (0, None, 0)))
        for most in (1, 3, 9, 40) * 5:
            counts = rng.integers(-1, most, (3, 4))
            factors, offsets = rng.integers(2, 99, 4), rng.integers(99, size=3)
            expected = np.vectorize(by_hand)(counts, factors, offsets[:, None])
            np.testing.assert_array_equal(program(counts, factors, offsets), expected)


def test_loops_nest_and_a_python_number_takes_the_bodys_type():
    def outer(count):
        return lanes.loop(count, lambda index, total: total + 0.5 * in_lanes(index, 3, count), 0)

    with lanes.in_use(Lanes(0.5, block=2)):
        found = jax.vmap(outer)(jnp.arange(6))
    assert found.tolist() == [sum(by_hand(i, 3, n) / 2 for i in range(n)) for n in range(6)]


def test_uneven_instances_take_fewer_turns_than_lanes_of_their_own():
    counts, turns = np.array([12, 1, 2, 3, 4, 2, 0, 12, 6, 6]), []

    def body(index, value):
        jax.debug.callback(lambda _: turns.append(1), value)
        return value + 1

    with lanes.in_use(Lanes(0.4)):
        done = jax.vmap(lambda count: lanes.loop(count, body, 0))(counts)
    jax.effects_barrier()
    assert done.tolist() == counts.tolist() and len(turns) == counts.sum()
