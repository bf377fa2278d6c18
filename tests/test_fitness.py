"""The short form of experiments/fitness, and proof that it can fail."""

from pathlib import Path

import optax
import pytest

from experiments.fitness import checks as fitness
from fljax import aggregators
from fljax.engine import aggregation
from fljax.engine.local_training import flat

CHECKS = {f"{check.method}-{check.job}": check for check in fitness.checks(short=True)}
_MEASURED = {}


def control(check):
    key = str(check.control)
    if key not in _MEASURED:
        _MEASURED[key] = fitness.measure(check.control, 0)
    return _MEASURED[key]


def computes_little(check):
    return "model" in check.fields and "aggregator" in check.fields


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if computes_little(check) else pytest.mark.optimised)
        for name, check in CHECKS.items()
        if not check.may_fail
    ],
)
def test_it_does_its_job(name):
    own, without = fitness.measure(CHECKS[name].fields, 0), control(CHECKS[name])
    assert CHECKS[name].passes(own, without), f"{own}, and {without} without it"


@pytest.mark.slow
@pytest.mark.optimised
def test_it_fails_if_fltrusts_server_trains_for_a_clients_epochs(monkeypatch):
    def one_epoch(key, server, sizes):
        return flat(
            optax.tree.sub(server.train(key, server.root, server.recipe), server.weights)
        ).params

    monkeypatch.setattr(aggregation, "root_update", one_epoch)
    check = CHECKS["fltrust-learns"]
    assert not check.passes(fitness.measure(check.fields, 0), control(check))


@pytest.mark.slow
@pytest.mark.optimised
def test_it_fails_if_f_is_a_fifth_of_the_round(monkeypatch):
    monkeypatch.setattr(aggregators.Tolerant, "expecting", lambda self, *_: self)
    check = CHECKS["trimmed_mean-defends"]
    assert not check.passes(fitness.measure(check.fields, 0), control(check))


def test_the_manual_has_every_method_and_exception():
    page = (Path(__file__).parents[1] / "docs/fitness.md").read_text(encoding="utf-8")
    table = "".join(line for line in page.splitlines() if line.startswith("|"))
    for check in fitness.checks(short=False):
        assert f"`{'--attack=' * (check.job == 'attacks')}{check.method}" in table
    assert all(reason in page for reason in fitness.EXCEPTIONS.values())
