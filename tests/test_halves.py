"""The round as two programs."""

import logging
import re

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import flat, run

from fljax import aggregators
from fljax.engine import halves


def compiled(caplog, experiment):
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run(experiment, devices=1)
    return re.findall(r"XLA compilation of jit\((run_\w+)", caplog.text)


@pytest.mark.slow
def test_another_rule_or_untargeted_attack_does_not_compile_training_again(tiny, caplog):
    def fields(**changes):
        return tiny(batch_size=19, rounds=1, **changes)  # No other test has this size.

    assert compiled(caplog, fields(aggregator="median")) == ["run_training", "run_closing"]
    assert compiled(caplog, fields(attack="lie", attackers=1)) == ["run_closing"]
    assert compiled(caplog, fields(aggregator="chain(nnm, rfa)")) == ["run_closing"]


@pytest.mark.slow
def test_an_edited_rule_compiles_only_its_own_half(tiny, caplog):
    class Scaled(aggregators.Aggregator):
        def apply(self, key, state, updates):
            return updates.combine(scale * updates.normalized(updates.weights)), state

    experiment, scale = tiny(batch_size=21, rounds=1, aggregator=Scaled()), 1.0
    assert compiled(caplog, experiment) == ["run_training", "run_closing"]
    scale = 0.5
    assert compiled(caplog, experiment) == ["run_closing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"aggregator": "foolsgold", "attack": "oblivion", "algorithm": "scaffold"},
        {"aggregator": "chain(arc, crfl)", "attack": "mimic", "dropout": 0.3},
        {"aggregator": "centered_clip", "attack": "neurotoxin", "defense": "stamping"},
    ],
)
def test_two_programs_give_what_one_does(tiny, method, monkeypatch):
    two = run(tiny(**method), devices=3)  # Three do not divide the 7,850 parameters.
    monkeypatch.setattr(halves, "are_used", lambda _: False)
    one = run(tiny(**method), devices=3)
    np.testing.assert_allclose(flat(two.params), flat(one.params), atol=1e-6)
    pd.testing.assert_frame_equal(two.clients, one.clients, rtol=1e-4)
