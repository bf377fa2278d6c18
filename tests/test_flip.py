import dataclasses
import functools
import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import plain_flip
import pytest
from helpers import first_round, flat

import fljax
from fljax.components import Setup
from fljax.data import Samples
from fljax.defenses import FLIP, Lin, hardening
from fljax.defenses.flip_coach import FlipCoach
from fljax.defenses.trigger_cache import TriggerCache
from fljax.engine.programs import run_round
from fljax.inversion import Trigger
from fljax.models import Model
from fljax.training import Client, ClientData, Recipe

SHAPE, CLASSES = (5, 6, 1), 4
SETUP = Setup(SHAPE, CLASSES, 10, 5, 124, 0)
SMALL = {"epochs": 4, "batch_size": 16, "warm_steps": 30, "steps": 20, "short_steps": 6}


def client(counts, model="logistic", seed=0):
    """Its images are noisy copies of one for each class."""
    rng, model = np.random.default_rng(seed), Model.resolve(model, SHAPE, CLASSES)
    labels = rng.permutation(np.repeat(np.arange(CLASSES), counts))
    images = 0.6 * rng.random((CLASSES, *SHAPE))[labels] + 0.4 * rng.random((len(labels), *SHAPE))
    store = Samples(jnp.asarray(images, jnp.float32), jnp.asarray(labels))
    data = ClientData(store, jnp.minimum(jnp.arange(64), len(labels) - 1), jnp.array(len(labels)))
    weights = jax.tree.map(lambda x: 5 * x, model.init(jax.random.key(seed)))
    return Client(jax.random.key(1), model, weights, data, Recipe(1, 0.1, 0.9, 0, 8), (), ())


@pytest.fixture
def seen(monkeypatch):
    """What goes into and comes out of each batch's stamping, and FLIP's fresh triggers."""
    log = {"stamps": [], "fresh": []}

    def watched(name, function):
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            entry = (args[1], result) if name == "stamps" else result
            jax.debug.callback(log[name].append, entry, ordered=True)
            return result

        return wrapper

    monkeypatch.setattr(hardening, "_stamped", watched("stamps", hardening._stamped))
    monkeypatch.setattr(FlipCoach, "_fresh", watched("fresh", FlipCoach._fresh))
    return log


def real_rows(before, after):
    """A batch's images, labels and stamped images, without padding."""
    mask = np.asarray(before.mask)
    x, stamped = (
        np.float64(batch.inputs)[mask].reshape(mask.sum(), -1) for batch in (before, after)
    )
    np.testing.assert_array_equal(before.labels, after.labels)
    return x, np.asarray(before.labels)[mask], stamped


def matrix(weights):
    layer = weights.params["Dense_0"]
    return np.vstack([layer["kernel"], layer["bias"]]).astype(float)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "counts"), [("clean", [16, 12, 5, 1]), ("released", [12, 10, 7, 5])]
)
def test_two_visits_follow_the_plain_version_step_by_step(variant, counts, seen, monkeypatch):
    monkeypatch.setattr(hardening, "Inverter", functools.partial(hardening.Inverter, noise=0))
    flip = FLIP(variant, explore=0.0, max_size=0.36, **SMALL).suited_to(SETUP)
    visitor, state = client(counts), flip.init_client(SETUP)
    images, labels = visitor.data.store
    plain = plain_flip.Client(flip, np.float64(images).reshape(34, -1), np.asarray(labels), CLASSES)
    visit = jax.jit(
        lambda key, state: flip.train(dataclasses.replace(visitor, key=key, state=state))
    )
    for number in (1, 2):
        local, state = visit(jax.random.key(number), state)
        jax.effects_barrier()
        rows = [real_rows(*pair) for pair in seen["stamps"][-12:]]
        assert len(seen["stamps"]) == 12 * number
        batches = [
            (x, y, np.float64(fresh).reshape(2, 2, -1).swapaxes(0, 1), (x != stamped).any(axis=1))
            for (x, y, stamped), fresh in zip(rows, seen["fresh"][-12:], strict=True)
        ]
        for (*_, got), expected in zip(
            rows, plain.visit(matrix(visitor.weights), batches), strict=True
        ):
            np.testing.assert_allclose(got, expected, atol=1e-3)
        np.testing.assert_allclose(matrix(local), plain.weights, atol=1e-4)
        np.testing.assert_allclose(state.distances, plain.sizes, rtol=1e-3)
        np.testing.assert_allclose(state.priorities, plain.priorities, atol=1e-3)
        assert {tuple(pair) for pair in np.argwhere(state.cache.slot_of >= 0)} == set(plain.cache)
    assert plain.cases == {"idle", "1 ways", "2 ways", "short", "long", "too large"}


def test_exploration_is_uniform_over_the_sources_that_the_batch_has():
    flip = FLIP(**SMALL).suited_to(SETUP)
    coach = FlipCoach(client([4, 4, 4, 4]), hardening.Hardening.of(flip), flip)
    priorities, plentiful = jnp.zeros((4, 4)).at[2, 0].set(1), jnp.array([True, False, True, False])
    choose = jax.vmap(lambda key: coach._choose(key, priorities, plentiful, jnp.array([0, 1])).pair)
    shares = np.zeros((4, 4))
    np.add.at(
        shares, tuple(np.asarray(choose(jax.random.split(jax.random.key(0), 8000))).T), 1 / 8000
    )
    expected = 0.05 * np.outer(plentiful, np.ones(4)) * (1 - np.eye(4)) + 0.7 * priorities
    np.testing.assert_allclose(shares, expected, atol=0.012)


def test_the_control_trains_the_same_way_on_clean_batches(seen):
    flip = FLIP(stamped=0, **SMALL).suited_to(SETUP)
    visitor = dataclasses.replace(client([9, 9, 2, 0]), state=flip.init_client(SETUP))
    local, _ = flip.train(visitor)
    jax.effects_barrier()
    weights, adam = matrix(visitor.weights), plain_flip.Adam(0.01)
    for x, y, stamped in (real_rows(*pair) for pair in seen["stamps"]):
        np.testing.assert_array_equal(x, stamped)
        error = plain_flip.probabilities(weights, x) - np.eye(CLASSES)[y]
        weights = weights + adam.change(np.c_[x, np.ones(len(x))].T @ error / len(x))
    assert len(seen["stamps"]) == 8
    np.testing.assert_allclose(matrix(local), weights, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "copies"),
    [([6, 0, 4, 5], {0: 2, 2: 2}), ([1, 4, 7, 3], {2: 3}), ([1, 9, 1, 4], {})],
    ids=["both classes", "one class", "neither"],
)
def test_lin_per_batch_stamps_the_classes_that_each_batch_has(seen, counts, copies):
    lin = Lin(0.0, variant="per_batch", epochs=3, batch_size=16, client_steps=40, max_size=1)
    visitor = dataclasses.replace(client(counts), message=jnp.array([0, 2]))
    local, _ = lin.suited_to(SETUP).train(visitor)
    jax.effects_barrier()
    assert len(seen["stamps"]) == 3 and (flat(local) != flat(visitor.weights)).all()
    for x, y, stamped in (real_rows(*pair) for pair in seen["stamps"]):
        changed = y[(x != stamped).any(axis=1)]
        assert dict(zip(*np.unique(changed, return_counts=True), strict=True)) == copies


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "moves"), [("clean", True), ("released", False)])
def test_only_the_clean_variant_updates_batch_statistics(variant, moves):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(4)(nn.BatchNorm(not train)(x.reshape(len(x), -1)))

    flip = FLIP(variant, **SMALL).suited_to(SETUP)
    visitor = dataclasses.replace(client([5, 5, 5, 0], Net()), state=flip.init_client(SETUP))
    local, _ = flip.train(visitor)
    assert (flat(local.buffers) != flat(visitor.weights.buffers)).any() == moves


@pytest.mark.parametrize("slots", [3, 12])
def test_the_cache_loses_only_its_oldest_triggers(slots):
    rng, cache, expected = np.random.default_rng(0), TriggerCache.empty(slots, 4, (1, 1, 1)), {}
    store = jax.jit(TriggerCache.store)
    for number in range(1, 150):
        pairs = (rng.random((4, 4)) < 0.12) & ~np.eye(4, dtype=bool)
        cache = store(cache, pairs, Trigger(*jnp.full((2, 1, 1, 1), float(number))))
        expected |= dict.fromkeys(map(tuple, np.argwhere(pairs)), number)
        newest = sorted(set(expected.values()))[-slots:]
        expected = {pair: value for pair, value in expected.items() if value in newest}
        table, sizes = np.asarray(cache.slot_of), np.asarray(cache.triggers.size)
        assert {tuple(p): sizes[table[tuple(p)]] for p in np.argwhere(table >= 0)} == expected


def test_the_caches_of_a_large_population_are_bounded():
    femnist = Setup((28, 28, 1), 62, 3400, 30, 1, 0)
    state = jax.eval_shape(lambda: FLIP(goals="pairs").suited_to(femnist).init_client(femnist))
    assert 3400 * sum(4 * leaf.size for leaf in jax.tree.leaves(state)) < 0.5e9
    assert FLIP(goals="pairs").suited_to(Setup((32, 32, 3), 10, 100, 10, 1, 0)).cache == 90


@pytest.mark.slow
def test_a_round_is_one_program_and_state_follows_the_client(tiny, caplog):
    rng = np.random.default_rng(0)
    data = rng.random((500, *SHAPE)), np.arange(500) % 13
    flip = FLIP(**SMALL | {"epochs": 1, "batch_size": 32})
    experiment = tiny(data=data, partition="iid", defense=flip)
    simulation, _, state, metrics = first_round(experiment)
    text = run_round.lower(simulation.plan, simulation.federation, state).as_text()
    assert "callback" not in text
    visits = np.bincount(metrics["clients"]["client"], minlength=8)
    batches = -(-simulation.client_sizes // 32)
    for _ in range(9):  # A warm-up that a short visit leaves unfinished goes on in the next.
        np.testing.assert_array_equal(state.clients.warmed, np.minimum(visits * batches, 13))
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            state, metrics = simulation.step(state)
        visits[metrics["clients"]["client"]] += 1
    assert state.clients.warmed.max() == 13 and "compilation of jit(run_round)" not in caplog.text


@pytest.mark.slow
def test_devices_and_chunks_change_only_rounding(tiny):
    experiment = tiny(defense=FLIP(**SMALL | {"epochs": 2, "warm_steps": 8, "steps": 5}))
    alone, together = (
        first_round(experiment, devices=d, chunk_size=c)[2] for d, c in ((1, 1), (2, 3))
    )
    np.testing.assert_array_equal(alone.clients.warmed, together.clients.warmed)
    np.testing.assert_allclose(alone.clients.distances, together.clients.distances, rtol=1e-3)
    np.testing.assert_allclose(flat(alone.weights), flat(together.weights), atol=1e-4)


def test_the_released_start_on_cifar_is_the_corner_and_warns(tiny):
    data = np.random.default_rng(0).random((200, 32, 32, 3)), np.arange(200) % 4
    with pytest.warns(UserWarning, match="which a defence cannot know"):
        flip = fljax.Simulation(tiny(data=data, defense="flip(released)")).plan.defense
    assert (flip.epochs, flip.batch_size, flip.lr, flip.enough) == (8, 128, 0.001, 5)
    visitor = dataclasses.replace(client([4] * 4), model=Model.resolve("logistic", (32, 32, 3), 4))
    coach = FlipCoach(visitor, hardening.Hardening.of(flip), flip)
    for both_ways, lit in ((False, 5 * 14), (True, 14 * 32)):
        mask = coach._fresh(jax.random.key(0), jnp.asarray(both_ways)).mask[0]
        assert (mask == 1).sum() == lit and mask[mask < 1].max() <= 0.1


def with_backdoor(visitor, target):
    """Its model gets the classes right, unless the first pixel is lit."""
    images, labels = visitor.data.store
    images = images.at[:, 0, 0].set(0)
    x = np.c_[np.reshape(images, (len(labels), -1)), np.ones(len(labels))]
    weights = 6 * np.linalg.solve(x.T @ x + np.eye(31), x.T @ np.eye(CLASSES)[labels])
    weights[0, target] = 15
    params = {"Dense_0": {"kernel": jnp.float32(weights[:-1]), "bias": jnp.float32(weights[-1])}}
    data = visitor.data._replace(store=Samples(images, labels))
    return dataclasses.replace(visitor, weights=visitor.weights._replace(params=params), data=data)


@pytest.mark.slow
def test_a_client_finds_the_backdoor_keeps_it_and_trains_it_away():
    flip = FLIP(epochs=5, batch_size=16).suited_to(SETUP)
    state, clean = flip.init_client(SETUP), client([10] * 4)

    def train(flip, visitor, state):
        return jax.jit(lambda state: flip.train(dataclasses.replace(visitor, state=state)))(state)

    visitor = with_backdoor(clean, target=3)
    local, state = train(flip, visitor, state)
    assert np.isfinite(state.sizes).tolist() == [False, False, False, True]
    assert state.trigger.mask.argmax() == 0 and state.sizes[3] < 2
    assert matrix(local)[0, 3] < 15 - 5 * flip.lr

    stacked = jax.tree.map(lambda *x: jnp.stack(x), flip.init_client(SETUP), state)
    shown = flip.inverted((), stacked)
    np.testing.assert_array_equal(shown.size, state.sizes)
    np.testing.assert_array_equal(shown.trigger.mask[3], state.trigger.mask[0])
    assert not shown.trigger.mask[:3].any()
    larger = shown._replace(size=jnp.full(CLASSES, 5.0))
    np.testing.assert_array_equal(state.after(larger).sizes, state.sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "boost"), [(0.05, 5), (0.25, 2), (1.0, 1)])
def test_the_control_of_targets_is_adam_with_a_longer_update(rate, boost):
    flip = FLIP(stamped=0, epochs=3, batch_size=32).suited_to(SETUP)
    visitor = dataclasses.replace(
        client([9, 9, 2, 0]), state=flip.init_client(SETUP), server_lr=rate
    )
    images, labels = visitor.data.store
    x, first = np.float64(images).reshape(20, -1), matrix(visitor.weights)
    weights, adam = first, plain_flip.Adam(flip.lr)
    for _ in range(3):
        error = plain_flip.probabilities(weights, x) - np.eye(CLASSES)[labels]
        weights = weights + adam.change(np.c_[x, np.ones(20)].T @ error / 20 + 5e-4 * weights)
    local = matrix(flip.train(visitor)[0])
    np.testing.assert_allclose(local - first, boost * (weights - first), atol=1e-5)


def test_the_goals_follow_the_variant_and_the_arguments(tiny):
    def goals(text):
        return fljax.Simulation(tiny(defense=text)).plan.defense.goals

    assert [goals(x) for x in ("flip", "flip(released)", "flip(steps=9)")] == [
        "targets",
        "pairs",
        "pairs",
    ]
    with pytest.raises(ValueError, match="steps can only be set with goals=pairs"):
        goals("flip(goals=targets, steps=9)")
