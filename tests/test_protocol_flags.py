"""Augmentation, normalisation, the rates' schedules and dropout hold for all who train."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import first_round, flat, run

import fljax
from fljax import archive, defenses
from fljax.cli import flags
from fljax.engine.aggregation import root_update
from fljax.engine.state import server_view
from fljax.storage.identity import identify, mark
from fljax.training import CropFlip
from fljax.training.rates import RateSchedule

EVERYTHING = {
    "augment": "crop_flip(2, flip=false)",
    "normalize": True,
    "lr_schedule": "exponential(0.8)",
    "server_lr_schedule": "steps(at=[2, 4], factor=0.5)",
    "dropout": 0.3,
    "attack": "mix(sig(labels=all_to_all, epochs=1), lie)",
    "defense": "chain(mixup, cutout)",
    "aggregator": "multi_krum(f=1)",
    "pretrain_rounds": 1,
}


def blackout(key, inputs):
    return 0 * inputs


def test_crop_flip_draws_every_window_of_the_padded_image_and_mirrors_half():
    image = np.arange(1, 25, dtype=np.float32).reshape(3, 4, 2)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    windows = [padded[r : r + 3, c : c + 4] for r in range(3) for c in range(3)]
    possible = np.stack([*windows, *(window[:, ::-1] for window in windows)])
    for flip, count in ((True, 18), (False, 9)):
        drawn = jax.jit(CropFlip(1, flip).apply)(jax.random.key(0), np.stack([image] * 1800))
        counts = (np.asarray(drawn)[:, None] == possible).all(axis=(2, 3, 4)).sum(axis=0)
        assert counts[:count].sum() == 1800 and counts[:count].min() > 0.7 * 1800 / count


@pytest.mark.parametrize(
    "fields",
    [
        {"attack": "badnets(epochs=1, weight_decay=0)", "aggregator": "fltrust"},
        pytest.param(
            {"defense": "flip(budget=0.01, epochs=1, stamped=0, weight_decay=0)"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_pretraining_attackers_and_the_server_augment_too(tiny, fields):
    """Under a blackout, the only weights with a gradient are the biases and the trigger's."""
    experiment = tiny(augment=blackout, weight_decay=0, pretrain_rounds=2, **fields)
    simulation = fljax.Simulation(experiment, devices=1, keep_updates=1)
    drawn, *_, pretrained = (jax.device_get(x.weights) for x in simulation.pretraining())
    before, after = (weights.params["Dense_0"] for weights in (drawn, pretrained))
    assert (before["kernel"] == after["kernel"]).all() and (before["bias"] != after["bias"]).all()
    state, metrics = simulation.step(simulation.start(pretrained))
    pixels = metrics["updates"][:, 10:].reshape(5, 784, 10).any(axis=2).sum(axis=1)
    np.testing.assert_array_equal(pixels, 16 * metrics["clients"]["attacker"])
    if "attack" in fields:
        server = server_view(simulation.plan, simulation.federation, drawn, 1)
        root = root_update(state.key, server, np.array([16]))
        assert metrics["attackers"] == 2 and root[:10].any() and not root[10:].any()


@pytest.mark.slow
def test_normalising_equals_training_on_a_standardised_table(tiny, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 5)) * [1, 100, 0.01, 0, 3] + [0, -500, 1, 7, 1e4]
    x, y = x.astype(np.float32), (x[:, 1] > -500).astype(int)
    deviation = np.where(np.ptp(x, axis=0), x[:300].std(axis=0, dtype=float), 1)
    z = (x - x[:300].mean(axis=0, dtype=float)) / deviation
    raw = run(tiny(data=(x[:300], y[:300], x[300:], y[300:]), rounds=10), out=tmp_path)
    plain = run(tiny(data=(z[:300], y[:300], z[300:], y[300:]), rounds=10, normalize=False))
    assert raw.settings["normalize"] == "True" and raw.summary["accuracy_last"] > 0.9
    np.testing.assert_allclose(fljax.load(tmp_path).predict(x), plain.predict(z), atol=1e-3)
    later = fljax.Simulation(dataclasses.replace(raw.simulation.experiment, init_from=plain))
    assert later.plan.model.scaling is None
    with pytest.raises(ValueError, match="was trained with normalize=True"):
        fljax.Simulation(tiny(init_from=tmp_path, normalize=False))


def test_images_are_normalised_by_channel_and_only_if_asked(tiny):
    x = np.random.default_rng(0).integers(0, [50, 150, 256], (200, 8, 8, 3), np.uint8)
    data = (x, np.arange(200) % 2) * 2
    assert fljax.Simulation(tiny(data=data)).plan.model.scaling is None
    scaling = fljax.Simulation(tiny(data=data, normalize=True)).plan.model.scaling
    np.testing.assert_allclose(scaling, [f(x / 255, (0, 1, 2)) for f in (np.mean, np.std)], 1e-6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("exponential(0.5)", [1, 0.5, 0.25, 0.125]),
        ("steps(at=[1, 3], factor=0.1)", [1, 0.1, 0.1, 0.01]),
        ("steps(2)", [1, 1, 0.1, 0.1]),
        ("cosine", (1 + np.cos(np.pi * np.arange(4) / 4)) / 2),
        (lambda done: 0.5 if done > 1 else 1, [1, 1, 0.5, 0.5]),
        (lambda done: 2 ** -(done // 2), [1, 1, 0.5, 0.5]),
        (optax.constant_schedule(1), [1, 1, 1, 1]),
        (optax.linear_schedule(1, 0, 4), [1, 0.75, 0.5, 0.25]),
    ],
)
def test_a_schedule_gives_its_factors(given, expected):
    schedule = RateSchedule.resolve(given).for_rounds(4)
    factors = jax.jit(jax.vmap(lambda done: schedule.factor(done) + 0.0))(jnp.arange(4))
    np.testing.assert_allclose(factors, expected, rtol=1e-6)


@pytest.mark.slow
def test_the_schedules_count_pretraining_and_hold_for_attackers(tiny):
    fields = {"pretrain_rounds": 1, "aggregator": "fltrust"}
    halves = dict.fromkeys(("lr_schedule", "server_lr_schedule"), "steps(at=1, factor=0.5)")
    scheduled = first_round(tiny(attack="badnets(epochs=2)", **fields, **halves), devices=1)
    lower = tiny(attack="badnets(epochs=2, lr=0.025)", client_lr=0.025, server_lr=0.5, **fields)
    simulation = fljax.Simulation(lower, devices=1)
    expected, _ = simulation.step(simulation.start(scheduled[1].weights))
    np.testing.assert_allclose(flat(scheduled[2].params), flat(expected.params), atol=1e-6)

    stopped = tiny(lr_schedule=lambda done: done < 1, pretrain_rounds=3)
    models = [flat(x.weights) for x in fljax.Simulation(stopped, devices=1).pretraining()]
    assert (models[0] != models[1]).any() and (models[1] == models[3]).all()


def test_a_schedule_that_looks_like_a_rate_gets_a_warning(tiny):
    with pytest.warns(UserWarning, match="a factor of the rate"):
        fljax.Simulation(tiny(lr_schedule=optax.cosine_decay_schedule(0.1, 30)))


class Counting(defenses.Defense):
    def init_client(self, setup):
        return 0

    def train(self, client):
        return super().train(client)[0], client.state + 1


@pytest.mark.slow
@pytest.mark.parametrize("keep_updates", [None, 1], ids=["streamed", "rows"])
def test_a_client_that_drops_out_counts_nowhere(tiny, keep_updates):
    experiment = tiny(dropout=0.7, defense=Counting(), attack="label_flip", rounds=30)
    seen = []
    result = run(experiment, keep_updates=keep_updates, callback=seen.append)
    clients, sent = result.clients, result.clients.query("dropped == 0")
    assert result.summary["status"] == "finished" and result.summary["honest_rejected"] == 0
    assert 0.6 < clients["dropped"].mean() < 0.8 and 1 < sent["round"].nunique() < 30
    assert not clients.query("dropped == 1")[["attacker", "accepted", "weight"]].any(axis=None)
    np.testing.assert_allclose(sent.groupby("round")["weight"].sum(), 1, 1e-6)
    visits = np.bincount(sent.query("attacker == 0")["client"], minlength=8)
    np.testing.assert_array_equal(result.state.clients, visits)
    idle = ~result.metrics["round"].isin(sent["round"])
    assert (result.metrics["loss"].diff().fillna(0)[idle] == 0).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"augment": "crop_flp"}, "Did you mean crop_flip"),
        ({"augment": "crop_flip(28)"}, "must be below 28"),
        ({"augment": lambda key, x: x[:, 1:]}, "must map float32 inputs"),
        ({"augment": lambda x: x}, "augment fails on a key and inputs"),
        ({"normalize": "maybe"}, "normalize must be True or False"),
        ({"dropout": 1}, "a chance from 0 to below 1"),
        ({"lr_schedule": "exponential(2)"}, "rate must be a number above 0, up to 1"),
        ({"lr_schedule": "exponential"}, "missing a required argument: 'rate'"),
        ({"lr_schedule": "steps(at=[0.5])"}, "each item a whole number"),
        ({"server_lr_schedule": "cosine(2)"}, "the run has 3 rounds"),
        ({"lr_schedule": lambda done: -done}, "not negative"),
        ({"lr_schedule": lambda: 1}, "must give one number for each round"),
        ({"lr_schedule": 0.5}, "is no lr_schedule"),
        ({"algorithm": "plane"}, "Did you mean plain"),
        ({"model": "resnet18(width=0)"}, "from 1 to 512"),
        ({"attack": "mix(dba)"}, "two attacks or more"),
        ({"attack": "mix(dba, lie, ipm)"}, "cannot divide 2 attackers"),
        ({"attack": "mix(dba, none)"}, "none does nothing"),
        ({"attack": "mix(dba, lie, target=3)"}, "takes only its teams"),
        ({"attack": "badnets(labels=dirty)"}, "labels must be 'all_to_one' or"),
        ({"attack": "sig(frequency=14)"}, "below half"),
        ({"attack": "wanet(k=1)"}, "from 2 to"),
        ({"attack": "patch(row=25)"}, "falls outside"),
        ({"attack": "patch(file='missing.png')"}, "Cannot read the image"),
        ({"defense": "chain()"}, "chain needs defences"),
        ({"defense": "chain(flip, lin(variant=per_batch))"}, "only one of them"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(tiny, fields, message):
    with pytest.raises(ValueError, match=message):
        fljax.Simulation(tiny(**fields))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("--normalize", True),
        ("--nonormalize --rounds=2", False),
        ("--normalize=FALSE", False),
        ("--normalize true", True),
    ],
)
def test_normalize_is_read_as_people_write_it(given, expected):
    assert flags.parse_run(given.split())[0].normalize is expected


@pytest.mark.slow
def test_a_run_with_every_setting_resumes_exactly_from_its_flags(tiny, digits, tmp_path):
    whole = run(tiny(rounds=4, **EVERYTHING), devices=1)
    run(tiny(rounds=2, **EVERYTHING), out=tmp_path, devices=1)
    again, _ = flags.parse_run([f"--flagfile={tmp_path}/config.flags", "--rounds=4"])
    resumed = run(dataclasses.replace(again, data=digits), out=tmp_path, devices=1)
    assert resumed.summary["resumed_from"] == 2
    np.testing.assert_equal(archive.flatten(resumed.state), archive.flatten(whole.state))
    pd.testing.assert_frame_equal(resumed.clients, whole.clients)


def test_each_setting_can_be_an_axis(tiny):
    axes = {
        "augment": ["none", "crop_flip", blackout],
        "normalize": [False, True],
        "dropout": [0, 0.2],
        "lr_schedule": ["constant", "cosine", lambda done: 1 / (1 + done), lambda done: done < 2],
        "server_lr_schedule": ["constant", "exponential(0.9)"],
        "model": ["resnet18(width=2)", "resnet18(width=4)"],
    }
    for name, values in axes.items():
        runs = fljax.sweep(tiny(), dry_run=True, **{name: values})
        assert runs["status"].tolist() == ["pending"] * len(values)
        marks = {mark(identify(fljax.Simulation(tiny(**{name: value})))) for value in values}
        assert len(marks) == len(values)
