"""What the engine hands to a user's own plug-ins, and what it keeps from them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import first_round, flat, run

from fljax.aggregators import Aggregator, FedAvg
from fljax.attacks import Attack
from fljax.components import Setup
from fljax.defenses import Defense, Server
from fljax.engine.programs import run_round
from fljax.training import Client


class CountVisits(Defense):
    def init_server(self, key, server):
        return 0

    def init_client(self, setup):
        return {"visits": 0, "heard": jnp.zeros(3, int)}

    def after_round(self, key, state, server):
        return state + 1

    def train(self, client):
        local, state = super().train(client)
        return local, {"visits": state["visits"] + 1, "heard": jnp.full(3, client.message)}


class Spy(Attack):
    """Keeps what it is shown, and sends a constant."""

    sends: float = 0.0

    def init(self, key, setup):
        rows = jnp.zeros((setup.clients_per_round, setup.num_params))
        return {"rounds": 0, "size": 0, "seen": rows, "pool": rows[:, 0] > 0, "probed": rows[0]}

    def prepare(self, key, state, adversary):
        return state | {"size": adversary.data(0).size}

    def craft(self, key, state, view):
        probed = view.rule(view.updates, view.pool).params if view.rule else state["probed"]
        seen = {"seen": view.updates, "pool": view.pool, "probed": probed}
        return jnp.full_like(probed, self.sends), state | seen | {"rounds": state["rounds"] + 1}


class InformedSpy(Spy):
    knowledge = "honest"
    probes_rule = True


class CountCalls(FedAvg):
    def init(self, setup):
        return 0

    def apply(self, key, state, updates):
        return updates.mean(), state + 1


class FollowRoot(Aggregator):
    needs_root = True

    def apply(self, key, state, updates):
        return updates.mean()._replace(params=updates.root), state

    def after_step(self, key, state, params):
        return params / jnp.linalg.norm(params)


def median(updates):
    return jnp.median(updates, axis=0)


def test_client_state_follows_the_id_and_attackers_skip_the_defence(tiny):
    result = run(
        tiny(defense=CountVisits(), attack="dba", schedule="continuous(start=3)", rounds=4),
        devices=4,
    )
    honest = result.clients.query("attacker == 0")
    np.testing.assert_array_equal(
        result.state.clients["visits"], np.bincount(honest["client"], minlength=8)
    )
    last_visit = honest.groupby("client")["round"].max()
    np.testing.assert_array_equal(
        result.state.clients["heard"][last_visit.index.to_numpy(), 0], last_visit - 1
    )


def test_a_defence_is_handed_nothing_of_the_attack_and_no_single_update():
    def names(cls):
        return {field.name for field in dataclasses.fields(cls)}

    assert names(Server) == {"model", "weights", "root", "split", "recipe", "augment", "round"}
    public = {"key", "model", "weights", "recipe", "message", "server_lr"}
    assert names(Client) == public | {"data", "state", "hooks", "proceed"}
    assert not any("attack" in name or "target" in name for name in names(Setup))


def test_own_knowledge_sees_no_honest_update_and_changes_none(tiny):
    simulation, _, after, metrics = first_round(tiny(attack=Spy(sends=0.5)))
    attacker, norms = metrics["clients"]["attacker"], metrics["clients"]["norm"]
    clean_norms = first_round(tiny())[3]["clients"]["norm"]
    seen = np.linalg.norm(after.attack["seen"], axis=1)
    np.testing.assert_allclose(seen, np.where(attacker, clean_norms, 0), rtol=1e-5)
    np.testing.assert_allclose(norms, np.where(attacker, 0.5 * 7850**0.5, clean_norms), rtol=1e-5)
    np.testing.assert_array_equal(after.attack["pool"], attacker)
    assert not after.attack["probed"].any()
    assert after.attack["size"] == simulation.client_sizes[int(simulation.federation.attackers[0])]


def test_honest_knowledge_pools_honest_rows_and_probing_leaves_the_rule_alone(tiny):
    _, _, after, metrics = first_round(tiny(attack=InformedSpy(), aggregator=CountCalls()))
    honest = ~metrics["clients"]["attacker"]
    np.testing.assert_array_equal(after.attack["pool"], honest)
    np.testing.assert_allclose(
        after.attack["probed"], after.attack["seen"][honest].mean(0), atol=1e-7
    )
    assert after.attack["probed"].any() and after.aggregator == 1


def test_an_attack_rests_in_rounds_without_attackers(tiny):
    result = run(tiny(attack=Spy(), attackers=1, schedule="random", rounds=12))
    assert 0 < result.state.attack["rounds"] == result.metrics["attackers"].sum() < 12


@pytest.mark.parametrize("poison", [np.inf, 1e20])
def test_rows_that_are_not_finite_act_as_deleted(tiny, poison):
    _, before, after, metrics = first_round(tiny(attack=Spy(sends=poison)))
    zeros = first_round(tiny(attack=Spy(sends=0.0)))[2]
    np.testing.assert_array_equal(metrics["clients"]["accepted"], ~metrics["clients"]["attacker"])
    step, diluted = (flat(state.params) - flat(before.params) for state in (after, zeros))
    np.testing.assert_allclose(step, diluted * 5 / 3, atol=1e-7)
    assert not metrics["diverged"]


def test_a_plain_function_is_a_rule(tiny):
    _, before, after, metrics = first_round(
        tiny(attack=InformedSpy(sends=9.0), aggregator="test_protocols.median")
    )
    rows = np.where(metrics["clients"]["attacker"][:, None], 9, after.attack["seen"])
    np.testing.assert_allclose(
        flat(after.params) - flat(before.params), np.median(rows, 0), atol=1e-7
    )
    assert np.isnan(metrics["clients"]["weight"]).all()


def test_a_rule_can_ask_for_the_root_update_and_change_the_model(tiny):
    result = run(tiny(aggregator=FollowRoot(), rounds=5))
    assert np.linalg.norm(flat(result.params)) == pytest.approx(1)
    assert result.summary["accuracy_last"] > 0.5


def test_a_plug_in_can_refuse_a_setup(tiny):
    class Picky(Defense):
        def check(self, setup):
            raise ValueError(f"{setup.num_params} parameters are too many")

    with pytest.raises(ValueError, match="7850 parameters are too many"):
        run(tiny(defense=Picky()))


def test_state_that_cannot_fit_is_refused_before_it_is_made(tiny):
    class Hoarder(Defense):
        def init_client(self, setup):
            return jnp.zeros((10**6, 10**6))

    # 4,000 GB for each of 8 clients, and twice more for the 3 that a device trains.
    with pytest.raises(ValueError, match=r"needs about 56000\.0 GB .* Lower clients:"):
        run(tiny(defense=Hoarder()))


def test_the_round_has_no_host_callback_and_gathers_no_matrix_of_updates(tiny):
    simulation, before, _, _ = first_round(
        tiny(attack="dba", aggregator="rfa", clients_per_round=6)
    )
    lowered = run_round.lower(simulation.plan, simulation.federation, before)
    program = lowered.compile().as_text()
    assert "callback" not in lowered.as_text()
    assert "f32[6,3925]" in program and "f32[6,7850]" not in program


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda updates: updates.mean(), "Wrong.apply must return an Aggregate and its state"),
        (lambda updates: (updates.params.mean(0), 0), "Wrong.apply must return an Aggregate"),
        (lambda updates: (updates.mean()._replace(params=updates.norms), 0), r"\(5,\), not \(7850"),
        (lambda updates: (updates.mean(), updates.norms), r"starts with the shapes \[\(\)\].*\(5,"),
    ],
)
def test_what_a_rule_returns_wrongly_is_named(tiny, returned, message):
    class Wrong(CountCalls):
        def apply(self, key, state, updates):
            return returned(updates)

    with pytest.raises(ValueError, match=message):
        first_round(tiny(aggregator=Wrong()), devices=1)
