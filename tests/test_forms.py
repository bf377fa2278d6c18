"""An accelerator times the forms of its convolutions once, and a run keeps the choice."""

import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import first_round, flat, run

import fljax
from fljax.engine import forms
from fljax.runtime import timing


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(16, (3, 3))(nn.Conv(16, (3, 3), 4)(x)))
        return nn.Dense(10)(x.reshape(len(x), -1))


def test_the_fastest_is_found_once_for_each_subject(tmp_path, monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setenv("FLJAX_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def taking(*seconds):
        def program():
            calls.append(seconds)
            if not seconds:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
            clock[0] += seconds[calls.count(seconds) > 1]

        return lambda: types.SimpleNamespace(compile=lambda: program)

    candidates = {"too large": taking(), "steady": taking(3, 3), "slow to start": taking(50, 2)}
    assert timing.Trial("a", candidates).fastest() == "slow to start"
    calls.clear()
    assert timing.Trial("a", candidates).fastest() == "slow to start" and not calls
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"\xff")
    assert timing.Trial("a", candidates).fastest() == "slow to start" and calls
    assert timing.Trial("b", candidates | {"steady": taking(1, 1)}).fastest() == "steady"


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lenet5", Convolving()], ids=["built in", "own"])
def test_each_form_gives_the_cpus_round(tiny, model, request, monkeypatch):
    experiment = tiny(model=model, eval_every=2, client_lr=0.01)
    expected = first_round(experiment, devices=1)[2]
    request.getfixturevalue("as_if_on_a_gpu")
    monkeypatch.setattr(forms, "_LARGE_STEP", 10**6)
    for name, has_library_call in (("grouped", True), ("products", False), ("one lane", True)):
        simulation = fljax.Simulation(experiment, devices=1, rounds_per_dispatch=1)
        simulation.convolutions = name
        assert ("stablehlo.convolution" in simulation.lower().as_text()) == has_library_call
        after, _ = simulation.step(simulation.init())
        assert simulation.convolutions == name
        np.testing.assert_allclose(flat(after.params), flat(expected.params), atol=1e-5)


@pytest.mark.slow
def test_a_run_records_its_form_and_goes_on_in_it(tiny, as_if_on_a_gpu, tmp_path, monkeypatch):
    small = {"model": Convolving(), "clients_per_round": 2, "batch_size": 4, "partition": "iid"}
    options = {"out": tmp_path, "devices": 1, "rounds_per_dispatch": 1}
    chosen = run(tiny(rounds=1, **small), **options).summary["convolutions"]
    assert chosen in ("grouped", "products")
    monkeypatch.setattr(timing.Trial, "fastest", lambda *_: pytest.fail("It timed them again."))
    assert run(tiny(rounds=2, **small), **options).summary["convolutions"] == chosen
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    exact = run(tiny(rounds=1, **small), **options | {"out": None, "deterministic": True})
    assert exact.summary["convolutions"] == forms.FIXED
