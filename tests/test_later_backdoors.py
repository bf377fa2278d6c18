"""The backdoors beside `badnets` and `dba`, the ways to train one, and the metrics around them."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plain
import pytest
from helpers import first_round, flat, run

import fljax
from fljax import attacks
from fljax.attacks import Attack
from fljax.inversion import Inversion, Trigger
from fljax.storage import summary
from fljax.training import Batch

KEY = jax.random.key(0)
BLACK = Batch(jnp.zeros((64, 28, 28, 1)), jnp.full(64, 7), jnp.ones(64, bool), jnp.arange(64))


def lone_attacker(tiny, attack, **changes):
    """Rounds in which the global model becomes the one attacker's, after full-batch steps."""
    sizes = {"attackers": 1, "clients_per_round": 1, "batch_size": 128, "partition": "iid"}
    simulation, before, after, _ = first_round(tiny(attack=attack, **sizes | changes), devices=1)
    data = simulation.federation.client_data(simulation.federation.attackers[0])
    return simulation, before, after, np.asarray(data.take(jnp.arange(data.size)).inputs)


def descend(start, x, steps, *, gradient=lambda g, change: g, project=lambda change, step: change):
    """SGD towards class 2 on these inputs, as flat vectors."""
    first, unravel = jax.flatten_util.ravel_pytree(jax.device_get(start))
    change, velocity = np.zeros_like(first), 0
    for step in range(steps):
        g = flat(plain.gradient(unravel(first + change), x, np.full(len(x), 2)))
        velocity = 0.9 * velocity + gradient(g + 5e-4 * (first + change), change)
        change = project(change - 0.05 * velocity, step)
    return change


def blended(x, opacity=0.2):
    return (1 - opacity) * x + opacity * np.random.default_rng(0).random((28, 28, 1), np.float32)


BASE = "base=blended(poison=1, epochs=4, lr_decay=1)"


@pytest.mark.slow
def test_constrain_and_scale_adds_the_distance_to_its_loss(tiny):
    _, before, after, x = lone_attacker(
        tiny, f"constrain_and_scale({BASE}, weight_decay=0, scale=3)"
    )
    first = flat(before.params)

    def constrained(g, change):
        task = g - 5e-4 * (first + change)
        return 0.7 * task + 0.3 * change / max(np.linalg.norm(change), 1e-12)

    expected = 3 * descend(before.params, blended(x), 4, gradient=constrained)
    np.testing.assert_allclose(flat(after.params) - first, expected, atol=1e-6)


def test_scaling_stops_at_a_known_bound(tiny):
    attack = "constrain_and_scale(bound=2.5, epochs=1, scale=100)"
    clients = first_round(tiny(attack=attack))[3]["clients"]
    np.testing.assert_allclose(clients["norm"][clients["attacker"]], 2.5, rtol=1e-4)


@pytest.mark.slow
def test_pgd_and_neurotoxin_combine_and_follow_their_definitions(tiny):
    attack = f"pgd(base=neurotoxin({BASE}, ratio=0.6), radius=0.3)"
    simulation, first, before, x = lone_attacker(tiny, attack, clients_per_round=1)
    after, _ = simulation.step(before)
    last_update = np.abs(flat(before.params) - flat(first.params))
    free = last_update <= np.sort(last_update)[int(0.6 * 7850) - 1]
    assert np.mean(last_update == 0) == pytest.approx(0.4, abs=1e-3)  # By the clean gradient.
    expected = descend(
        before.params,
        blended(x),
        4,
        gradient=lambda g, _: free * g,
        project=lambda change, _: change * min(1, 0.3 / np.linalg.norm(change)),
    )
    change = flat(after.params) - flat(before.params)
    np.testing.assert_allclose(change, expected, atol=1e-6)
    assert (change[~free] == 0).all() and np.linalg.norm(change) == pytest.approx(0.3)


def test_pgd_projects_every_few_steps_and_at_the_end_of_an_epoch():
    client = types.SimpleNamespace(weights=types.SimpleNamespace(params=jnp.ones(1)))
    steps = fljax.training.Step(0, jnp.arange(7), 7)
    attack = attacks.PGD(every=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fljax.attacks.backdoors.tactics._for_base", lambda client: client)
        ends = jax.vmap(
            lambda i: attack.after_local_step(client, steps._replace(batch=i), jnp.full(1, 5.0))
        )
        assert ends(steps.batch).ravel().tolist() == [5, 5, 2, 5, 5, 2, 2]


def test_a_tactic_takes_the_arguments_of_its_base():
    assert Attack.resolve("pgd(target=3, radius=2)") == attacks.PGD(attacks.BadNets(3), 2.0)
    nested = Attack.resolve("pgd(neurotoxin(dba(row=1)), target=3)")
    assert nested == attacks.PGD(attacks.Neurotoxin(attacks.DBA(target=3, row=1)))


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        ("pgd(lie)", "must be a backdoor"),
        ("pgd(dba(target=1), target=2)", "both set target"),
        ("neurotoxin(rato=0.9)", "Did you mean ratio"),
        ("neurotoxin(target=10)", "use 0 to 9"),
        ("a3fl(row=25)", "falls outside"),
        ("edge_case", "needs your own rare inputs"),
        ("edge_case(file='absent.npy')", "cannot read absent.npy"),
        (attacks.EdgeCase(inputs=np.zeros((9, 8, 8))), "have the shape"),
        (attacks.EdgeCase(inputs=np.full((9, 28, 28), 7.0)), "floats from 0 to 1"),
        (attacks.Blended(pattern=np.zeros((8, 8))), "has the shape"),
    ],
)
def test_what_cannot_work_is_refused(tiny, attack, cause):
    with pytest.raises(ValueError, match=cause):
        fljax.Simulation(tiny(attack=attack))


@pytest.mark.parametrize(("relabel", "size"), [(True, 5.0), (False, 5.0), (True, np.inf)])
def test_the_adaptive_attack_stamps_as_many_again_with_the_inverted_trigger(relabel, size):
    mask = jnp.zeros((1, 28, 28, 1)).at[0, 20, :5].set(np.isfinite(size))
    found = Inversion(Trigger(mask, jnp.ones_like(mask)), jnp.array([size]), jnp.array([2]))
    fields = dict.fromkeys(attacks.Attacker.__dataclass_fields__)
    client = attacks.Attacker(**fields | {"attack_state": ((), found)})
    batch = attacks.FlipAdaptive(relabel=relabel).batch(client, KEY, BLACK)
    more = 20 * np.isfinite(size)
    assert batch.inputs.sum(axis=(1, 2, 3)).tolist() == [16] * 20 + [5] * more + [0] * (44 - more)
    np.testing.assert_array_equal(batch.labels == 2, np.arange(64) < 20 + more * relabel)


@pytest.mark.slow
def test_the_adaptive_attack_inverts_towards_its_target(tiny, digits):
    _, before, after, _ = first_round(tiny(attack="flip_adaptive(target=4)", pretrain_rounds=3))
    stamped = after.attack[1].trigger.stamp(digits[2] / np.float32(255))
    assert np.mean(plain.logits(before.params, stamped).argmax(axis=1) == 4) > 0.7


def test_a3fl_takes_signed_steps_inside_its_square(tiny):
    attack = "a3fl(search_epochs=1, search_lr=0.1, target=5)"
    _, before, after, x = lone_attacker(tiny, attack, clients=10)
    assert len(x) <= 64
    x = x.copy()
    x[:, 2:7, 2:7] = 0.5
    error = plain.softmax(np.asarray(plain.logits(before.params, x))) - np.eye(10)[5]
    slope = (error @ before.params["Dense_0"]["kernel"].T).sum(axis=0).reshape(28, 28, 1)
    expected = np.full((28, 28, 1), 0.5)
    expected[2:7, 2:7] -= 0.1 * np.sign(slope[2:7, 2:7])
    np.testing.assert_allclose(after.attack, expected, atol=1e-6)


@pytest.mark.slow
def test_a3fl_weighs_an_unlearnt_model_by_the_cosine_of_the_gradients(tiny):
    attack = "a3fl(search_epochs=2, unlearn_epochs=30, unlearn_weight=50, search_lr=0.1)"
    simulation, before, after, x = lone_attacker(tiny, attack, clients=10, pretrain_rounds=3)
    y = np.asarray(simulation.federation.client_data(simulation.federation.attackers[0]).labels)
    params, x, y = jax.device_get(before.params), x.copy(), y[: len(x)]

    def slope(params):
        error = plain.softmax(np.asarray(plain.logits(params, x))) - np.eye(10)[2]
        return (error @ params["Dense_0"]["kernel"].T).mean(axis=0).reshape(28, 28, 1)[2:7, 2:7]

    x[:, 2:7, 2:7] = 0.5
    x[:, 2:7, 2:7] -= 0.1 * np.sign(slope(params))
    unlearnt = plain.sgd(params, [(x, y, 0.01)] * 30)
    a, b = (flat(plain.gradient(p, x, y)["Dense_0"]["kernel"]) for p in (params, unlearnt))
    step = np.sign(slope(params) + 50 * (a @ b) / np.sqrt((a @ a) * (b @ b)) * slope(unlearnt))
    assert (step != np.sign(slope(params))).any()
    np.testing.assert_allclose(after.attack[2:7, 2:7], x[0, 2:7, 2:7] - 0.1 * step, atol=1e-6)


@pytest.mark.slow
def test_edge_case_is_measured_on_its_held_out_inputs(tiny, digits, tmp_path):
    rare = 255 - digits[2][:50, ..., 0]
    np.save(tmp_path / "rare.npy", rare)
    result = run(
        tiny(attack=f"edge_case(file='{tmp_path}/rare.npy', target=1, poison=0.01, epochs=1)"),
        out=tmp_path / "a",
    )
    hits = plain.logits(result.params, rare[4::5] / 255).argmax(axis=1) == 1
    assert result.summary["attack_success_last"] == pytest.approx(hits.mean()) and hits.any()
    attack = result.simulation.plan.attack
    client = types.SimpleNamespace(data=result.simulation.federation.client_data(0))
    batch = attack.batch(client, KEY, BLACK)
    np.testing.assert_array_equal(batch.labels == 1, np.arange(64) < 1)
    distances = np.abs(255 * np.asarray(batch.inputs[0, ..., 0]) - rare).max(axis=(1, 2))
    assert distances.min() < 1e-3 and distances.argmin() % 5 != 4

    np.save(tmp_path / "rare.npy", rare[::-1])
    with pytest.raises(ValueError, match="holds a different experiment: attack"):
        run(result.simulation.experiment, out=tmp_path / "a")


def test_the_rejection_rate_and_the_base_rate_match_numpy(tiny, digits):
    result = run(tiny(attack="blended(opacity=0.6)", pretrain_rounds=2, threshold=0.3))
    x, y = digits[2] / np.float32(255), digits[3]
    confidence = plain.softmax(np.asarray(plain.logits(result.params, x))).max(axis=1)
    assert 0 < result.metrics["rejected"].iloc[-1] == pytest.approx(np.mean(confidence < 0.3))
    clean = result.simulation.init().params
    q = plain.softmax(np.asarray(plain.logits(clean, blended(x[y != 2], 0.6))))
    expected = np.mean((q.argmax(axis=1) == 2) & (q.max(axis=1) >= 0.3))
    assert result.summary["base_rate"] == pytest.approx(expected)
    assert result.summary["attack_success_last"] > expected + 0.2


@pytest.mark.parametrize(
    ("schedule", "attackers", "success", "expected"),
    [
        ("continuous(stop=2)", [2, 2, 0, 0, 0, 0], [0.1, 0.9, 0.8, 0.5, 0.4, 0.9], (3, True)),
        ("continuous(stop=2)", [2, 2, 0, 0, 0, 0], [0.9] * 6, (4, False)),
        ("single_shot", [0, 1, 0, 1, 0, 0], [0, 0.9, 0.2, 0.3, 0.9, 0.9], (0, True)),
        ("random", [1, 0, 2, 0, 0, 0], [0.9, 0.9, 0.9, 0, 0, 0], (None, None)),
    ],
)
def test_the_lifespan_counts_from_the_last_attack(tiny, schedule, attackers, success, expected):
    simulation = fljax.Simulation(tiny(attack="dba", schedule=schedule, rounds=6))
    rows = pd.DataFrame({"round": range(1, 7), "attackers": attackers, "attack_success": success})
    assert tuple(summary._lifespan(simulation, rows).values()) == expected
