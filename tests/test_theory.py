import math

import numpy as np
import plain
import pytest

from fljax.inversion import theory


def problem(seed):
    rng = np.random.default_rng(seed)
    count, width, classes = rng.integers((1, 1, 2), 9)
    weights, change = rng.normal(size=(2, width, classes)) * 10 ** rng.uniform(-3, 1, (2, 1, 1))
    return rng.normal(size=(count, width)), rng.integers(classes, size=count), weights, change


def loss(x, y, weights):
    return -np.log(plain.softmax(x @ weights)[np.arange(len(x)), y])


def test_the_worked_example():
    x, y, weights, change = [[1, 2]], [0], np.zeros((2, 2)), np.eye(2)
    assert np.concatenate(theory.loss_bounds(x, y, change)).tolist() == [0, 1]
    assert theory.convex_bound(x, y, weights, change) == 0.5
    growth = theory.losses(x, y, change) - theory.losses(x, y, weights)
    assert growth[0] == pytest.approx(0.620115, abs=1e-6)
    assert theory.certified_radius(x, 0, change) == 0.5
    assert math.isnan(theory.theorem_2_radius(x, 0, change))


def test_theorem_1_and_the_convex_bound_hold_for_each_sample():
    for seed in range(500):
        x, y, weights, change = problem(seed)
        growth = loss(x, y, weights + change) - loss(x, y, weights)
        lower, upper = theory.loss_bounds(x, y, change)
        chain = [lower, theory.convex_bound(x, y, weights, change), growth, upper]
        assert (np.diff(chain, axis=0) >= -1e-9).all() and (lower <= 0).all()


@pytest.mark.parametrize("bias", [False, True])
def test_the_certified_radius_is_sound_and_tight(bias):
    for seed in range(200):
        x, _, _, change = problem(seed)
        x = np.c_[np.abs(x), np.ones((len(x), int(bias)))]
        change = np.vstack([change, *change[:1] * bias])[: x.shape[1]] if bias else change
        change[:, 0] = change.min(axis=1) - 0.1  # Hardening lowers the target's logit.
        radius = theory.certified_radius(x, 0, change, bias=bias)
        corners = -np.sign(change - change[:, :1]).T[1:]
        corners[:, -1] *= not bias
        for factor, holds in ((0.999, True), (1.001, False)):
            moved = (x[:, None] + factor * radius * corners).reshape(-1, x.shape[1])
            assert (theory.loss_bounds(moved, 0, change).lower == 0).all() == holds


def test_theorem_2_follows_its_formula_and_certifies_nothing():
    for seed in range(100):
        z, y, weights, _ = problem(seed)
        change, classes = theory.hardening_step(z, y, weights, 0.1), np.eye(weights.shape[1])
        expected = 0.1 * z.T @ (classes[y] - plain.softmax(z @ weights))
        np.testing.assert_allclose(change, expected, atol=1e-12)
        differences = classes[0] - classes[(z @ change).argmin(axis=1)]
        g = sum(change @ row for row in differences)
        if g.any():
            alpha = -np.sum(z @ change * differences) / (np.sign(g) @ g)
            assert theory.theorem_2_radius(z, 0, change) == pytest.approx(alpha) and alpha < 0


def test_the_counts_of_rejected_samples_bracket_the_true_one():
    assert theory.extra_rejections([0.1, 0.5, 0.9, 2], [1, 0.1, 0, -2], 0.5) == 0
    assert theory.extra_rejections([0.1, 0.5, 0.9], [1, 0.3, 0], 0.5) == 2
    for seed in range(100):
        x, y, weights, change = problem(seed)
        before, after = loss(x, y, weights), loss(x, y, weights + change)
        true = np.sum(np.exp(-after) < 0.3) - np.sum(np.exp(-before) < 0.3)
        least, most = (
            theory.extra_rejections(before, b, 0.3) for b in theory.loss_bounds(x, y, change)
        )
        assert least <= true <= most


@pytest.mark.parametrize("labels", [[2], [-1], [0, 1], [0.5]])
def test_labels_that_do_not_fit_are_refused(labels):
    with pytest.raises(ValueError, match="abels"):
        theory.loss_bounds([[1, 2]], labels, np.eye(2))
