"""Weights from trees and files, and into files."""

import collections
import subprocess
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import flat, run

import fljax
from fljax.cli.main import main
from fljax.models import Model, weight_files

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.1, shape).astype(np.float32)


def first(experiment):
    return fljax.Simulation(experiment).first_weights


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return run(tiny(rounds=1, normalize=True), out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("layout", ["flax", "torch"])
@pytest.mark.parametrize("suffix", [".npz", ".msgpack", ".SafeTensors"])
def test_an_exported_model_starts_another_run(tiny, trained, tmp_path, capsys, suffix, layout):
    command = ["export", str(trained.folder), f"--to={tmp_path}/a{suffix}", f"--layout={layout}"]
    main(command)
    assert f"Mean: {trained.model.scaling.mean[0]:.7g}" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(command)
    assert "exists already" in capsys.readouterr().err
    np.testing.assert_array_equal(
        flat(first(tiny(init_from=tmp_path / f"a{suffix}"))), flat(trained.weights)
    )


def test_a_tree_in_any_usual_form_starts_a_run(tiny, trained):
    params = trained.params
    halves = jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    dotted = {f"Dense_0.{name}": x for name, x in params["Dense_0"].items()}
    for tree in (trained.weights, params, {"params": params}, halves, dotted):
        np.testing.assert_array_equal(flat(first(tiny(init_from=tree))), flat(params))
    checkpoint = trained.folder / "checkpoint.npz"
    np.testing.assert_array_equal(flat(first(tiny(init_from=checkpoint))), flat(params))


class ByPixel(nn.Module):
    by_channel: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(3, (2, 2), padding="VALID")(x))
        x = x.transpose(0, 3, 1, 2) if self.by_channel else x
        return nn.Dense(10)(x.reshape(len(x), -1))


@pytest.mark.parametrize("by_channel", [False, True])
def test_pytorchs_weights_give_pytorchs_logits_however_a_module_flattens(tmp_path, by_channel):
    theirs = {"net.0.weight": normal(3, 2, 2, 2), "net.0.bias": normal(3)}
    theirs |= {"net.3.weight": normal(10, 36), "net.3.bias": normal(10)}
    x = RNG.random((4, 2, 5, 4), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3))
    maps = np.einsum("nchwij,ocij->nohw", windows, theirs["net.0.weight"])
    maps = np.maximum(maps + theirs["net.0.bias"][:, None, None], 0).reshape(4, -1)
    model = Model.resolve(ByPixel(by_channel), (5, 4, 2), 10)
    weights = weight_files.fitted(model, theirs, "theirs")
    logits = jax.jit(model.logits)(weights, x.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(
        logits, maps @ theirs["net.3.weight"].T + theirs["net.3.bias"], atol=1e-6
    )
    back = weight_files.encoded(model, weights, tmp_path / "a.safetensors", "torch", theirs)
    np.testing.assert_equal(safetensors.numpy.load(back), theirs)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    model = Model.resolve("resnet18(width=2)", (8, 8, 3), 10)
    weights = jax.tree.map(lambda like: normal(*like.shape), model.shapes)
    content = weight_files.encoded(
        model, weights, tmp_path_factory.mktemp("a") / "a.safetensors", "torch"
    )
    return model, weights, safetensors.numpy.load(content)


@pytest.mark.parametrize(
    "renamed",
    [
        lambda name: name,
        lambda name: "module." + name.replace("shortcut", "downsample").replace("linear", "fc"),
        lambda name: name if name.startswith("l") else f"stem.{name}",
        lambda name: name.replace("layer", "b.1").replace("conv", "z").replace("bn", "a"),
    ],
)
def test_layers_are_matched_whatever_their_names(resnet, renamed):
    model, weights, theirs = resnet
    given = dict(sorted((renamed(name), x) for name, x in theirs.items()))
    np.testing.assert_array_equal(flat(weight_files.fitted(model, given, "it")), flat(weights))


def test_an_order_that_nothing_tells_is_refused(resnet):
    model, weights, theirs = resnet
    given = {
        name.replace(".conv1", ".up").replace(".conv2", ".down"): x for name, x in theirs.items()
    }
    with pytest.raises(ValueError, match=r"nothing tells which of layer\S+ and layer"):
        weight_files.fitted(model, given, "it")
    ordered = collections.OrderedDict(sorted(given.items(), key=lambda x: (".down" in x[0], x[0])))
    np.testing.assert_array_equal(flat(weight_files.fitted(model, ordered, "it")), flat(weights))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"fc.weight": normal(100, 784), "fc.bias": normal(100)},
            r"for: Dense_0 .*excess: fc .*100",
        ),
        (
            {"Dense_0": {"kernel": normal(784, 9)}, "b": normal(1)},
            "bias is missing.*not .784, 10.*b is in",
        ),
        ({"Dense_0": {"kernel": np.ones((784, 10), "i1"), "bias": normal(10)}}, "holds int8"),
        ({"Dense_0": {"kernel": normal(784, 10), "bias": normal(10) * np.nan}}, "has diverged"),
        ([1, 2], "Expected a tree"),
    ],
)
def test_what_does_not_match_is_listed(tiny, given, message):
    with pytest.raises(ValueError, match=message):
        first(tiny(init_from=given))


def test_nothing_is_unpickled_and_a_damaged_file_is_refused(tiny, tmp_path):
    np.savez(tmp_path / "a.npz", kernel=np.array([{}], object))
    names = ("a.pt", "a.safetensors", "a.msgpack")
    for name in names:
        (tmp_path / name).write_bytes(b"\x80\x02cos\nsystem\n")
    for name in ("a.npz", "missing.npz", *names):
        with pytest.raises(ValueError, match="can run code" if name == "a.pt" else "Cannot read"):
            first(tiny(init_from=tmp_path / name))


@pytest.mark.slow
def test_weights_come_from_pytorch_and_go_back(tiny, tmp_path):
    root = Path(__file__).parents[1]
    if not (python := root / ".venv-torch/bin/python").exists():
        pytest.skip("make benchmark-gpu installs PyTorch")

    def in_torch(action):
        subprocess.run([python, "-m", "tests.torch_side", action, tmp_path], check=True, cwd=root)
        return {name: np.load(tmp_path / f"{name}-{action}.npy") for name in ("cnn", "resnet18")}

    predicted = {}
    for name, expected in in_torch("save").items():
        x = np.load(tmp_path / f"{name}.npy").transpose(0, 2, 3, 1)
        data = (np.tile(x, (5, 1, 1, 1)), np.arange(40) % 10, x, np.arange(8))
        fields = {"data": data, "model": name, "init_from": tmp_path / f"{name}.safetensors"}
        sizes = {"clients": 2, "clients_per_round": 1, "attackers": 0, "batch_size": 4, "rounds": 1}
        simulation = fljax.Simulation(experiment := tiny(client_lr=1e-3, **fields, **sizes))
        logits = jax.jit(simulation.plan.model.logits)(simulation.first_weights, x)
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        result = run(experiment, devices=1)
        result.export(tmp_path / f"{name}-back.safetensors", layout="torch")
        predicted[name] = result.predict(x)
        assert np.abs(predicted[name] - expected).max() > 1e-3  # It has learnt something.
    for name, logits in in_torch("load").items():
        np.testing.assert_allclose(logits, predicted[name], atol=1e-4, rtol=0)
