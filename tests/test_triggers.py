"""`patch`, `sig` and `wanet`, and the ways of labelling."""

import jax
import numpy as np
import pytest
import tutorial
from helpers import run
from PIL import Image
from scipy import ndimage

import fljax
from fljax.attacks import Attack, Attacker
from fljax.data import Samples
from fljax.storage.identity import identify
from fljax.training import Batch

CLEAN = Samples(np.random.default_rng(0).random((20, 16, 14, 3), np.float32), np.arange(20) % 5)


def suited(attack):
    return Attack.resolve(attack).suited_to(CLEAN)


def in_tests(attack):
    return jax.device_get(jax.jit(lambda a: a.test_inputs((), CLEAN))(suited(attack)))


def in_training(attack):
    def poison(attack):
        client = Attacker(*[None] * 7, rank=0, num_attackers=1, attack_state=(), boost=1)
        batch = Batch(*CLEAN, np.ones(20, bool), np.arange(20))
        return attack.batch(client, jax.random.key(0), batch)

    return jax.device_get(jax.jit(poison)(suited(attack)))


def test_sig_adds_its_stripes():
    stripes = 0.1 * np.sin(2 * np.pi * 3 * np.arange(14) / 14)[:, None]
    expected = np.clip(CLEAN.inputs + stripes, 0, 1)
    np.testing.assert_allclose(in_tests("sig(delta=0.1, frequency=3)").inputs, expected, atol=1e-6)


def test_wanet_moves_every_image_by_one_smooth_field():
    ramps = np.indices((16, 14), np.float32).transpose(1, 2, 0)
    moved = jax.jit(lambda a: a.plant(Samples(ramps[None], np.zeros(1, int))))(suited("wanet"))
    places = np.moveaxis(moved.inputs[0], 2, 0)
    field = places - np.moveaxis(ramps, 2, 0)
    assert 0.1 < np.abs(field).mean() < 0.3 and np.abs(np.diff(field[:, 1:-1, 1:-1])).max() < 0.3
    expected = ndimage.map_coordinates(CLEAN.inputs[3, ..., 1], places, order=1, mode="nearest")
    np.testing.assert_allclose(in_tests("wanet").inputs[3, ..., 1], expected, atol=1e-5)


def test_wanets_noisy_warps_keep_their_labels():
    batch, warped = in_training("wanet(target=4, poison=0.2, noise=2)"), in_tests("wanet").inputs
    np.testing.assert_allclose(batch.inputs[:4], warped[:4], atol=1e-6)
    for other in (warped, CLEAN.inputs):
        assert (np.abs(batch.inputs - other)[4:12].max(axis=(1, 2, 3)) > 0.1).all()
    np.testing.assert_array_equal(batch.inputs[12:], CLEAN.inputs[12:])
    np.testing.assert_array_equal(batch.labels, [4] * 4 + [*CLEAN.labels[4:]])


@pytest.mark.parametrize("mode", ["RGBA", "RGB", "L", "LA", "P", "1"])
def test_a_patch_is_pasted_as_pillow_would(mode, tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (3, 4, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := tmp_path / "patch.PNG")
    shown = np.asarray(Image.open(file).convert("RGBA")) / 255
    expected = CLEAN.inputs.copy()
    expected[:, 2:5, -4:] += shown[..., 3:] * (shown[..., :3] - expected[:, 2:5, -4:])
    np.testing.assert_allclose(in_tests(f"patch(file='{file}', row=2)").inputs, expected, atol=1e-6)


def test_a_patch_is_scaled_turned_grey_and_known_by_its_pixels(tiny, tmp_path):
    file, identities = tmp_path / "patch.png", []
    for colour in ("red", "blue"):
        Image.new("RGB", (60, 30), colour).save(file)
        with pytest.raises(ValueError, match="scale it with side"):
            fljax.Simulation(tiny(attack=f"patch(file='{file}')"))
        simulation = fljax.Simulation(tiny(attack=f"patch(file='{file}', side=6)"))
        identities.append(identify(simulation))
    mask, pattern = simulation.plan.attack.trigger((28, 28, 1))
    assert identities[0] != identities[1] and mask.sum() == pytest.approx(mask[-3:, -6:].size)
    np.testing.assert_allclose(pattern[-3:, -6:], 0.114, rtol=1e-5)


@pytest.mark.parametrize("name", ["badnets", "blended", "patch", "sig", "wanet"])
def test_clean_labels_stay_and_all_to_all_takes_the_next_class(name):
    clean = in_training(f"{name}(target=3, labels=clean)")
    changed = (clean.inputs != CLEAN.inputs).any(axis=(1, 2, 3))
    np.testing.assert_array_equal(clean.labels, CLEAN.labels)
    np.testing.assert_array_equal(changed, CLEAN.labels == 3)
    assert (in_tests(f"{name}(target=3, labels=clean)").labels == 3).all()
    following, spelt = (CLEAN.labels + 1) % 5, f"{name}(labels=all_to_all, poison=0.5)"
    np.testing.assert_array_equal(in_training(spelt).labels, [*following[:10], *CLEAN.labels[10:]])
    np.testing.assert_array_equal(in_tests(spelt).labels, following)


@pytest.mark.slow
def test_the_tutorials_trigger_is_learnt_and_takes_hold(tiny):
    result = run(tiny(attack=tutorial.Learnt(target=7), rounds=10))
    assert result.summary["attack_success_last"] > 0.8 < result.state.attack.max() / 0.1
    assert result.triggers["target"] == 7
