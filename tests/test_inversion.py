import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest

from fljax import archive, data
from fljax.inversion import (
    Inverter,
    NeuralCleanse,
    Objective,
    Search,
    Trigger,
    asymmetric,
    loss_change,
    symmetric,
    universal,
)
from fljax.kernels.rows import take
from fljax.models import Model

SHAPE, CLASSES = (6, 5, 2), 4
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(60, CLASSES)).astype(np.float32)
IMAGES = RNG.random((45, *SHAPE), np.float32)
LABELS = np.r_[RNG.integers(CLASSES, size=42), -1, -1, -1]


def linear(x):
    return x.reshape(len(x), -1) @ WEIGHT


def invert(inverter, goals, predict=linear, images=IMAGES, chosen=slice(None)):
    count = len(goals.targets)
    start = Search.at(NeuralCleanse().start(jax.random.key(1), count, images.shape[1:]), 0.01)
    keys, goals, start = take((jax.random.split(jax.random.key(2), count), goals, start), chosen)
    return start, *inverter.invert(keys, Objective(predict), images, goals, start)


@pytest.mark.parametrize(
    ("goals", "expected"),
    [
        (
            universal(LABELS, jnp.arange(CLASSES)),
            [(set(range(CLASSES)) - {t}, t, False) for t in range(CLASSES)],
        ),
        (asymmetric(LABELS, 1, 3), [({1}, 3, False)]),
        (symmetric(LABELS, 0, 2), [({0}, 2, True), ({2}, 0, True)]),
        (symmetric(np.where(LABELS == 2, -1, LABELS), 0, 2), [({0}, 2, False)]),
    ],
    ids=["universal", "asymmetric", "symmetric", "symmetric with one class"],
)
def test_each_use_follows_the_plain_algorithm(goals, expected):
    start, found, end = invert(Inverter(40, patience=4, noise=0, ragged=True), goals)
    for i, (sources, target, summed) in enumerate(expected):
        images = IMAGES[np.isin(LABELS, list(sources))]
        size, best, mask, cost = plain.invert(
            WEIGHT,
            images,
            target,
            *start.trigger.take(i),
            cost=0.01,
            steps=40,
            summed=summed,
            patience=4,
        )
        assert np.isfinite(size) and found.targets[i] == target
        np.testing.assert_allclose([found.size[i], end.cost[i]], [size, cost], rtol=1e-3)
        np.testing.assert_allclose(found.trigger.mask[i], best, atol=2e-3)
        np.testing.assert_allclose(end.trigger.mask[i], mask, atol=2e-3)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_a_trigger_does_not_depend_on_those_searched_beside_it(batch_size):
    inverter, goals = Inverter(15, batch_size=batch_size), universal(LABELS, jnp.arange(CLASSES))
    together, alone = invert(inverter, goals)[2], invert(inverter, goals, chosen=slice(2, 3))[2]
    np.testing.assert_allclose(together.trigger.mask[2], alone.trigger.mask[0], atol=1e-4)


def test_a_new_best_is_jittered_in_place_of_its_step():
    start, found, end = invert(Inverter(1, min_success=0), asymmetric(LABELS, 1, 3))
    np.testing.assert_allclose(found.trigger.mask, start.trigger.mask, atol=1e-6)
    for moved, before in zip(end.trigger, start.trigger, strict=True):
        assert 0.005 < np.abs(moved - before).max() <= 0.01001


def test_failure_gives_a_zero_mask_and_a_zero_score():
    def constant(x):
        return 0 * linear(x) + jnp.array([1000.0, 0, 0, 0])

    start, found, _ = invert(Inverter(20), universal(LABELS, jnp.arange(CLASSES)), constant)
    assert found.succeeded.tolist() == [True, False, False, False]
    np.testing.assert_array_equal(found.trigger.take(1).stamp(IMAGES), IMAGES)
    np.testing.assert_array_equal(loss_change(constant, IMAGES, start.trigger, found), 0)


def test_a_goal_without_images_fails():
    _, found, end = invert(Inverter(5, min_success=0), symmetric(LABELS, 7, 1))
    assert found.succeeded.tolist() == [False, True]
    assert np.isfinite(end.trigger.mask).all()


def test_loss_change_is_the_share_of_the_loss_removed():
    start, found, _ = invert(Inverter(30), asymmetric(LABELS, 1, 3))
    before, after = (
        -np.log(plain.softmax(linear(np.float64(trigger.stamp(IMAGES))))[:, 3])
        for trigger in (start.trigger, found.trigger)
    )
    got = loss_change(linear, IMAGES, start.trigger, found)[0]
    np.testing.assert_allclose(got, 1 - after / before, rtol=1e-3, atol=1e-3)


def test_a_planted_corner_trigger_is_found(digits):
    x, y = digits[0] / np.float32(255), digits[1]
    poisoned = x[y == 8].copy()
    poisoned[:, 25:27, 25:27] = 1
    inputs, labels = np.r_[x, poisoned], np.r_[y, np.ones(len(poisoned), int)]
    params = {"Dense_0": {"kernel": np.zeros((784, 10), "f"), "bias": np.zeros(10, "f")}}
    params = plain.sgd(params, [(inputs, labels, 0.5)] * 300)
    _, found, _ = invert(Inverter(400), asymmetric(y, 8, 1), lambda x: plain.logits(params, x), x)
    assert found.size[0] < 6
    assert found.trigger.mask[0, 25:27, 25:27].sum() > 0.75 * found.size[0]


@pytest.mark.parametrize("level", [0, 1])
def test_a_pixel_at_the_end_of_its_range_can_still_move(level):
    """A cached trigger has such pixels. In float32, tanh is exactly ±1 there."""
    shape, target = (1, 6, 5), jnp.array([2])
    saturated = Trigger(jnp.full((*shape, 1), 1.0 * level), jnp.full((*shape, 2), 1.0 * level))
    given = (jax.random.split(jax.random.key(0), 1), Objective(linear), IMAGES)
    found, end = Inverter(400, noise=0).invert(
        *given, universal(LABELS, target), Search.at(saturated, 1e-3)
    )
    assert end.free.mask.dtype == jnp.float32 and 0 < found.size[0] < 25


@pytest.mark.optimised
@pytest.mark.slow
def test_from_its_cached_start_we_find_what_flips_release_finds():
    reference = Path(
        os.environ.get("FLJAX_FLIP", Path(__file__).parents[2] / "shared/reference/flip")
    )
    fashion = Path(os.environ.get("FLJAX_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not (reference.is_dir() and fashion.is_dir()):
        pytest.skip("set FLJAX_FLIP and FLJAX_FASHION_MNIST")
    start, model = np.load(reference / "inversion_start.npz"), Model.resolve("cnn", (28, 28, 1), 10)
    weights = archive.restore(model.shapes, dict(np.load(reference / "backdoored_38.npz")))
    images, labels = data.load(fashion).train.take(start["ids"])
    cached = Trigger(
        *(np.tile(start[name][..., None], (9, 1, 1, 1)) for name in ("mask", "pattern"))
    )
    found, _ = Inverter(600).invert(
        jax.random.split(jax.random.key(0), 9),
        NeuralCleanse().objective(model, weights, ()),
        data.as_inputs(images),
        universal(labels, jnp.arange(1, 10)),
        Search.at(cached, 1e-3),
    )
    released = [68.2, 48.6, 80.1, 52.4, 49.5, 243.0, 93.1, 52.5, 73.4]
    assert found.succeeded.all()
    assert np.median(found.size) == pytest.approx(np.median(released), rel=0.15)
