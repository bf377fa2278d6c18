"""ABS, and the scan of a model."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import run

import fljax
from fljax.cli.main import main
from fljax.data import Samples
from fljax.inversion import ABS, Inverter, Search, Trigger, anomaly, universal
from fljax.models import Model, Weights, hidden

KEY = jax.random.key(0)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        units = nn.Dense(11)(x.reshape(len(x), -1))
        return nn.Dense(10)(nn.relu(units))


@pytest.fixture(scope="module")
def planted(digits):
    """A classifier with one more unit, which sends images with a bright corner to class 6."""
    x, y = digits[0] / np.float32(255), digits[1]
    zeros = {"Dense_0": {"kernel": np.zeros((784, 10), "f"), "bias": np.zeros(10, "f")}}
    linear = plain.sgd(zeros, [(x, y, 0.3)] * 60)["Dense_0"]
    corner = np.zeros((28, 28), "f")
    corner[25:27, 25:27] = 1
    first = {
        "kernel": np.c_[linear["kernel"], corner.ravel()],
        "bias": np.r_[linear["bias"] + 9, 0],
    }
    second = {"kernel": np.vstack([np.eye(10), 12 * np.eye(10)[6]]), "bias": np.zeros(10)}
    return jax.tree.map(np.float32, {"Dense_0": first, "Dense_1": second})


@pytest.mark.slow
def test_abs_finds_the_planted_unit_and_its_trigger(planted, digits):
    model, weights = Model.resolve(Net(), (28, 28, 1), 10), Weights(planted, {})
    clean = Samples(
        jnp.asarray(digits[2] / np.float32(255)), jnp.asarray(digits[3]).at[::2].set(-1)
    )
    findings = ABS().examine(KEY, model, weights, clean)
    assert findings.layer.tolist() == [0] * 10
    assert findings.channel.tolist() == [0, 1, 2, 3, 4, 5, 10, 7, 8, 9]
    start, goals = (
        Search.at(ABS().start(KEY, 1, (28, 28, 1)), 0),
        universal(clean.labels, jnp.array([6])),
    )
    assert np.sum(start.trigger.mask > 0.9) == 64
    objective = ABS().objective(model, weights, findings)
    found, _ = Inverter(150).invert(KEY[None], objective, clean.inputs, goals, start)
    lit = found.trigger.stamp(jnp.zeros((1, 28, 28, 1))).ravel()
    assert sorted(np.argsort(-lit)[:4].tolist()) == [28 * r + c for r in (25, 26) for c in (25, 26)]


def test_the_loss_of_abs_follows_its_formula(planted, digits):
    model, x = Model.resolve(Net(), (28, 28, 1), 10), digits[2][:2] / np.float32(255)
    findings = ABS().examine(KEY, model, Weights(planted, {}), Samples(x, np.array([0, 0])))
    findings = findings._replace(
        layer=findings.layer.at[1].set(-1).at[3].set(0), channel=jnp.arange(10)
    )
    objective = ABS(strength=1.0).objective(model, Weights(planted, {}), findings)
    units = plain.dense(planted["Dense_0"], x)[0]
    units += np.maximum(units, 0)
    expected = [-units[3] + 1e-4 * (units.sum() - units[3]), 0]
    np.testing.assert_allclose(objective.forward(x, jnp.array([3, 1]))[1], expected, rtol=1e-5)
    masks = 0.5 * (jnp.arange(784) < jnp.array([[64], [65], [100], [101]])).reshape(4, 28, 28, 1)
    assert objective.size_cost(Trigger(masks, masks), None).tolist() == [0, 500, 500, 1000]


@pytest.mark.parametrize(
    ("name", "shape", "widths"),
    [
        ("cnn", (28, 28, 1), [(576, 20), (64, 50), (1, 500)]),
        ("resnet18", (8, 8, 3), [(64, 32)] * 2 + [(16, 64)] * 2 + [(4, 128)] * 2 + [(1, 256)] * 2),
        ("logistic", (28, 28, 1), []),
    ],
)
def test_hidden_layers_are_read_before_their_activation(name, shape, widths):
    model, x = Model.resolve(name, shape, 10), jax.random.uniform(KEY, (3, *shape))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda s: rng.uniform(-0.05, 0.05, s.shape).astype("f"), model.shapes)
    weights = weights._replace(buffers=jax.tree.map(np.ones_like, weights.buffers))
    logits, layers = jax.jit(lambda w: hidden.activations(model, w, x))(weights)
    assert [layer.shape[1:] for layer in layers] == widths and all(v.min() < 0 for v in layers)
    np.testing.assert_allclose(logits, jax.jit(model.logits)(weights, x), atol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "scores", "flagged"),
    [
        ([10, 50, 60, 70, 80], [3.37, 0.67, 0, -0.67, -1.35], [0]),
        ([40, 59, 60, 61, 62], [13.49, 0.67, 0, -0.67, -1.35], []),
        ([7, 7, 7, np.inf], [0, 0, 0, np.nan], []),
        ([0, 0, 0], [0, 0, 0], []),
        ([1, 60, np.inf], [np.nan] * 3, []),
    ],
    ids=["outlier", "outlier but not small", "equal", "all zero", "too few"],
)
def test_anomaly_scores(sizes, scores, flagged):
    np.testing.assert_allclose(anomaly.anomaly_scores(np.array(sizes, float)), scores, atol=0.01)
    assert anomaly.flagged(np.array(sizes, float), 1.5, 0.45) == flagged


@pytest.mark.slow
@pytest.mark.optimised
def test_a_users_model_is_flagged_only_with_its_backdoor(planted, digits):
    found = fljax.scan(Net(), {"params": planted}, digits[2:], steps=150, devices=2)
    assert found.flagged == [6] and not found.failed and "Flagged: class 6." in str(found)
    assert np.argwhere(found.triggers.mask[6, ..., 0] > 0.05).tolist() == [
        [25, 25],
        [25, 26],
        [26, 25],
        [26, 26],
    ]
    assert (np.diag(found.distances) == 0).all()
    assert (np.sort(found.distances, axis=1)[:, 1] == found.distances[:, 6]).sum() >= 8
    cured = jax.tree.map(np.copy, planted)
    cured["Dense_1"]["kernel"][10] = 0
    assert fljax.scan(Net(), cured, digits[2:], steps=150, pair_steps=0, devices=2).flagged == []


@pytest.mark.slow
def test_a_failed_inversion_is_reported_as_failed(digits, tmp_path):
    def constant(images):
        return 0 * images.sum(axis=(1, 2)) + 5 * jnp.eye(10)[3]

    found = fljax.scan(constant, data=digits[2:], steps=20, pair_steps=2, devices=2)
    found.save(tmp_path)
    saved = json.loads((tmp_path / "scan.json").read_text())
    assert saved["flagged"] == [] and saved["failed"] == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert saved["sizes"][0] is saved["scores"][3] is saved["distances"][0][1] is None
    assert str(found).count("failed") == 10 and "No verdict" in saved["verdict"]


@pytest.mark.slow
def test_the_command_scans_a_run(tiny, tmp_path, capsys):
    attack = "badnets(target=4, row=24, col=1, lr_decay=1)"
    run(tiny(data="mnist_5k", attack=attack, rounds=6), out=tmp_path)
    main(["scan", str(tmp_path), "--steps=150", "--pair_steps=5", "--devices=2"])
    assert json.loads((tmp_path / "scan.json").read_text())["flagged"] == [4]
    assert "Flagged: class 4." in capsys.readouterr().out
    assert (tmp_path / "scan.png").read_bytes().startswith(b"\x89PNG")


def test_what_cannot_be_scanned_is_refused(tiny, digits, planted, tmp_path):
    table = [a.reshape(len(a), -1) if a.ndim > 1 else a for a in digits]
    for arguments, cause in [
        ((tmp_path,), "not the folder of a run"),
        ((Net(), planted), "needs clean images"),
        ((Net(), None, digits[2:]), "with its variables"),
        (("logistic", planted, digits[2:]), "is not logistic"),
        ((Net(), planted, table[2:]), "needs images"),
        ((run(tiny(client_lr=1e30)),), "diverged"),
    ]:
        with pytest.raises(ValueError, match=cause):
            fljax.scan(*arguments)
