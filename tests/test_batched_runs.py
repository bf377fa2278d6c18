"""Runs of a sweep that train in one program give the rows that they give alone."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import flat

import fljax
from fljax import attacks
from fljax.engine.together import Together
from fljax.runtime import dispatch

pytestmark = pytest.mark.filterwarnings("error:Runs go on one by one")


@pytest.fixture
def sizes(monkeypatch):
    """Of each batch that trains."""
    seen, build = [], Together.__init__
    monkeypatch.setattr(
        Together, "__init__", lambda x, runs: seen.append(len(runs)) or build(x, runs)
    )
    monkeypatch.setattr(dispatch, "_SECONDS_AT_ONCE", 1e9)
    return seen


def sweep(experiment, out, **arguments):
    return fljax.sweep(experiment, out=out, **{"progress": False, "devices": 1} | arguments)


def assert_same_runs(ours, theirs):
    names = sorted(path.name for path in (theirs / "runs").iterdir())
    assert sorted(path.name for path in (ours / "runs").iterdir()) == names
    for name in names:
        a, b = (fljax.load(folder / "runs" / name) for folder in (ours, theirs))
        assert a.summary["status"] == b.summary["status"]
        tables = (x.metrics.drop(columns="seconds") for x in (a, b))
        pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-5)
        if b.summary["status"] == "finished":
            pd.testing.assert_frame_equal(a.clients, b.clients, rtol=1e-3, atol=1e-5)
            np.testing.assert_allclose(flat(a.weights), flat(b.weights), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "axis", "options"),
    [
        (
            {"aggregator": "foolsgold", "defense": "flip(budget=0.01, epochs=1, batch_size=8)"},
            {"attack": ["dba(epochs=2)", "dba(epochs=2, target=5, row=9, col=3)"]},
            {"devices": 2},
        ),
        (
            {"attack": "oblivion", "pretrain_rounds": 2, "eval_every": 3},
            {"aggregator": [f"chain(nnm, multi_krum(f={f}))" for f in (0, 1)]},
            {"rounds_per_dispatch": 4},
        ),
        ({"aggregator": "afa", "attack": "lie"}, {"local_epochs": [1, 2]}, {"chunk_size": 2}),
    ],
    ids=["trigger", "f", "epochs"],
)
def test_a_batch_gives_each_runs_rows(tiny, tmp_path, sizes, fields, axis, options):
    experiment, seen = tiny(rounds=5, partition="iid", **fields), []
    sweep(experiment, tmp_path / "alone", seeds=2, **axis)
    assert not sizes
    given = {"runs_at_once": 4, "callback": lambda *x: seen.append(x)} | options
    sweep(experiment, tmp_path / "batched", seeds=2, **axis, **given)
    assert sizes == [4] and len(seen) == 4 * 5
    assert_same_runs(tmp_path / "batched", tmp_path / "alone")


def test_a_run_diverges_alone(tiny, tmp_path, sizes):
    experiment = tiny(rounds=7, attack="gaussian(1e10)", schedule="continuous(start=3)")
    axis = {"server_lr": [1e30, 1e-12]}
    table = sweep(experiment, tmp_path / "batched", runs_at_once=2, rounds_per_dispatch=4, **axis)
    assert sizes == [2] and table["diverged"].tolist() == [1, 0]
    sweep(experiment, tmp_path / "alone", **axis)
    assert_same_runs(tmp_path / "batched", tmp_path / "alone")


KILLED = """
import os, signal, sys, fljax
from fljax.study import save_timer
from fljax.study.single_run import Run
save_timer._LEAST_SECONDS, save_timer._SHARE_OF_TIME = 0, 1
save, count = Run.save, iter(range(99))
def save_or_die(*given):
    if next(count) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
    return save(*given)
Run.save = save_or_die
fljax.sweep({fields}, seeds=3, runs_at_once=3, devices=1, out=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_batch_goes_on_from_each_runs_own_round(tmp_path, sizes):
    fields = {"model": "logistic", "partition": "iid", "rounds": 7, "eval_every": 2}
    fields |= {"aggregator": "centered_clip", "attack": "sign_flip"}
    program = KILLED.format(fields=fields)
    ended = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "killed"], capture_output=True
    )
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    sweep(fields, tmp_path / "killed", seeds=3, runs_at_once=3, rounds_per_dispatch=3)
    resumed = [fljax.load(x).summary["resumed_from"] for x in (tmp_path / "killed/runs").iterdir()]
    assert sizes == [3] and sorted(resumed) == [2, 2, 3]
    sweep(fields, tmp_path / "alone", seeds=3)
    assert_same_runs(tmp_path / "killed", tmp_path / "alone")


@pytest.mark.slow
def test_a_failure_marks_only_its_own_run(tiny, tmp_path):
    def fail_after_round_1(place, metrics):
        if (place["seed"], metrics["round"] > 1) == (1, True):
            raise RuntimeError("mine")

    given = {"seeds": 3, "runs_at_once": 3, "callback": fail_after_round_1}
    with pytest.warns(UserWarning, match="one by one, as a batch failed: RuntimeError: mine"):
        sweep(tiny(partition="iid"), tmp_path, **given)
    assert pd.read_csv(tmp_path / "runs.csv")["status"].tolist() == [
        "finished",
        "failed",
        "finished",
    ]


def test_a_batch_holds_the_data_once(tiny):
    runs = [fljax.Simulation(tiny(partition="iid", seed=0), devices=1)]
    runs.append(fljax.Simulation(tiny(partition="iid", seed=1), devices=1, dataset=runs[0].dataset))
    assert runs[0].shape == runs[1].shape
    Together(runs)
    assert runs[0].federation.store is runs[1].federation.store
    shapes = [x.shape for x in jax.tree.leaves(runs[0].lower(runs[1]).in_avals)]
    assert [shape for shape in shapes if shape[-4:] == (600, 28, 28, 1)] == [(600, 28, 28, 1)]


def test_whole_numbers_are_traced_only_in_built_in_methods():
    class Mine(attacks.DBA):
        pass

    assert jax.tree.structure(attacks.DBA(3, 1, 2)) == jax.tree.structure(attacks.DBA())
    assert jax.tree.structure(Mine(3)) != jax.tree.structure(Mine())


@pytest.mark.parametrize("count", [0, 257, 1.5])
def test_a_wrong_size_is_refused(tiny, count):
    with pytest.raises(ValueError, match="runs_at_once must be a whole number from 1 to 256"):
        fljax.sweep(tiny(), runs_at_once=count)
