"""Sorting networks and blocked matrices, against NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import plain_rules as plain
import pytest
from helpers import ONE_SHOT_ATTACKS, ONE_SHOT_RULES, assert_close

from fljax import aggregators, attacks
from fljax.kernels import matrix, selection, sorting
from fljax.kernels.matrix import Matrix
from fljax.kernels.sorting import Window, above_rank

LARGEST = sorting._LARGEST_FUSED


@pytest.mark.parametrize("count", range(1, 15))
def test_the_network_sorts_all_zeros_and_ones_and_so_everything(count):
    columns = np.array(list(itertools.product([0, 1], repeat=count)), np.uint32).T
    np.testing.assert_array_equal(jax.jit(sorting._sort)(columns), np.sort(columns, axis=0))


@pytest.mark.parametrize("count", [65, 1025, 33_000])
def test_the_search_finds_the_key_that_a_sort_does(count):
    rng = np.random.default_rng(count)
    edges = np.uint32([0, 1, 2**15 - 1, 2**15, 2**16 - 1, 2**16, 2**31 - 1, 2**31, 2**32 - 1])
    anything = rng.integers(2**32, size=(count, 4), dtype=np.uint32)
    keys = np.hstack([anything, anything >> 14, rng.choice(edges, (count, 4))])
    search = jax.jit(lambda keys, rank: selection.at_rank(selection.grouped(keys), rank))
    for rank in (0, count - 1, *rng.integers(count, size=8).tolist()):
        np.testing.assert_array_equal(search(keys, rank), np.sort(keys, axis=0)[rank])


def test_a_tall_median_is_exact_and_ignores_outliers_of_any_size():
    rows = np.random.default_rng(0).normal(size=(100, 50)).astype(np.float32)
    rows[:30], rows[30:40], rows[:, 0] = 3e38, -np.inf, 1.5
    median = jax.jit(lambda mask: Window.median(mask).mean(rows))
    for count in (100, 99):
        np.testing.assert_array_equal(median(np.arange(100) < count), np.median(rows[:count], 0))
    assert not median(np.zeros(100, bool)).any()


@pytest.mark.parametrize("count", [2, 7, 33, LARGEST + 1, 1000])
def test_windows_are_means_over_ranks_in_both_formulations(count):
    rng = np.random.default_rng(count)
    rows = np.round(rng.normal(size=(count, 150)) * 8).astype(np.float32)  # With many ties.

    @jax.jit
    def measure(rows, mask, f):
        windows = (Window.trimmed(mask, f), Window.nearest(mask, mask.sum() - f))
        return [(window.mean(rows), window.shares(rows)) for window in windows]

    for _ in range(5):
        mask = rng.permutation(count) < rng.integers(1, count + 1)
        f = rng.integers((mask.sum() + 1) // 2)
        expected = (plain.trimmed_mean(rows[mask], f), plain.near_median(rows[mask], sum(mask) - f))
        got = measure(np.where(mask[:, None], rows, np.nan), mask, f)
        for (mean, shares), exact in zip(got, expected, strict=True):
            assert_close(mean, exact)
            assert_close((shares * rows).sum(0), exact)


def test_a_threshold_is_the_one_that_a_sort_finds():
    values = np.round(np.random.default_rng(0).normal(size=300), 1).astype(np.float32)
    values[:4] = -0.0, 0.0, np.inf, -np.inf
    marked = jax.jit(jax.vmap(above_rank, (None, 0)))(values, np.arange(301))
    assert marked[0].all()
    np.testing.assert_array_equal(marked[1:], values > np.sort(values)[:, None])


@pytest.mark.parametrize("width", [1, 16, 17, 48, 101])
def test_a_recipe_gives_the_same_in_blocks_of_any_fit(width, monkeypatch):
    monkeypatch.setattr(matrix, "_CPU_CELLS", 1)
    rows = np.random.default_rng(0).normal(size=(4, width)).astype(np.float32)
    rows[2], mask, weights = np.nan, np.arange(4) != 2, np.float32([1, 2, 3, 4])
    recipe = Matrix.of(jnp.asarray(rows)).masked(mask).map(jnp.subtract, jnp.asarray(rows[0]))
    expected = np.nan_to_num(rows) - rows[0]
    assert_close(recipe.stored(), expected)
    assert_close(recipe.combine(weights), weights @ expected)
    assert_close(recipe.squared_norms(), np.square(expected).sum(1))


def extra_memory(call, count, width):
    """As a share of the input. Compiling allocates nothing."""
    rows, vector = (
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((count, width), (width,))
    )
    analysis = jax.jit(call).lower(rows, vector).compile().memory_analysis()
    return analysis.temp_size_in_bytes / (4 * count * width)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("rule", ["median", "meamed", "chain(arc, median)"])
def test_the_largest_network_is_still_fused_into_one_pass(rule):
    assert extra_memory(lambda rows, _: aggregators.get(rule)(rows), LARGEST, 10**6) < 0.05


ARGUMENTS = {"robust_lr": "(4)", "smea": "(3)", "chain": "(arc, bucketing, median)"}
RULES = [name + ARGUMENTS.get(name, "") for name in ONE_SHOT_RULES]


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("rule", [*RULES, "bulyan(base=trimmed_mean)"])
def test_no_rule_needs_half_its_input_again(rule):
    def call(rows, vector):
        return aggregators.get(rule)(rows, root=vector, global_model=vector)

    assert extra_memory(call, 30, 9_236_618) < 0.5


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize("attack", ONE_SHOT_ATTACKS)
def test_no_attack_needs_half_its_input_again(attack):
    def call(rows, vector):
        return attacks.get(attack).step(rows, rule="median", global_model=vector)

    assert extra_memory(call, 30, 9_236_618) < 0.5
