"""Rules that run models, attackers' state, mixed attacks, chained defences and algorithms."""

import jax
import jax.numpy as jnp
import nnx_models
import numpy as np
import optax
import pytest
import tutorial
from helpers import abstract_state, assert_trained, first_round, flat, run
from jax.flatten_util import ravel_pytree

import fljax
from fljax import aggregators, algorithms, attacks, defenses
from fljax.engine.programs import run_round
from fljax.training import fit


def model_named(name):
    return nnx_models.Net if name == "nnx" else name


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "resnet18(width=4)", "mlp", "nnx"])
def test_the_tutorials_rule_works_with_every_model_on_1_and_4_devices(tiny, model):
    assert tutorial.LINES["Reputation"] < 30
    fields = {"attack": "sign_flip(20)", "attackers": 1, "eval_every": 2, "client_lr": 0.01}
    experiment = tiny(model=model_named(model), aggregator=tutorial.Reputation(), **fields)
    one, four = (first_round(experiment, devices=count)[1:] for count in (1, 4))
    assert_trained(*one)
    roster, reputation = one[2]["clients"], one[1].aggregator["reputation"]
    assert roster["score"].argmax() == roster["attacker"].argmax()
    assert reputation[roster["client"][roster["attacker"]]] == one[2]["aggregator.lowest"] == 0.5
    np.testing.assert_allclose(four[2]["clients"]["score"], roster["score"], rtol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_running_models_takes_no_memory_for_further_clients(tiny, devices):
    def needed(rule, count):
        sizes = {"clients": count, "clients_per_round": count, "partition": "iid"}
        experiment = tiny(model="lenet5", aggregator=rule, **sizes)
        simulation = fljax.Simulation(experiment, devices=devices)
        given = (simulation.plan, simulation.federation, abstract_state(simulation))
        memory = run_round.lower(*given).compile().memory_analysis()
        return memory.temp_size_in_bytes, 4 * simulation.plan.setup.num_params * count / devices

    more, updates = np.subtract(*(needed(tutorial.Reputation(), count) for count in (160, 80)))
    # Every rule has up to three copies of the updates. One model's activations are above ten.
    assert more < 3.1 * updates


class Loss(aggregators.Aggregator):
    """Scores each client's model, and first takes a step on the root set."""

    needs_server = True
    logged = ("round",)

    def begin_round(self, key, state, server):
        return server.train(key, server.root, server.recipe, most=1), {"round": 1.0 * server.round}

    def apply(self, key, state, updates):
        model, root = updates.server.model, updates.server.root

        def loss(weights, offset):
            return (
                model.task.losses(model.logits(weights, root.inputs), root.labels).mean() + offset
            )

        score = updates.map_models(loss, updates.clients)
        return updates.combine(jnp.zeros(len(score)))._replace(score=score), state


@pytest.mark.parametrize(("devices", "chunk_size"), [(1, None), (2, 2)])
def test_a_rule_gets_each_clients_model_and_can_train_before_the_round(tiny, devices, chunk_size):
    options = {"devices": devices, "chunk_size": chunk_size, "keep_updates": 1}
    simulation, before, after, metrics = first_round(tiny(aggregator=Loss()), **options)
    assert metrics["aggregator.round"] == 1 and (flat(after.params) != flat(before.params)).all()
    x, y = simulation.dataset.train.take(simulation.split.root)
    models = flat(after.params) + metrics["updates"]
    logits = x.reshape(-1, 784) / 255 @ models[:, 10:].reshape(5, 784, 10) + models[:, None, :10]
    losses = np.log(np.exp(logits).sum(axis=2)) - logits[:, np.arange(len(y)), y]
    roster = metrics["clients"]
    np.testing.assert_allclose(roster["score"], losses.mean(axis=1) + roster["client"], rtol=1e-5)


def test_a_rule_that_runs_models_must_say_so_and_needs_a_simulation(tiny):
    class Silent(Loss):
        needs_server = False

    with pytest.raises(ValueError, match="must set needs_server"):
        first_round(tiny(aggregator=Silent()))
    with pytest.raises(ValueError, match="needs a simulation"):
        aggregators.get(Loss())(np.ones((3, 2)))


class Watching(attacks.Attack):
    logged = ("rounds", "visits")

    def init(self, key, setup):
        return {"rounds": 0, "visits": 0, "model": jnp.zeros(setup.num_params)}

    def init_attacker(self, setup):
        return 0

    def remember(self, client, local):
        return client.own_state + 1 + 100 * client.rank

    def observe(self, key, state, adversary):
        model, visits = ravel_pytree(adversary.weights.params)[0], adversary.own_states.sum()
        return {"rounds": state["rounds"] + adversary.round, "visits": visits, "model": model}

    def craft(self, key, state, view):
        return view.updates, state


def test_attackers_keep_their_own_state_and_see_every_round(tiny):
    result = run(tiny(attack=Watching(), schedule="random(start=3)", rounds=8))
    state, ids = result.state, result.simulation.split.attackers
    visits = np.bincount(result.clients.query("attacker == 1")["client"], minlength=8)[ids]
    assert visits.min() > 0 and state.attack["rounds"] == sum(range(9))
    np.testing.assert_array_equal(state.attackers, visits * [1, 101])
    np.testing.assert_array_equal(state.attack["model"], flat(state.params))


class OnFeatures(defenses.Defense):
    needs_features = True

    def loss(self, client, logits, batch, params):
        layer = params["Dense_3"]
        again = batch.features @ layer["kernel"] + layer["bias"]
        return super().loss(client, again, batch, params)


@pytest.mark.slow
def test_a_loss_can_see_the_inputs_of_the_last_layer(tiny):
    ours, plain = (
        first_round(tiny(model="mlp", defense=defense, eval_every=2), devices=1)[2]
        for defense in (OnFeatures(), "none")
    )
    np.testing.assert_allclose(flat(ours.params), flat(plain.params), atol=1e-6)


def sent(experiment):
    """The attackers' rows by rank, the honest ones, and the metrics."""
    simulation, _, _, metrics = first_round(experiment, keep_updates=1, devices=1)
    roster, rows = metrics["clients"], metrics["updates"]
    places = np.searchsorted(roster["client"], simulation.split.attackers)
    return rows[places], rows[~roster["attacker"]], metrics


@pytest.mark.slow
def test_each_attack_of_a_mix_gets_its_own_attackers_and_knowledge(tiny):
    sizes = {"clients_per_round": 8, "attackers": 6}
    mixed, honest, metrics = sent(
        tiny(attack="mix(badnets, lie, ipm(1, knowledge=honest))", **sizes)
    )
    benign = sent(tiny(attack="sign_flip", **sizes))[0] * -1
    backdoored, _, alone = sent(tiny(attack="badnets", **sizes))
    np.testing.assert_allclose(mixed[0::3], backdoored[0::3], atol=1e-6)
    lie = benign[1::3].mean(axis=0) - 1.5 * benign[1::3].std(axis=0, ddof=1)
    np.testing.assert_allclose(mixed[1::3], [lie] * 2, atol=1e-6)
    np.testing.assert_allclose(mixed[2::3], [-honest.mean(axis=0)] * 2, atol=1e-6)
    assert metrics["attack.lie.gamma"] == -1.5
    assert 0 <= metrics["attack_success"] <= alone["attack_success"]


@pytest.mark.slow
def test_dba_in_a_mix_divides_its_whole_trigger_among_its_own_attackers(tiny):
    blackout = {"augment": lambda key, inputs: 0 * inputs, "weight_decay": 0, "attackers": 4}
    rows = sent(tiny(attack="mix(dba(epochs=1, weight_decay=0), lie)", **blackout))[0]
    first, _, second, _ = rows[:, 10:].reshape(4, 784, 10).any(axis=2)
    whole = attacks.DBA().trigger((28, 28, 1)).mask.ravel() > 0
    assert first.sum() == second.sum() == 8 and ((first | second) == whole).all()


def test_the_success_of_a_mix_pools_its_backdoors(tiny):
    attack = "mix(badnets(target=1), sig(target=7, source=[3]))"
    simulation = fljax.Simulation(tiny(attack=attack), devices=1)
    always_seven = {
        "Dense_0": {"bias": np.eye(10, dtype="f")[7], "kernel": np.zeros((784, 10), "f")}
    }
    scores = simulation.evaluate(simulation.start(fljax.models.Weights(always_seven, {})))
    labels = simulation.dataset.test.labels
    assert scores["attack_success"] == sum(labels == 3) / (sum(labels != 1) + sum(labels == 3))


class Darken(defenses.Defense):
    def batch(self, client, key, batch):
        return batch._replace(inputs=batch.inputs / 2, extra=3.0)

    def loss(self, client, logits, batch, params):
        return super().loss(client, logits, batch, params) + batch.extra * batch.mean(logits[:, 0])


class Longer(defenses.Defense):
    logged = ("rounds",)

    def init_client(self, setup):
        return 0

    def train(self, client):
        recipe = fljax.training.Recipe(2, 0.01, 0, 0, 16)
        weights, _ = super().train(type(client)(**vars(client) | {"recipe": recipe}))
        return weights, client.state + 1

    def batch(self, client, key, batch):
        return batch._replace(inputs=batch.inputs + client.message["rounds"] + 1, extra=5.0)

    def loss(self, client, logits, batch, params):
        return batch.extra * super().loss(client, logits, batch, params)

    def repair(self, key, state, server):
        return optax.tree.scale(2, server.weights), {"rounds": state["rounds"] + 1}


class Both(defenses.Defense):
    def train(self, client):
        def loss(logits, batch, params):
            return 5 * Both.loss(self, client, logits, batch, params) + 3 * batch.mean(logits[:, 0])

        start = (client.key, client.model, client.weights, client.data)
        recipe = fljax.training.Recipe(2, 0.01, 0, 0, 16)
        prepare = lambda _, batch: batch._replace(inputs=batch.inputs / 2 + 1)  # noqa: E731
        return fit(*start, recipe, prepare=prepare, loss=loss), client.state


def test_a_chain_applies_every_hook_of_every_defence(tiny):
    chained = tiny(defense=defenses.chain(Darken(), Longer()))
    _, _, after, metrics = first_round(chained, devices=1)
    expected = first_round(tiny(defense=Both()), devices=1)[2]
    np.testing.assert_allclose(flat(after.params), 2 * flat(expected.params), atol=1e-4)
    assert metrics["defense.Longer.rounds"] == 1 and after.clients[1].sum() == 5
    with pytest.raises(ValueError, match=r"Both\.train does not call super"):
        first_round(tiny(defense=defenses.chain(Darken(), Both())))


class Still(defenses.Defense):
    def after_local_step(self, client, step, params):
        return client.weights.params


@pytest.mark.slow
@pytest.mark.parametrize("goals", ["targets", "pairs"])
def test_a_chain_reaches_into_flips_own_loop(tiny, goals):
    chained = defenses.chain(f"flip(budget=0.01, epochs=1, goals={goals})", Still())
    _, before, after, metrics = first_round(tiny(defense=chained), devices=1)
    assert (flat(after.clients) != flat(before.clients)).any()
    assert not metrics["clients"]["norm"].any()


@pytest.mark.slow
def test_the_adaptive_attack_still_reads_the_maps_in_a_chain(tiny):
    defense, attack = "all_targets(steps=1, repair_steps=1)", "all_targets_adaptive(epochs=1)"
    alone, chained, without = (
        sent(tiny(attack=attack, defense=name))[0]
        for name in (defense, f"chain({defense}, mixup)", "mixup")
    )
    assert np.abs(chained - alone).max() < 1e-6 < 1e-3 < np.abs(without - alone).max()


class Scaffold(algorithms.Algorithm):
    """Karimireddy et al., 2020, as a user would write it."""

    def init_server(self, params):
        return optax.tree.zeros_like(params)

    init_client = init_server

    def gradient(self, visit, grads, params):
        return jax.tree.map(lambda g, c, own: g + c - own, grads, visit.server, visit.state)

    def upload(self, visit, update):
        length = visit.steps * visit.recipe.lr
        delta = jax.tree.map(lambda c, x: -c - x / length, visit.server, update)
        return update, delta, optax.tree.add(visit.state, delta)

    def step(self, state, uploads):
        return uploads.aggregate, optax.tree.add_scale(
            state, 1 / uploads.num_clients, uploads.further
        )


@pytest.mark.slow
@pytest.mark.parametrize("keep_updates", [None, 1], ids=["streamed", "rows"])
def test_an_algorithm_has_state_a_gradient_and_an_upload(tiny, keep_updates):
    plain = {"momentum": 0, "weight_decay": 0, "batch_size": 256, "local_epochs": 3}
    experiment = tiny(algorithm=Scaffold(), **plain)
    simulation = fljax.Simulation(experiment, devices=2, keep_updates=keep_updates)
    state, (x, y) = simulation.init(), simulation.dataset.train
    x = np.hstack([np.ones((len(x), 1)), x.reshape(len(x), -1) / 255])
    model, control, own = flat(state.params).reshape(785, 10), 0, np.zeros((8, 785, 10))
    for _ in range(3):
        state, metrics = simulation.step(state)
        updates, deltas = [], []
        for client in metrics["clients"]["client"]:
            rows, local = simulation.split.of(client), model
            for _ in range(3):
                errors = jax.nn.softmax(x[rows] @ local) - np.eye(10)[y[rows]]
                local = local - 0.05 * (x[rows].T @ errors / len(rows) + control - own[client])
            updates.append(local - model)
            deltas.append(-control - updates[-1] / (3 * 0.05))
            own[client] += deltas[-1]
        model, control = model + np.mean(updates, axis=0), control + np.sum(deltas, axis=0) / 8
    np.testing.assert_allclose(flat(state.params), model.ravel(), atol=1e-5)
    np.testing.assert_allclose(flat(state.algorithm), control.ravel(), atol=1e-5)
