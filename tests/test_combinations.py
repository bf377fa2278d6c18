"""Every attack with every defence, and every defence with every rule, for one round."""

import gc
import itertools

import jax
import numpy as np
import pytest
from helpers import METHODS, first_round, flat, with_rare_inputs

pytestmark = pytest.mark.slow

ATTACKS = [with_rare_inputs(attack, (14, 14)) for attack in METHODS["attack"]]
RULES, DEFENSES = METHODS["aggregator"], METHODS["defense"]
# Each run covers a pair of each kind. The attacks shift, so that they meet several rules.
CASES = [
    (defense, ATTACKS[(place + 3 * shift) % len(ATTACKS)], RULES[place % len(RULES)])
    for shift, defense in enumerate(DEFENSES)
    for place in range(max(len(ATTACKS), len(RULES)))
]
VARIANTS = [
    "flip(released, budget=0.01, epochs=2)",
    "flip(inverter=abs, budget=0.01, epochs=2)",
    "lin(variant=per_batch, server_steps=3, budget=0.02, epochs=2, inverter=abs)",
    "lin(server_steps=3, client_steps=3, inverter=abs)",
    "stamping(steps=3, inverter=abs)",
    "all_targets(steps=2, repair_steps=2)",
]


@pytest.fixture(autouse=True)
def compile_quickly_and_release():
    """Other modules run each method optimised. Here that would double the time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    gc.collect()


def assert_runs(tiny, digits, devices=1, **changes):
    small = [a[:, ::2, ::2] if a.ndim > 1 else a for a in digits]
    experiment = tiny(data=small, clients=10, clients_per_round=8, eval_every=2, **changes)
    _, before, after, metrics = first_round(experiment, devices=devices)
    assert not metrics["diverged"] and np.isfinite(metrics["clients"]["norm"]).all()
    assert np.isfinite(flat(after.weights)).all()
    assert (flat(after.weights) != flat(before.weights)).any() or not metrics["clients"][
        "accepted"
    ].any()


@pytest.mark.parametrize(
    ("defense", "attack", "rule"), CASES, ids=lambda x: str(x).partition("(")[0]
)
def test_a_round_runs(tiny, digits, defense, attack, rule):
    assert_runs(tiny, digits, defense=defense, attack=attack, aggregator=rule)


@pytest.mark.parametrize(
    ("defense", "attack"), list(zip(VARIANTS, itertools.cycle(["dba", "neurotoxin"])))
)
def test_each_variant_runs_on_a_convolutional_model(tiny, digits, defense, attack):
    assert_runs(tiny, digits, devices=2, model="lenet5", defense=defense, attack=attack)
