"""Folders of format 1. Never write those in `folders` again: they are what users have."""

import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import content, flat

import fljax
from fljax.cli.main import main
from fljax.models import Model
from fljax.storage import migration

FOLDERS = Path(__file__).parent / "folders"
CHANGED = {
    "run": "attack neurotoxin gives other results",
    "run_all_targets": "defense stamping gives other results",
    "run_all_targets_without_checkpoint": "attack dba gives other results",
    "run_lin_without_checkpoint": "defense lin gives other results",
    "run_fltrust": r"aggregator fltrust gives other results in this version of fljax (revision: 1",
    "run_plug_in": "my_rule.halved cannot be compared",
}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_rule.py").write_text("def halved(updates):\n    return updates.mean(0) / 2\n")
    yield lambda name: shutil.copytree(FOLDERS / name, tmp_path / name)
    sys.modules.pop("my_rule", None)


def repeat(folder, *flags):
    main(["run", f"--flagfile={folder}/config.flags", f"--out={folder}", "--devices=2", *flags])


@pytest.mark.filterwarnings("ignore:.*Further rounds would use today's methods")
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDERS.glob("run*")))
def test_a_run_opens_with_its_tables_model_and_report(name, copy, capsys):
    folder = copy(name)
    before, old = content(folder), fljax.load(folder)
    stored = json.loads((folder / "summary.json").read_text())
    assert old.summary["accuracy"] == stored["accuracy"]
    assert old.metrics["accuracy"].mean() == pytest.approx(stored["accuracy"])
    assert len(old.clients) == 6
    main(["report", str(folder)])
    shown = f"{100 * stored['accuracy']:.2f} %"
    assert shown in capsys.readouterr().out and shown in (folder / "report.html").read_text()
    if (folder / "checkpoint.npz").exists():
        inputs, labels = old.simulation.dataset.test
        assert np.mean(old.predict(inputs).argmax(axis=1) == labels) == stored["accuracy_last"]
        assert old.state.round == 2
    else:
        assert old.params is None
    assert before.items() <= content(folder).items()


@pytest.mark.parametrize(("name", "cause"), CHANGED.items())
def test_a_run_whose_method_has_changed_is_not_served(name, cause, copy, capsys):
    folder = copy(name)
    before = content(folder)
    defense = fljax.load(folder).settings["defense"]  # As it is spelt today.
    with pytest.raises(SystemExit):
        repeat(folder, f"--defense={defense}")
    assert cause in capsys.readouterr().err and before.items() <= content(folder).items()


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_whose_methods_are_unchanged_goes_on(copy, tmp_path, has_checkpoint):
    folder = copy("run_unchanged")
    old = fljax.load(folder)
    repeat(folder, "--rounds=4", f"--out={tmp_path / 'whole'}")
    if not has_checkpoint:
        (folder / "checkpoint.npz").unlink()
    repeat(folder, "--rounds=4")
    new, whole = fljax.load(folder), fljax.load(tmp_path / "whole")
    assert new.summary["resumed_from"] == (2 if has_checkpoint else None)
    np.testing.assert_allclose(whole.metrics["loss"][:2], old.metrics["loss"], rtol=1e-3)
    np.testing.assert_allclose(new.metrics["loss"], whole.metrics["loss"], rtol=1e-3)
    assert np.median(np.abs(flat(new.params) - flat(whole.params))) < 1e-5
    writers = [(x["from_round"], x["versions"]["fljax"]) for x in new.summary["written_by"]]
    assert writers == [
        (1, "0.1.0"),
        (3 if has_checkpoint else 1, importlib.metadata.version("fljax")),
    ]
    assert new.summary["format"] == 2


@pytest.mark.parametrize("name", ["sweep", "sweep_fltrust"])
def test_a_sweep_opens(copy, name):
    folder = copy(name)
    expected = pd.read_csv(folder / "table.csv", dtype={"reason": str}).fillna({"reason": ""})
    pd.testing.assert_frame_equal(fljax.report(folder)[list(expected)], expected, check_dtype=False)
    assert not list(folder.glob("*.edited*"))


def test_a_sweep_trains_only_the_method_that_was_fixed(copy, capsys):
    folder = copy("sweep_fltrust")
    old = pd.read_csv(folder / "table.csv")["accuracy"]
    flags = "--model=logistic --clients=4 --clients_per_round=3 --attackers=1 --rounds=2"
    flags += " --attack=sign_flip --aggregator=fedavg --aggregator=fltrust --devices=2"
    main(["sweep", *flags.split(), f"--out={folder}"])
    said, new = capsys.readouterr().err, pd.read_csv(folder / "table.csv")["accuracy"]
    assert "2 runs: 1 to train" in said and "fltrust gives other results" in said
    (aside,) = (folder / "set_aside").iterdir()
    assert new[0] == old[0] and new[1] > old[1] == fljax.load(aside).summary["accuracy"]


def test_a_resnet18_of_format_1_has_the_width_that_it_had():
    model = migration.settings({"model": "resnet18(num_classes=10, norm='batch')"})["model"]
    assert model == Model.resolve("resnet18(width=32)", (32, 32, 3), 10).spell()
