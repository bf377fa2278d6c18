"""A command loads its finished programs, and only where they are the right ones."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import METHODS, with_rare_inputs

import fljax
from fljax.runtime import stored_programs
from fljax.runtime.placement import Placement

TRACES = []


@dataclasses.dataclass(frozen=True)
class Power:
    exponent: int


@functools.partial(jax.jit, static_argnames="power")
def raised(power, values):
    TRACES.append(power)
    return {"result": values["x"] ** power.exponent}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_programs, "_STORE", stored_programs._Store())
    stored_programs.keep_in(tmp_path / "whole")
    TRACES.clear()
    return tmp_path / "whole"


def as_a_new_process(exponent, x):
    stored_programs._STORE.loaded.clear()
    raised.clear_cache()
    with stored_programs.used(True):
        return stored_programs.call(raised, Power(exponent), {"x": x})["result"].tolist()


def test_a_program_is_traced_again_only_if_something_differs(store):
    assert [as_a_new_process(2, x) for x in (3.0, 4.0)] == [9, 16] and len(TRACES) == 1
    assert as_a_new_process(3, 2.0) == 8
    assert as_a_new_process(2, np.arange(3)) == [0, 1, 4]
    with jax.default_matmul_precision("highest"):
        assert as_a_new_process(2, 3.0) == 9
    stored_programs._STORE.code = "edited"
    assert as_a_new_process(2, 3.0) == 9 and len(TRACES) == 5


def test_a_loaded_program_is_not_loaded_again_for_its_own_result(store):
    start = Placement(tuple(jax.devices())).put(np.float32(2))
    as_a_new_process(2, start)
    stored_programs._STORE.loaded.clear()
    with stored_programs.used(True):
        for _ in range(3):
            start = stored_programs.call(raised, Power(2), {"x": start})["result"]
    assert start == 256 and len(stored_programs._STORE.loaded) == 1


def test_a_damaged_file_is_replaced_and_old_ones_go(store, monkeypatch):
    as_a_new_process(2, 3.0)
    (file,) = store.iterdir()
    content = file.read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + b"?" + content[middle + 1 :]):
        file.write_bytes(damaged)
        assert as_a_new_process(2, 3.0) == as_a_new_process(2, 3.0) == 9
    assert len(TRACES) == 3
    monkeypatch.setattr(stored_programs, "_MOST_FILES", 1)
    as_a_new_process(3, 2.0)
    assert len(list(store.iterdir())) == 1 and not file.exists()


def test_the_text_of_a_plan_tells_every_method_from_the_others(tiny):
    changes = [{kind: x} for kind, names in METHODS.items() for x in names[1:]]
    changes += [{"client_optimizer": x} for x in ("adam", "adam(b1=0.5)", "lion")]
    changes += [{"frozen": "*/bias"}, {"normalize": True}, {"precision": "bfloat16"}]
    plans = {}
    for change in changes:
        change = {k: with_rare_inputs(v, (28, 28)) for k, v in change.items()}
        structure = jax.tree.structure(fljax.Simulation(tiny(**change, clients=5)).plan)
        text = stored_programs._text(structure)
        assert " at 0x" not in text and plans.setdefault(text, structure) == structure


@pytest.mark.slow
def test_a_second_command_traces_no_round_and_gives_the_librarys_rows(tmp_path):
    rule = "caf"  # It calls LAPACK, which JAX prepares only when it lowers a program.

    def command(name, *flags):
        arguments = ["run", "--model=logistic", "--rounds=2", f"--out={tmp_path / name}", *flags]
        variables = os.environ | {"JAX_LOG_COMPILES": "1", "FLJAX_CACHE": str(tmp_path)}
        program = [sys.executable, "-m", "fljax", *arguments, "--devices=2", f"--aggregator={rule}"]
        done = subprocess.run(program, env=variables, capture_output=True, text=True, check=True)
        return "run_training" in done.stderr or "run_closing" in done.stderr

    assert command("first", "--attack=badnets(target=1)")
    assert not command("second", "--attack=badnets(target=5)", "--seed=1", "--client_lr=0.1")
    assert command("third", "--attack=lie")  # A new round, on the weights of a loaded program.
    fields = {"attack": "badnets(target=5)", "seed": 1, "client_lr": 0.1, "aggregator": rule}
    expected = fljax.run(fljax.Experiment(model="logistic", rounds=2, **fields), devices=2)
    loaded = fljax.load(tmp_path / "second")
    pd.testing.assert_frame_equal(loaded.clients, expected.clients, check_dtype=False)
    np.testing.assert_equal(jax.device_get(loaded.params), jax.device_get(expected.params))


def test_a_users_plug_in_never_gets_a_stored_program(tiny, store):
    fljax.Simulation(tiny(aggregator=lambda rows: rows.mean(axis=0))).init()
    assert not store.exists()
    fljax.Simulation(tiny()).init()
    assert len(list(store.iterdir())) == 2
