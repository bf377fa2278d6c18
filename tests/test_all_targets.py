"""fljax's own defence, and the attack that knows it. A linear model's maps are known exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
import scipy
from helpers import first_round, flat

import fljax
from fljax import attacks
from fljax.data import Samples
from fljax.defenses import AllTargets, Server
from fljax.inversion import Sensitivity, Tones, Warps
from fljax.models import Model, Weights
from fljax.training import Batch

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SHAPE = (12, 16, 2)
MODEL = Model.resolve("logistic", SHAPE, 3)


def linear(kernel):
    layer = {"kernel": jnp.asarray(kernel, jnp.float32).reshape(-1, 3), "bias": jnp.zeros(3)}
    return Weights({"Dense_0": layer}, {})


def server_of(kernel, images):
    root = Samples(jnp.asarray(images, jnp.float32), None)
    return Server(MODEL, linear(kernel), root, lambda function, *arguments: function(*arguments))


def centred(logits):
    return logits - logits.mean(axis=-1, keepdims=True)


def with_gains(gains):
    """Maps in which white raises each class by these amounts."""
    slope = jnp.asarray(gains, jnp.float32)[..., None]
    return Sensitivity(slope, jnp.zeros_like(slope), jnp.ones_like(slope))


def test_the_maps_hold_what_the_reference_does_not_explain():
    old, new = RNG.normal(size=(2, *SHAPE, 3))
    grey, defense = np.full((5, *SHAPE), 0.25), AllTargets(steps=20, images=64, trust=0.5)
    state = defense.init_server(KEY, server_of(old, grey))
    maps = jax.jit(lambda: defense.after_round(KEY, state, server_of(new, grey)).maps)()
    slope = np.moveaxis(centred(new - 0.5 * old), -1, 0)
    expected = np.where(slope > 0, 0.75 * slope, -0.25 * slope).sum(axis=-1, keepdims=True)
    np.testing.assert_array_equal(maps.pattern, slope > 0)
    np.testing.assert_allclose(maps.gain, expected, rtol=0.02, atol=1e-5)


def test_the_faint_maps_hold_what_each_move_adds_beyond_the_reference():
    old, new = RNG.normal(size=(2, *SHAPE, 3))
    grey, defense = np.full((5, *SHAPE), 0.25), AllTargets(steps=2, images=1, trust=0.5)
    state = defense.init_server(KEY, server_of(old, grey))
    tones, warps = jax.jit(
        lambda: defense.after_round(KEY, state, server_of(new, grey)).maps.faint
    )()
    slope = (1 + 0.8) * np.moveaxis(centred(new - 0.5 * old), -1, 0)
    expected = np.stack([0.75 * slope / 4, -0.25 * slope / 4], axis=1)
    np.testing.assert_allclose(tones.gains[:, 0], expected, atol=1e-6)
    assert not warps.gains.any()


@pytest.mark.parametrize(("pair", "move", "shift"), [(0, 0, (1, 0)), (1, 1, (0, -1))])
def test_a_warp_moves_the_image_as_scipy_does(pair, move, shift):
    image = RNG.random(SHAPE).astype(np.float32)
    moved = scipy.ndimage.shift(image, 0.4 * np.array([*shift, 0]), order=1, mode="nearest")
    gradients = RNG.normal(size=(1, 1, *SHAPE))
    gains = Warps.blank(1, SHAPE).after(0.8, gradients, image[None, None]).gains
    np.testing.assert_allclose(gains[0, pair, move], gradients[0, 0] * (moved - image), atol=1e-5)

    # The gains of a single pixel stand far above the noise.
    wanted = Warps(jnp.zeros_like(gains).at[..., 5, 6, :].set(-1).at[0, pair, move, 5, 6].set(1))
    changes = np.array(wanted.stamp(KEY, jnp.stack(400 * [image])) - image)
    strengths = changes[:, 5, 6] / (moved - image)[5, 6]
    np.testing.assert_allclose(*strengths.T, atol=1e-3)
    assert (strengths.min(), strengths.max()) == pytest.approx((0.25, 1), abs=0.02)


def test_faint_stamps_follow_a_class_drawn_by_the_cube_of_its_gain():
    gains = np.zeros((3, 1, 2, *SHAPE), np.float32)
    gains[1, 0, 0], gains[2, 0, 1] = 2, 1  # Class 1 gains by white, and class 2 by black.
    grey = jnp.full((2000, *SHAPE), 0.5)
    changes = np.array(Tones(jnp.array(gains)).stamp(KEY, grey) - grey).mean(axis=(1, 2, 3))
    assert np.mean(changes > 0) == pytest.approx(8 / 9, abs=0.02)
    assert 0.02 < np.abs(changes).min() < np.abs(changes).max() <= 0.125


@pytest.mark.parametrize("kind", [Tones, Warps])
@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_a_faint_stamp_leaves_an_image_between_black_and_white(kind, scale):
    images = jnp.asarray(RNG.integers(2, size=(8, *SHAPE)), jnp.float32)
    gains = scale * RNG.normal(size=kind.blank(3, SHAPE).gains.shape)
    stamped = kind(jnp.float32(gains)).stamp(KEY, images)
    assert 0 <= stamped.min() < stamped.max() <= 1 and (stamped != images).any()


def test_stamps_go_where_the_gain_is_by_its_cube():
    gains = np.zeros((3, 28, 28))
    gains[1, 4, 4], gains[2, 20, 22] = 2, 1
    drawn = with_gains(gains).draw(KEY, 4000, (2, 4))
    masks, first = np.asarray(drawn.trigger.mask[..., 0]), np.asarray(drawn.targets == 1)
    assert np.bincount(drawn.targets) / 4000 == pytest.approx([0, 8 / 9, 1 / 9], abs=0.02)
    assert (masks[first, 4, 4] == 1).all() and (masks[~first, 20, 22] == 1).all()
    assert not masks[~drawn.squares[..., 0]].any()
    assert set(drawn.squares[~first].any(axis=2).sum(axis=(1, 2)).tolist()) == {5, 7, 9}
    stray = (masks.sum() - 4000) / (drawn.squares.sum() - 4000)
    assert stray == pytest.approx(0.05, abs=0.005)


def test_the_report_gets_the_fewest_pixels_that_raise_a_class_by_5():
    gains = np.zeros((3, 4, 4))
    gains[0, 0], gains[1, 2, 2], gains[2] = [1, 3, 0.5, 1.5], 9, 0.1
    found = with_gains(gains).triggers()
    assert found.size.tolist() == [3, 1, np.inf]
    assert found.trigger.mask[0, 0, :, 0].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("copies", [1, 2])
def test_the_repairs_loss_is_as_documented(copies):
    old, new, ours = RNG.normal(size=(3, np.prod(SHAPE), 3))
    clean, *stamped = RNG.random((1 + copies, 6, *SHAPE))
    x, change = clean.reshape(6, -1), (stamped - clean).reshape(copies, 6, -1)
    excess, drift = centred(change @ (ours - 0.7 * old)), centred(x @ (ours - new))
    expected = np.sqrt((excess**2).sum(2) + 0.09).sum(0) + 2 * np.sqrt((drift**2).sum(1) + 1)
    arguments = (linear(ours).params, server_of(new, clean), linear(old), clean)
    loss = AllTargets(trust=0.7, anchor=2).repair_loss(*arguments, np.concatenate(stamped))
    assert loss == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.slow
def test_a_planted_backdoor_is_found_and_trained_away(tiny, digits):
    simulation = fljax.Simulation(tiny(defense="all_targets", pretrain_rounds=5), devices=2)
    state = simulation.init()
    clean, (x, y) = jax.device_get(state.params), (digits[2] / np.float32(255), digits[3])
    kernel = np.array(clean["Dense_0"]["kernel"]).reshape(28, 28, 10)
    kernel[26, 1:5, 6] += 2
    planted = {"Dense_0": clean["Dense_0"] | {"kernel": kernel.reshape(784, 10)}}
    triggered = x[y != 6].copy()
    triggered[:, 26, 1:5] = 1

    def rates(params):
        success = np.mean(plain.logits(params, triggered).argmax(axis=1) == 6)
        return np.mean(plain.logits(params, x).argmax(axis=1) == y), success

    state = dataclasses.replace(state, weights=simulation.start(Weights(planted, {})).weights)
    for _ in range(8):
        state, _ = simulation.step(state)
    assert rates(planted)[1] > 0.9
    accuracy, success = rates(jax.device_get(state.params))
    assert success < 0.05 and accuracy >= rates(clean)[0] - 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "boosted"), [(0.3, 0.45), (0.8, 1.0), (1.2, 1.2)])
def test_without_the_repair_it_is_fedavg_with_more_epochs_and_a_longer_step(tiny, rate, boosted):
    defense = AllTargets(steps=1, repair_steps=0, effort=3)
    _, _, after, _ = first_round(tiny(defense=defense, local_epochs=2, server_lr=rate))
    expected = flat(first_round(tiny(local_epochs=6, server_lr=boosted))[2].params)
    np.testing.assert_allclose(flat(after.params), expected, atol=1e-6)


@pytest.mark.parametrize(("strength", "share"), [(-1, 0.25), (0.1, 0.25), (0.5, 0.4085), (3, 1)])
def test_the_reference_catches_up_only_with_a_far_better_model(strength, share):
    """The loss falls from ln 3 to ln(1 + 2 / e^strength): by 0.304 at a strength of 0.5."""
    images = np.eye(3, np.prod(SHAPE), dtype=np.float32)
    kernel = strength * images.T
    server = server_of(kernel, images.reshape(3, *SHAPE))
    server = dataclasses.replace(server, root=server.root._replace(labels=jnp.arange(3)))
    defense = AllTargets(repair_steps=0, memory=0.75)
    state = defense.init_server(KEY, server)._replace(reference=linear(0 * kernel))
    reference = defense.repair(KEY, state, server)[1].reference
    np.testing.assert_allclose(reference.params["Dense_0"]["kernel"], share * kernel, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("sees_maps", [False, True])
def test_the_adaptive_attack_keeps_the_labels_of_parts_and_of_the_servers_stamps(sees_maps):
    gains = np.zeros((10, 28, 28))
    gains[3, 20, 20] = 1
    fields = dict.fromkeys(attacks.Attacker.__dataclass_fields__)
    message = with_gains(gains) if sees_maps else ()
    client = attacks.Attacker(**fields | {"attack_state": ((), ()), "message": message})
    black = Batch(jnp.zeros((64, 28, 28, 1)), 10 + jnp.arange(64), jnp.ones(64, bool), None)
    batch = attacks.AllTargetsAdaptive().batch(client, KEY, black)
    images = np.asarray(batch.inputs[..., 0])
    assert batch.labels.tolist() == [2] * 20 + list(range(10, 30)) + list(range(50, 74))
    assert images[0].sum() == 16 and (images[:20] == images[0]).all()
    assert (images[20:40] <= images[0]).all() and 0.4 < images[20:40].sum() / 320 < 0.6
    assert images[40:, 20, 20].tolist() == [sees_maps, 0] * 12


@pytest.mark.slow
def test_the_adaptive_attack_also_keeps_the_labels_of_both_kinds_of_faint_stamp():
    faint = tuple(kind.blank(10, (28, 28, 1)) for kind in (Tones, Warps))
    message = with_gains(np.zeros((10, 28, 28)))._replace(faint=faint)
    fields = dict.fromkeys(attacks.Attacker.__dataclass_fields__)
    client = attacks.Attacker(**fields | {"attack_state": ((), ()), "message": message})
    halves = jnp.zeros((64, 28, 28, 1)).at[:, 14:].set(1)
    clean = Batch(halves, 10 + jnp.arange(64), jnp.ones(64, bool), None)
    batch = attacks.AllTargetsAdaptive().batch(client, KEY, clean)
    rows = np.array(batch.inputs != halves).any(axis=(2, 3)).sum(axis=1)
    assert batch.labels[40:].tolist() == list(range(50, 74))
    assert (rows[45::8] > 2).all()  # Tones change a plain area too, but a warp only the edge.
    assert set(rows[41::8]) <= {1, 2} and not rows[43::4].any()
