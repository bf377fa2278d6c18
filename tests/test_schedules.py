import numpy as np
import pytest
from helpers import run

import fljax
from fljax.engine.experiment import read_value


def attackers_by_round(result):
    rows = result.clients.query("attacker == 1")
    ranks = np.asarray(result.simulation.federation.ranks)
    return {number: sorted(ranks[ids]) for number, ids in rows.groupby("round")["client"]}


def test_continuous_puts_all_attackers_in_each_round_of_its_window(tiny):
    result = run(tiny(attack="dba", schedule="continuous(start=2, stop=4)", rounds=6))
    assert attackers_by_round(result) == {2: [0, 1], 3: [0, 1], 4: [0, 1]}
    assert result.metrics["attackers"].tolist() == [0, 2, 2, 2, 0, 0]


def test_single_shot_takes_attackers_in_turn(tiny):
    result = run(tiny(attack="dba", attackers=4, schedule="single_shot", rounds=11))
    assert attackers_by_round(result) == {2: [0], 4: [1], 6: [2], 8: [3]}


@pytest.mark.slow
def test_a_share_of_attackers_is_drawn_like_anyone(tiny):
    result = run(tiny(attack="dba(epochs=1)", attackers=0.25, rounds=400, eval_every=400))
    assert result.simulation.settings()["schedule"].startswith("random")
    assert set(result.metrics["attackers"]) == {0, 1, 2}
    assert (result.clients.groupby("round")["client"].nunique() == 5).all()
    # Each client is in 5 of 8 rounds; four standard deviations are 0.1.
    assert np.bincount(result.clients["client"]) / 400 == pytest.approx(5 / 8, abs=0.1)


@pytest.mark.slow
def test_one_scaled_shot_replaces_the_model(tiny):
    def success(attack):
        experiment = tiny(
            attack=attack, attackers=1, schedule="single_shot", pretrain_rounds=20, rounds=2
        )
        return run(experiment).metrics["attack_success"].tolist()

    (before, scaled), (_, unscaled) = (
        success(f"badnets(lr=0.1, lr_decay=1, scale={scale})") for scale in (None, 1)
    )
    assert before < 0.1 and scaled > 0.9 and unscaled < scaled - 0.3


def test_attackers_can_be_chosen_by_size_or_by_id(tiny):
    def split(choice):
        return fljax.Simulation(tiny(attacker_choice=choice)).split

    sizes = split("random").sizes
    by_size = sorted(sizes)
    assert sizes[split("smallest").attackers].tolist() == by_size[:2]
    assert sizes[split("Largest").attackers].tolist() == by_size[:-3:-1]
    nearest = sorted(abs(sizes - sizes.mean()))[:2]
    assert abs(sizes[split("typical").attackers] - sizes.mean()).tolist() == nearest
    assert split(read_value("attacker_choice", "7,0,3")).attackers.tolist() == [7, 0]
    np.testing.assert_array_equal(split("typical").rows, split("random").rows)


@pytest.mark.parametrize("choice", [(1,), (1, 1), (1, 8), (1, -1), "middle"])
def test_impossible_attackers_are_refused(tiny, choice):
    with pytest.raises(ValueError, match="attacker_choice"):
        tiny(attacker_choice=choice)


def test_an_attacker_must_hold_data(tiny):
    fields = {"clients": 40, "partition": "dirichlet(alpha=0.001)", "attackers": 1}
    empty = int(fljax.Simulation(tiny(**fields)).split.sizes.argmin())
    with pytest.raises(ValueError, match="hold no data"):
        fljax.Simulation(tiny(**fields, attacker_choice=empty))
