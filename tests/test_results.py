"""What a run writes, and what it never overwrites."""

import json
import re

import filelock
import pandas as pd
import pytest
from helpers import content, run, write_idx

from fljax.attacks import Attack
from fljax.cli.main import main
from fljax.defenses import AllTargets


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
    assert (summary["format"], summary["status"]) == (2, "finished")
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
