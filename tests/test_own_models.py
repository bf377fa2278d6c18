"""Linen modules as people write them."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import first_round, flat

import fljax


def rows(x):
    return x.reshape(len(x), -1)


class Ending(nn.Module):
    last: Callable

    @nn.compact
    def __call__(self, x):
        return self.last(nn.Dense(10)(rows(x)))


class Lists(nn.Module):
    widths: list
    options: dict = dataclasses.field(default_factory=lambda: {"gain": [1.0]})
    mean: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(784))

    def setup(self):
        self.layers = [nn.Dense(width) for width in self.widths]

    def __call__(self, x):
        x = (rows(x) - self.mean) * self.options["gain"][0]
        for layer in self.layers:
            x = layer(x)
        return x


class ModeAsField(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=self.deterministic)(rows(x)))


class SowsAndDraws(nn.Module):
    @nn.compact
    def __call__(self, x, *, train=False):
        x = rows(x) + (0.1 * jax.random.normal(self.make_rng("noise")) if train else 0)
        self.sow("intermediates", "inputs", x)
        self.sow("losses", "size", x.mean())
        return nn.Dense(10)(x)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(nn.Dense)(10)(nn.RNN(nn.GRUCell(4))(x[:, ::7, :, 0])[:, -1])


class Stopped(nn.Module):
    @nn.compact
    def __call__(self, x):
        features = jax.lax.stop_gradient(nn.Dense(8, name="body")(rows(x)))
        return nn.Dense(10, name="head")(nn.Dense(8, name="neck")(features))


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [
        Lists([8, 10]),
        ModeAsField(),
        SowsAndDraws(),
        Recurrent(),
        Ending(nn.log_softmax),
        nn.Sequential([rows, nn.Dense(8), nn.relu, nn.Dense(10)]),
    ],
    ids=lambda module: type(module).__name__,
)
def test_it_trains(tiny, module):
    simulation, before, _, metrics = first_round(tiny(model=module, client_lr=0.02), devices=1)
    assert metrics["loss"] < simulation.evaluate(before)["loss"]


@pytest.mark.parametrize("last", [nn.softmax, nn.sigmoid, lambda x: jnp.exp(nn.log_softmax(x))])
def test_probabilities_are_refused_with_the_remedy(tiny, last):
    with pytest.raises(ValueError, match="Remove its last softmax or sigmoid"):
        fljax.Simulation(tiny(model=Ending(last)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"attack": "badnets(epochs=1)", "server_optimizer": "adamw"},
        {"attack": "gaussian", "aggregator": "crfl(base=weak_dp)"},
        {"defense": "all_targets(steps=1, repair_steps=1)"},
    ],
    ids=["decay", "noise", "repair"],
)
def test_nothing_moves_a_stopped_or_frozen_parameter(tiny, changes):
    experiment = tiny(model=Stopped(), frozen=["neck/k*"], **changes)
    simulation, before, state, _ = first_round(experiment, devices=1)
    after = simulation.step(state)[0]
    same = jax.tree.map(np.array_equal, before.params, after.params)
    assert same == {
        "body": {"bias": True, "kernel": True},
        "neck": {"bias": False, "kernel": True},
        "head": {"bias": False, "kernel": False},
    }
    assert np.isfinite(flat(after.params)).all()


@pytest.mark.parametrize(
    ("frozen", "cause"), [("haed", "matches no parameter"), ("*", "Every parameter is frozen")]
)
def test_a_wrong_frozen_is_refused(tiny, frozen, cause):
    with pytest.raises(ValueError, match=cause):
        fljax.Simulation(tiny(model=Stopped(), frozen=frozen))
