import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import first_round, flat, run

from fljax.components import Setup
from fljax.data import Samples
from fljax.defenses import Cutout, Lin, Mixup, Stamping
from fljax.defenses.lin import LinState
from fljax.inversion import Inversion, Trigger
from fljax.models import Model
from fljax.training import Batch, Client, ClientData, Recipe, Trainer

KEY = jax.random.key(0)
MODEL = Model.resolve("logistic", (28, 28, 1), 10)


def client(digits, counts, message):
    """A client with `counts[label]` digits of each label, which fit in one batch."""
    rows = np.concatenate([np.flatnonzero(digits[1] == y)[:n] for y, n in counts.items()])
    store = Samples(jnp.asarray(digits[0]), jnp.asarray(digits[1]))
    data = ClientData(store, jnp.pad(rows, (0, 64 - len(rows)), mode="edge"), jnp.array(len(rows)))
    return Client(KEY, MODEL, MODEL.init(KEY), data, Recipe(1, 0.05, 0.9, 5e-4, 128), message, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "changes", "copies"),
    [
        ({3: 21, 5: 8, 7: 4}, {}, {3: 10, 5: 4}),
        ({3: 1, 5: 9, 7: 4}, {}, {5: 4}),
        ({3: 1, 7: 9}, {}, {}),
        ({3: 21, 5: 8}, {"max_size": 1e-5}, {}),
    ],
    ids=["both classes", "one class", "neither", "triggers too large"],
)
def test_lin_adds_stamped_copies_of_the_classes_that_it_has(digits, counts, changes, copies):
    seen = []

    class Watched(Lin):
        def loss(self, client, logits, batch, params):
            jax.debug.callback(seen.append, batch)
            return super().loss(client, logits, batch, params)

    visitor = client(digits, counts, jnp.array([3, 5]))
    settings = {"epsilon": 0.0, "max_size": 1, "client_steps": 60, **changes}
    Watched(variant="once", **settings).suited_to(None).train(visitor)
    jax.effects_barrier()
    (batch,) = seen
    inputs, labels = np.asarray(batch.inputs[batch.mask]), np.asarray(batch.labels[batch.mask])
    originals = np.asarray(visitor.data.take(jnp.arange(sum(counts.values()))).inputs)
    distances = np.abs(inputs[:, None] - originals).max(axis=(2, 3, 4))
    stamped = distances.min(axis=1) > 1e-6
    assert sorted(distances.argmin(axis=1)[~stamped]) == list(range(len(originals)))
    assert dict(zip(*np.unique(labels[stamped], return_counts=True), strict=True)) == copies
    if copies:  # They keep their labels, but the global model takes them for the other class.
        predicted = MODEL.logits(visitor.weights, inputs[stamped]).argmax(axis=1)
        assert np.mean(predicted == 8 - labels[stamped]) >= 0.75


def test_lin_sends_the_pair_with_the_largest_sum_of_scores():
    scores = np.zeros((4, 4), "f")
    scores[0, 1], scores[3, 2], scores[2, 3], scores[1, 1] = 0.9, 0.5, 0.5, 5
    assert Lin(score="loss_change").message(KEY, LinState(scores, None)).tolist() == [2, 3]


def test_lin_per_pixel_sends_the_best_target_and_draws_the_source_by_its_score():
    scores = jnp.array([[0, 0, 1, 0], [3, 9, 0, 0], [0, 0, 0, 0], [0, 0, 3, 0]], float)
    send = jax.vmap(lambda key: Lin(score="per_pixel").message(key, LinState(scores, None)))
    sources, targets = np.asarray(send(jax.random.split(KEY, 2000))).T
    assert (targets == 2).all()
    np.testing.assert_allclose(np.bincount(sources) / 2000, [0.25, 0, 0, 0.75], atol=0.03)


@pytest.mark.slow
def test_lin_calibrated_hardens_as_flip_does(tiny):
    """With nothing stamped, and one batch for each client, so that its order cannot matter."""
    shared = "stamped=0, epochs=3, batch_size=256"
    lin = f"lin(server_steps=2, client_steps=2, {shared})"
    ours = first_round(tiny(defense=lin, server_lr=0.1))[2]
    expected = first_round(tiny(defense=f"flip({shared})", server_lr=0.1))[2]
    np.testing.assert_allclose(flat(ours.params), flat(expected.params), atol=1e-5)


@pytest.mark.slow
def test_lin_scores_per_pixel_and_every_class_in_each_round(tiny):
    shared = {"server_steps": 60, "client_steps": 5, "max_size": 1, "max_images": 8, "stamped": 1.0}
    defense = Lin(variant="once", score="per_pixel", **shared)
    _, before, ours, _ = first_round(tiny(defense=defense, local_epochs=3))
    scores, found = jax.device_get(ours.defense)
    assert 0.5 < (scores * found.size).max() <= 1 and (scores != before.defense.scores).any(0).all()


def test_lin_explores_with_probability_epsilon():
    choose = jax.vmap(lambda key: Lin().choose_pair(key, jnp.array([2, 3]), 10))
    pairs = np.asarray(choose(jax.random.split(KEY, 5000)))
    assert (pairs[:, 0] != pairs[:, 1]).all() and len(np.unique(pairs, axis=0)) == 90
    assert np.mean((pairs == [2, 3]).all(axis=1)) == pytest.approx(0.7 + 0.3 / 90, abs=0.02)


@pytest.mark.slow
def test_lin_scores_every_class_first_and_then_only_the_pair(tiny):
    _, before, after, _ = first_round(
        tiny(defense=Lin(variant="once", server_steps=40, client_steps=2))
    )
    first, second = np.asarray(before.defense.scores), np.asarray(after.defense.scores)
    assert (first > 0).any(axis=0).all() and first.max() <= 1
    changed = np.flatnonzero((first != second).any(axis=0))
    assert changed.tolist() == Lin(score="loss_change").message(KEY, before.defense).tolist()


def known_triggers(sizes):
    """Trigger i lights up row i, and has the target i."""
    masks = (
        jnp.zeros((len(sizes), 28, 28, 1)).at[jnp.arange(len(sizes)), jnp.arange(len(sizes))].set(1)
    )
    return Inversion(Trigger(masks, jnp.ones_like(masks)), jnp.array(sizes), jnp.arange(len(sizes)))


def test_stamping_stamps_half_a_batch_and_prefers_small_triggers(digits):
    size = 4096
    batch = Batch(jnp.zeros((size, 28, 28, 1)), jnp.full(size, 9), jnp.arange(size) < 4000, None)
    visitor = client(digits, {1: 1}, known_triggers([10, np.inf, 10 * 3**0.25]))
    stamped = Stamping(stamped=0.5, partial=0).batch(visitor, KEY, batch)
    lit = np.asarray(stamped.inputs).max(axis=(2, 3))
    assert lit.sum() == 2000 and lit[:, 1].sum() == 0 and (stamped.labels == 9).all()
    assert lit[:, 0].sum() / 2000 == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(stamped.extra, np.where(lit.any(axis=1), lit.argmax(axis=1), 9))


def test_a_part_is_a_square_around_a_pixel_of_the_trigger():
    mask = jnp.zeros((500, 20, 28, 1)).at[:, 2, 3:6].set(1).at[:, 15, 20].set(1)
    sizes = Stamping(partial=0.6).parts(KEY, Trigger(mask, mask)).size
    assert np.bincount(sizes.astype(int)) / 500 == pytest.approx([0, 0.15, 0, 0.45, 0.4], abs=0.06)


def test_stamping_takes_the_clipped_step_of_its_loss(digits):
    visitor = client(digits, {0: 6, 4: 6}, known_triggers([5.0]))
    visitor = dataclasses.replace(
        visitor, recipe=dataclasses.replace(visitor.recipe, weight_decay=0)
    )
    defense = Stamping(stamped=1, partial=0, max_grad_norm=0.5)
    local, _ = defense.train(visitor)
    x, y = (np.array(part) for part in visitor.data.take(jnp.arange(12)))
    x[:, 0] = 1
    error = plain.softmax(plain.logits(jax.device_get(visitor.weights.params), x)) - np.eye(10)[y]
    error += defense.strength * (np.eye(10)[0] - np.eye(10)[y])  # No logit leads by the margin yet.
    gradient = np.r_[error.mean(axis=0), (x.reshape(12, -1).T @ error / 12).ravel()]
    expected = -0.05 * 0.5 * gradient / np.linalg.norm(gradient)
    np.testing.assert_allclose(flat(local) - flat(visitor.weights), expected, atol=1e-7)


def test_stamping_trains_plainly_while_it_has_no_trigger(digits):
    visitor = client(digits, {0: 6, 4: 6}, Inversion.failed(jnp.arange(3), (28, 28, 1)))
    defended = Stamping(max_grad_norm=1e9).train(visitor)[0]
    np.testing.assert_allclose(flat(defended), flat(Trainer().train(visitor)[0]), atol=1e-7)


@pytest.mark.slow
def test_the_bank_keeps_the_smallest_triggers_of_all_rounds(tiny):
    simulation, _, state, _ = first_round(tiny(defense=Stamping(bank=4)))
    sizes = state.defense.latest.size.tolist()
    for _ in range(3):
        state, _ = simulation.step(state)
        sizes += state.defense.latest.size.tolist()
    assert state.defense.bank.size.tolist() == sorted(sizes)[:4]
    np.testing.assert_allclose(state.defense.bank.trigger.size, sorted(sizes)[:4], rtol=1e-5)


@pytest.mark.parametrize("defense", ["lin", "all_targets", "stamping", "flip", "cutout"])
def test_inversion_is_refused_on_tables(tiny, digits, defense):
    table = [a.reshape(len(a), -1) if a.ndim > 1 else a for a in digits]
    with pytest.raises(ValueError, match=f"{defense} needs images"):
        run(tiny(data=table, defense=defense))


def test_mixup_blends_real_samples_and_their_losses():
    x, real = jnp.arange(8.0).reshape(8, 1), jnp.arange(8) < 6
    batch = Mixup().batch(None, KEY, Batch(x, jnp.arange(8), real, None))
    share, others = batch.extra
    assert 0 < share < 1 and sorted(others[:6].tolist()) == list(range(6)) != others[:6].tolist()
    np.testing.assert_allclose(
        batch.inputs[:, 0], share * x[:, 0] + (1 - share) * others, rtol=1e-6
    )
    logits = jax.random.normal(KEY, (8, 8))
    soft = share * np.eye(8) + (1 - share) * np.eye(8)[others]
    expected = -(soft * np.log(plain.softmax(np.asarray(logits)))).sum(axis=1)[:6].mean()
    np.testing.assert_allclose(Mixup().loss(None, logits, batch, None), expected, rtol=1e-5)


def test_cutout_blacks_out_a_clipped_square_around_any_pixel():
    cutout = Cutout().suited_to(Setup((8, 10, 3), 2, 1, 1, 1, 0))
    cut = cutout.batch(None, KEY, Batch(jnp.ones((2000, 8, 10, 3)), None, None, None)).inputs
    expected = set()
    for row, column in np.ndindex(8, 10):
        image = np.ones((8, 10, 3), "f")
        image[max(row - 2, 0) : row + 2, max(column - 2, 0) : column + 2] = 0
        expected.add(image.tobytes())
    assert {image.tobytes() for image in np.asarray(cut)} == expected
