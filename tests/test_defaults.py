"""Defaults that follow the experiment, and figures that say when a run shows nothing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import first_round, flat, run

import fljax
from fljax import aggregators, attacks, defenses
from fljax.aggregators import Aggregator, Tolerant
from fljax.reports.wording import verdict

ROWS = np.random.default_rng(0).normal(size=(10, 500)).astype(np.float32)


def rule_of(experiment):
    return fljax.Simulation(experiment).plan.aggregator


@pytest.mark.slow
def test_fltrusts_server_trains_as_long_as_a_client(tiny):
    """Its root set is a third of a client's data, so equal epochs would shorten every update."""
    experiment = tiny(partition="iid", clients=2, clients_per_round=2, attackers=0, client_lr=0.001)
    lengths = []
    for rule in ("fedavg", "fltrust"):
        _, before, after, _ = first_round(dataclasses.replace(experiment, aggregator=rule))
        lengths.append(np.linalg.norm(flat(after.params) - flat(before.params)))
    assert 0.8 < lengths[1] / lengths[0] < 1.25


@pytest.mark.parametrize(
    "name", [k for k, v in Aggregator.named.items() if issubclass(v, Tolerant)]
)
def test_the_default_f_is_the_rounds_attackers(tiny, name):
    assert rule_of(tiny(aggregator=name, clients=20, clients_per_round=13, attackers=3)).f == 3


@pytest.mark.parametrize(
    ("changes", "f"),
    [
        ({}, 4),
        ({"attackers": 0}, 0),
        ({"attackers": 0.25}, 3),
        ({"schedule": "single_shot"}, 1),
        ({"aggregator": "trimmed_mean(f=1)"}, 1),
        ({"aggregator": "chain(nnm, trimmed_mean)"}, 4),
        ({"aggregator": "crfl(base=trimmed_mean)"}, 4),
    ],
)
def test_the_default_f_follows_the_schedule_and_reaches_inner_rules(changes, f):
    assert rule_of(fljax.Experiment(**{"aggregator": "trimmed_mean", **changes})).given_f == f


def test_a_rule_that_cannot_withstand_the_attackers_says_so():
    with pytest.warns(UserWarning, match="only f=2 attackers among 10 updates, but a round has 4"):
        assert rule_of(fljax.Experiment(aggregator="bulyan")).f == 2


def test_dnc_drops_only_f_rows():
    rows = np.random.default_rng(0).normal(size=(10, 50_000))
    assert aggregators.get("dnc(f=2)").step(rows)[0].accepted.sum() == 8


@pytest.mark.parametrize("size", [1e-4, 1e-2])
def test_afa_sees_scaled_updates_in_the_cosines_of_models(size):
    """At the smaller size, every one of those cosines is 1 in float32."""
    model = np.random.default_rng(1).normal(size=500)
    noise = np.array([1.6, 1.6, 0.5, 0.6, 0.8, 1, 1.2, 1.4, 1.6, 1.8])[:, None]
    rows = size * (noise * ROWS + 2) * np.where(np.arange(10) < 2, 10, 1)[:, None]
    taken = {
        on: aggregators.get(f"afa({on})").step(rows, global_model=model)[0].accepted
        for on in ("", "cosine_on=updates")
    }
    assert not taken[""][:2].any() and taken["cosine_on=updates"][:2].all()


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_centered_clipping_clips_at_any_scale(size):
    rows = size * ROWS * np.where(np.arange(10) < 2, 8, 1)[:, None]
    weight = aggregators.get("centered_clip").step(rows)[0].weight
    np.testing.assert_allclose(weight, np.where(np.arange(10) < 2, 0.1 / 8, 0.1), rtol=0.1)


def test_monna_trusts_the_server_and_no_client(tiny):
    experiment = tiny(aggregator="monna", attack="gaussian", clients=5, rounds=1)
    for seed in range(4):
        clients = run(dataclasses.replace(experiment, seed=seed)).clients
        assert (clients["accepted"] != clients["attacker"]).all()


@pytest.mark.slow
def test_a3fl_has_its_authors_step_range_and_rate(tiny):
    attack = "a3fl(search_epochs={}, unlearn_epochs=1)"
    changes = {"partition": "iid", "batch_size": 128}  # So that an epoch is one step.
    pattern = first_round(tiny(attack=attack.format(1), **changes))[2].attack[2:7, 2:7]
    np.testing.assert_allclose(np.abs(pattern - 0.5).max(), 0.002, rtol=1e-3)
    far = "a3fl(search_epochs=1, unlearn_epochs=1, search_lr=1)"
    pattern = first_round(tiny(attack=far, **changes))[2].attack[2:7, 2:7]
    np.testing.assert_allclose([pattern.min(), pattern.max()], [0.09, 0.9])
    honest = fljax.Simulation(tiny(client_lr=0.123)).plan.recipe
    assert attacks.A3FL().recipe(honest).lr(0) == pytest.approx(0.123)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_an_optimizer_with_its_own_decay_decays_once(tiny, name):
    """Pixels that are always 0 have no gradient, so only the decay moves their weights."""
    changes = {"partition": "iid", "batch_size": 128, "client_lr": 0.1, "client_optimizer": name}
    for decay in (0, 0.2):
        _, before, after, _ = first_round(tiny(**changes, weight_decay=decay))
        kernels = [jax.tree.leaves(state.params)[1][0] for state in (before, after)]
        np.testing.assert_allclose(kernels[1], (1 - 0.1 * decay) * kernels[0], rtol=1e-5)


@pytest.mark.parametrize("attack", ["badnets", "dba", "blended"])
def test_a_default_trigger_follows_the_range_of_a_table(tiny, digits, attack):
    def stamped(scale):
        table = [scale * (x.reshape(len(x), -1) / 255) if x.ndim > 1 else x for x in digits]
        resolved = fljax.Simulation(tiny(data=table, attack=attack)).plan.attack
        return resolved.trigger((784,)).stamp(table[2].astype(np.float32))

    np.testing.assert_allclose(stamped(255), 255 * stamped(1), rtol=1e-4, atol=1e-3)


class SendsNaN(attacks.Attack):
    def craft(self, key, state, view):
        return view.updates * jnp.nan, state


@pytest.mark.slow
def test_an_attack_that_never_reached_the_rule_is_marked_everywhere(tiny, tmp_path):
    axes = {"attack": {"Huge": "badnets(lr=1e30)", "NaN": SendsNaN(), "Real": "sign_flip"}}
    rows = {"Whole": {}, "Half": {"server_lr": 0.5}}
    options = {"out": tmp_path, "progress": False, "devices": 2, "seeds": 2}
    table = fljax.sweep(tiny(rounds=1), rows=rows, **axes, **options)
    assert table["not_attacked"].tolist() == [2, 2, 0] * 2
    lines = (tmp_path / "table.md").read_text().splitlines()
    cells = [line.split("|")[2:-1] for line in lines if line.startswith("| Half")]
    # Accuracy with its worst case, attack success, and the differences of both.
    marks = [[True, True, False, True], [True], [True, True, False], [True]]
    assert [["not attacked" in cell for cell in row] for row in cells] == marks
    assert all("not attacked" in (tmp_path / x).read_text() for x in ("table.tex", "report.html"))
    first = fljax.load(tmp_path / pd.read_csv(tmp_path / "runs.csv")["folder"][0])
    assert "Not attacked: 100.00 % of the attackers' updates" in verdict(first.summary)


def test_a_backdoor_from_some_classes_is_measured_on_those(tiny, digits):
    result = run(tiny(attack="badnets(source=[1, 4], target=7)", rounds=4))
    inputs, labels = digits[2:]
    stamped = result.simulation.plan.attack.trigger((28, 28, 1)).stamp(inputs / 255)
    hits = result.predict(np.asarray(stamped)).argmax(axis=1) == 7
    expected = hits[np.isin(labels, [1, 4])].mean()
    assert result.summary["attack_success_last"] == pytest.approx(expected)
    assert expected > 2 * hits[~np.isin(labels, [1, 4, 7])].mean()
    assert result.classes.dropna(subset="attack_success")["class"].tolist() == [1, 4]


def test_a_flip_of_one_class_shows_in_attack_success_and_by_class(tiny, digits, tmp_path):
    result = run(tiny(attack="label_flip(source=2, target=0)", attackers=4), out=tmp_path)
    labels, predicted = digits[3], result.predict(digits[2]).argmax(axis=1)
    success = np.mean(predicted[labels == 2] == 0)
    assert result.summary["attack_success_last"] == pytest.approx(success) and success > 0.5
    classes = pd.read_csv(tmp_path / "classes.csv")
    right = pd.Series(predicted == labels)
    np.testing.assert_allclose(classes["recall"], right.groupby(labels).mean())
    np.testing.assert_allclose(classes["precision"].dropna(), right.groupby(predicted).mean())


@pytest.mark.slow
def test_the_base_rate_is_the_first_models_on_the_last_trigger(tiny, digits, tmp_path):
    attack = "a3fl(search_epochs=2, unlearn_epochs=1, search_lr=0.1, row=9, col=9, side=9)"
    experiment = tiny(attack=attack, pretrain_rounds=3, rounds=2)
    run(dataclasses.replace(experiment, rounds=1), out=tmp_path)
    result = run(experiment, out=tmp_path)
    simulation = result.simulation
    first, inputs = simulation.init(), digits[2][digits[3] != 2] / 255
    stamped = simulation.plan.attack.trigger((28, 28, 1), state=result.state.attack).stamp(inputs)
    expected = np.mean(simulation.plan.model.logits(first.weights, stamped).argmax(axis=1) == 2)
    assert result.summary["base_rate"] == pytest.approx(expected)
    assert expected > 2 * simulation.evaluate(first)["attack_success"]


@pytest.mark.slow
def test_a_rule_and_a_defence_can_log_numbers(tiny):
    class Rule(aggregators.Aggregator):
        logged = ("largest",)

        def apply(self, key, state, updates):
            return updates.mean(), {"largest": updates.norms.max()}

    class Counter(defenses.Defense):
        logged = ("seen",)

        def after_round(self, key, state, server):
            return {"seen": state["seen"] + 1}

    for rule in (Rule(), aggregators.CRFL(base=Rule())):
        result = run(tiny(aggregator=rule, defense=Counter()))
        largest = result.clients.groupby("round")["norm"].max()
        np.testing.assert_allclose(result.metrics["aggregator.largest"], largest, rtol=1e-5)
        assert result.metrics["defense.seen"].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_every_hook_of_a_base_is_used_or_the_pair_is_refused(tiny):
    class Crafts(attacks.BadNets):
        def craft(self, key, state, view):
            return jnp.zeros_like(view.model).at[0].set(7), state

    class Trains(attacks.BadNets):
        def train(self, client):
            return client.weights, client.state

    class Prepares(attacks.MinMax):
        def prepare(self, key, state, adversary):
            return state

    class Keeps(aggregators.NNM):
        def after_step(self, key, state, params):
            return params

    for tactic in (attacks.PGD, attacks.Neurotoxin):
        clients = first_round(tiny(attack=tactic(base=Crafts(epochs=1))))[3]["clients"]
        assert clients["norm"][clients["attacker"]].tolist() == [7, 7]
    for changes in [
        {"attack": attacks.PGD(base=Trains())},
        {"attack": attacks.Oblivion(base=Prepares())},
        {"aggregator": aggregators.chain(Keeps(), "median")},
    ]:
        with pytest.raises(ValueError, match="would be ignored"):
            fljax.Simulation(tiny(**changes))
