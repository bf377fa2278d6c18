"""Modules of NNX, against NNX's own way of running them."""

import jax
import nnx_models
import numpy as np
import pytest
from flax import nnx
from helpers import flat, run

import fljax
from fljax.models import Model
from fljax.storage.identity import identify

X = np.random.default_rng(0).random((6, 28, 28, 1), np.float32)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def net():
    return nnx.jit(lambda: nnx_models.Net(10, 0.0, rngs=nnx.Rngs(1)))()


def test_training_ignores_padding_and_agrees_with_the_module(net):
    model = Model.resolve(net, (28, 28, 1), 10)
    weights, own = model.init(KEY), nnx.clone(net)
    logits, buffers = jax.jit(model.training_logits)(KEY, weights, X, np.arange(6) < 4)
    forward = nnx.jit(lambda module, x: module(x))
    np.testing.assert_allclose(logits[:4], forward(own, X[:4]), atol=1e-5)
    np.testing.assert_allclose(buffers["batch_stats"]["norm"]["var"], own.norm.var[...], 1e-5)
    own.eval()
    logits = jax.jit(model.logits)(weights._replace(buffers=buffers), X)
    np.testing.assert_allclose(logits, forward(own, X), atol=1e-5)
    assert len(model.last_layer) == 160 and (net.norm.var[...] == 1).all()


def test_dropout_follows_the_key_and_convolutions_take_the_fast_path():
    model = Model.resolve("nnx_models.Net(rate=0.5)", (28, 28, 1), 10)
    assert model.spell() == "nnx_models.Net(num_classes=10, rate=0.5)"
    weights, train = jax.jit(model.init)(KEY), jax.jit(model.training_logits)
    first, again, other = (
        train(jax.random.key(k), weights, X, np.ones(6, bool))[0] for k in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()
    assert (flat(jax.jit(model.init)(jax.random.key(1)).params) != flat(weights.params)).any()
    assert "stablehlo.convolution" not in train.lower(KEY, weights, X, np.ones(6, bool)).as_text()


def test_an_object_brings_its_weights_into_the_identity(tiny, net):
    other = nnx.clone(net)
    same = identify(fljax.Simulation(tiny(model=other)))
    other.dense[1].bias[...] += 1
    assert same == identify(fljax.Simulation(tiny(model=net)))
    assert same != identify(fljax.Simulation(tiny(model=other)))


@pytest.mark.slow
def test_a_run_learns_resumes_and_loads(tiny, net, digits, tmp_path):
    fields = {"model": "nnx_models.Net", "init_from": nnx.state(net), "frozen": ["conv"]}
    run(tiny(rounds=6, partition="iid", **fields), out=tmp_path)
    result = run(tiny(rounds=12, partition="iid", **fields), out=tmp_path)
    assert result.summary["resumed_from"] == 6 and result.summary["accuracy_last"] > 0.6
    np.testing.assert_array_equal(result.params["conv"]["kernel"], net.conv.kernel[...])
    predicted = fljax.load(tmp_path).predict(digits[2]).argmax(axis=1)
    assert np.mean(predicted == digits[3]) == result.summary["accuracy_last"]


@pytest.mark.slow
def test_a_module_can_be_scanned_through_its_hidden_layers(net, digits):
    found = fljax.scan(net, data=digits[2:], inverter="abs", steps=2, pair_steps=0, devices=1)
    assert found.sizes.shape == (10,) and (net.norm.var[...] == 1).all()
