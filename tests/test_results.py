"""What a run writes, and what it never overwrites."""

import importlib
import json
import re
import sys

import filelock
import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from helpers import run, write_idx

import fljax
from fljax.attacks import Attack
from fljax.cli.main import main
from fljax.defenses import AllTargets
from fljax.study.identity import identify


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_files_agree_with_each_other_and_with_the_result(tiny, tmp_path):
    experiment = tiny(attack="dba", defense=AllTargets(steps=5), rounds=13, eval_every=2)
    result = run(experiment, out=tmp_path)
    metrics, clients = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("metrics", "clients"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    report = (tmp_path / "report.html").read_text(encoding="utf-8")

    assert list(metrics)[:5] == ["round", "accuracy", "attack_success", "loss", "seconds"]
    assert metrics["round"].tolist() == list(range(1, 14)) and (metrics["seconds"] > 0).all()
    assert metrics.dropna()["round"].tolist() == [2, 4, 6, 8, 10, 12, 13]
    assert list(clients) == ["round", "client", "attacker", "norm", "accepted", "weight"]
    pd.testing.assert_frame_equal(metrics, result.metrics, check_dtype=False)
    pd.testing.assert_frame_equal(clients, result.clients, check_dtype=False)

    recent = metrics.query("round >= 4").dropna()
    assert (summary["format"], summary["status"]) == (1, "finished")
    assert result.summary.items() <= summary.items()
    for name, worst in (("accuracy", min), ("attack_success", max)):
        expected = [recent[name].mean(), worst(recent[name]), recent[name].iloc[-1]]
        assert [summary[name + end] for end in ("", "_worst", "_last")] == pytest.approx(expected)
        assert f"{100 * summary[name]:.2f} %" in report

    sources = re.findall(r'(?:src|href)="([^;"]*)', report)
    assert sorted(sources) == ["data:image/png"] * 11 + ["data:image/svg+xml"] * 3


def test_users_text_stays_text_in_the_report(tiny, digits, tmp_path):
    run(tiny(data=write_idx(tmp_path / "<script>&", digits)), out=tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;&amp;" in report and "<script>" not in report


@pytest.mark.parametrize(
    ("changes", "when"),
    [
        ({"client_lr": 1e30}, 1),  # Every update is screened out, so the model stays finite.
        ({"server_lr": 1e30, "attack": "dba(scale=1e12)"}, 1),
        ({"client_lr": 1e30, "pretrain_rounds": 2}, 0),
    ],
)
def test_a_diverged_run_has_no_figures(tiny, tmp_path, changes, when):
    result = run(tiny(**{"attack": "dba", **changes}), out=tmp_path)
    assert (result.summary["status"], result.summary["diverged_at"]) == ("diverged", when)
    assert result.summary["accuracy"] is result.summary["attack_success"] is None
    assert len(result.metrics) == when and result.metrics["attack_success"].isna().all()
    assert "Diverged in" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_collapse_is_flagged_with_its_round(tiny):
    result = run(
        tiny(attack="badnets(poison=1, scale=1000)", schedule="continuous(start=3)", rounds=3)
    )
    assert result.metrics["collapsed"].tolist() == [0, 0, 1]
    assert result.summary["collapsed_at"] == 3


def test_another_experiment_is_refused_and_nothing_changes(tiny, digits, tmp_path):
    run(tiny(), out=tmp_path)
    before, altered = content(tmp_path), digits[0].copy()
    altered[0, 0, 0] += 1
    for changes, cause in [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"data": (altered, *digits[1:])}, "data is content"),
        ({"rounds": 2}, "holds 3 rounds"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(tiny(**changes), out=tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another run"):
        run(tiny(), out=tmp_path)
    assert content(tmp_path) == before
    assert run(tiny(rounds=4), out=tmp_path).summary["rounds"] == 4


def test_someone_elses_files_are_left_alone(tiny, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(ValueError, match=r"holds metrics\.csv"):
        run(tiny(), out=tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_an_edited_plug_in_is_another_experiment(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "def _helper(u):\n    return u.mean(0){}\ndef rule(u):\n    return _helper(u)\n"
    (tmp_path / "edited.py").write_text(source.format(""))
    run(tiny(aggregator="edited.rule"), out=tmp_path / "out")
    run(tiny(aggregator="edited.rule"), out=tmp_path / "out")
    (tmp_path / "edited.py").write_text(source.format(" / 2"))
    importlib.reload(importlib.import_module("edited"))
    with pytest.raises(ValueError, match=r"aggregator is edited\.rule with source"):
        run(tiny(aggregator="edited.rule"), out=tmp_path / "out")


@pytest.mark.parametrize("edit", [("/ 2", "/ 3"), ("0.5", "0.6")])
def test_an_edit_in_a_module_or_a_dict_that_a_plug_in_reads_counts(
    tiny, tmp_path, monkeypatch, edit
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    helper = "SETTINGS = {'rate': 0.5}\ndef step(u):\n    return SETTINGS['rate'] * u.mean(0) / 2\n"
    (tmp_path / "outer.py").write_text("import inner\ndef rule(u):\n    return inner.step(u)\n")
    identities = []
    for text in (helper, helper, helper.replace(*edit)):
        (tmp_path / "inner.py").write_text(text)
        for name in ("inner", "outer"):
            sys.modules.pop(name, None)
        simulation = fljax.Simulation(tiny(aggregator="outer.rule"))
        sys.modules["inner"].SETTINGS["calls"] = len(identities)  # As a log would.
        identities.append(identify(simulation))
    assert identities[0] == identities[1] != identities[2]


def test_objects_without_a_spelling_differ_by_their_values(tiny):
    class Shift(Attack):
        by: np.ndarray

    class Net(nn.Module):
        activation: object

        @nn.compact
        def __call__(self, x):
            return nn.Dense(10)(self.activation(x.reshape(len(x), -1)))

    def scaled(factor):
        return lambda updates: factor * updates.mean(0)

    for name, make in [
        ("attack", lambda n: Shift(np.full(3, n))),
        ("aggregator", scaled),
        ("model", lambda n: Net([nn.relu, nn.tanh][n])),
    ]:
        a, same, other = (identify(fljax.Simulation(tiny(**{name: make(n)}))) for n in (0, 0, 1))
        assert a == same != other


def test_config_flags_names_the_object_that_it_cannot_spell(tiny, tmp_path, capsys):
    run(tiny(data="mnist_5k", aggregator=lambda updates: updates[0]), out=tmp_path)
    with pytest.raises(SystemExit):
        main(["run", f"--flagfile={tmp_path}/config.flags"])
    assert "The aggregator was <Python object: <lambda>>" in capsys.readouterr().err


def test_an_unfinished_repeat_never_replaces_a_finished_run(tiny, tmp_path):
    def stop(metrics):
        if metrics["round"] == 2:
            raise KeyboardInterrupt

    run(tiny(), out=tmp_path)
    (tmp_path / "checkpoint.npz").unlink()
    finished = content(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(tiny(), out=tmp_path, callback=stop)
    assert finished.items() <= content(tmp_path).items()
    assert run(tiny(), out=tmp_path).summary["resumed_from"] == 2


@pytest.mark.parametrize("name", ["checkpoint.npz", "clients.csv", "summary.json"])
def test_a_full_disk_leaves_the_earlier_files_whole(tiny, tmp_path, name):
    run(tiny(), out=tmp_path)
    before = content(tmp_path)
    (tmp_path / f".{name}.draft").symlink_to("/dev/full")
    with pytest.raises(ValueError, match="No space left"):
        run(tiny(rounds=4), out=tmp_path)
    assert content(tmp_path) == before
    assert run(tiny(rounds=4), out=tmp_path).summary["resumed_from"] == 3


def test_a_run_that_failed_at_once_does_not_block_its_folder(tiny, tmp_path):
    class Broken(Attack):
        def craft(self, key, state, view):
            return view.misspelt

    with pytest.raises(AttributeError):
        run(tiny(attack=Broken()), out=tmp_path)
    assert run(tiny(attack="dba"), out=tmp_path).summary["status"] == "finished"
