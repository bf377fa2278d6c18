"""The scripts for the papers' tables, and the page that shows what they measured."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from absl import app, flags
from absl.testing import flagsaver

import fljax
from experiments import page
from experiments.papers import methods, results, settings, tables
from fljax.cli.flags import parse_run
from fljax.storage.identity import identify

ROOT = Path(__file__).parents[1]

SCRIPTS = sorted(
    file.stem
    for paper in ("lin", "flip", "oblivion")
    for file in ROOT.glob(f"experiments/{paper}_*.py")
)


def table_of(name):
    return importlib.import_module(f"experiments.{name}").TABLE


@pytest.fixture
def tiny_setting(tmp_path_factory):
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(setting="tiny", out=str(tmp_path_factory.getbasetemp() / "papers")):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_fills_its_table_in_the_tiny_setting(name, tiny_setting, capsys, monkeypatch):
    """Every row is checked, and a few are trained."""
    table = table_of(name)
    names = table.row_names()
    for preset in list(getattr(table, "presets", {}).values())[:1]:
        rows = {row: methods.rows(preset, "tiny")[row] for row in names}
        checked = fljax.sweep(settings.fields(preset, "tiny"), rows=rows, dry_run=True)
        assert set(checked["status"]) == {"pending"}
    trained = names[1:3] if isinstance(table, tables.Oblivion) else names[-2:]
    measure, found = table.measure, []
    monkeypatch.setattr(table, "measure", lambda: found.append(measure()) or found[0])
    with flagsaver.flagsaver(row=list(trained)):
        table.main(["script"])
    text, runs = capsys.readouterr().out, found[0]
    column = "accuracy" if getattr(table, "has_threshold", True) else "accuracy@0"
    figures = runs[column][runs["row"].isin(trained)]
    assert len(figures) >= 2 and all(f"{100 * figure:.2f}" in text for figure in figures)
    assert not re.search("nan|diverged", text)


@pytest.mark.slow
def test_rows_and_seeds_add_up_in_the_kept_results(tiny_setting, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "KEPT", tmp_path)
    table = table_of("flip_single_shot")
    for row, seeds in (("No defence", [0, 1]), ("Median", [1])):
        with flagsaver.flagsaver(row=[row], seed=seeds, keep=True, out=str(tmp_path / "runs")):
            table.measure()
    kept = results.kept()
    assert kept[["row", "seed"]].values.tolist() == [
        ["Median", 1],
        ["No defence", 0],
        ["No defence", 1],
    ]
    # The kept flags repeat a row.
    shared = f"--flagfile={tmp_path}/flip_mnist_single_shot.tiny.flags"
    again = fljax.run(parse_run([shared, kept["flags"].iloc[0], "--seed=1"])[0], progress=False)
    assert f"{100 * again.summary['accuracy']:.2f} / " in table.markdown(kept)
    assert re.search(r"Median .* \(seed 1\)", table.markdown(kept))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row": ["Medain: LIE"]}, "no row .* Median: LIE"),
        ({"dataset": "mnist"}, "Unknown data set"),
        ({"setting": "full"}, "cannot fetch femnist"),
    ],
)
def test_a_scripts_mistake_is_named(changes, message, tiny_setting):
    with flagsaver.flagsaver(**changes), pytest.raises(app.UsageError, match=message):
        table_of("oblivion_attacks").main(["script"])


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "flip_logistic"])
def test_every_row_is_spelt_rightly_in_every_setting(name):
    table = table_of(name)
    for preset in table.presets.values():
        for size in settings.SIZES:
            for row in table.row_names():
                fields = settings.fields(preset, size) | methods.rows(preset, size)[row]
                experiment = fljax.Experiment(**fields)
                assert fljax.attacks.Attack.resolve(experiment.attack)
                assert fljax.defenses.Defense.resolve(experiment.defense)


def test_a_diverged_seed_is_not_averaged_away():
    runs = pd.DataFrame({"row": "a", "seed": [0, 1], "status": ["finished", "diverged"], "x": 0.5})
    assert tables.figures(runs, "a", "x") == "diverged"
    assert tables.figures(runs[:1], "a", "x") == "50.00"


def test_the_page_shows_every_table_as_the_kept_results_have_it():
    text = page.PAGE.read_text(encoding="utf-8")
    assert sorted(re.findall(r"<!-- experiments\.(\w+) -->", text)) == SCRIPTS
    assert text == page.with_tables(text), "Run python -m experiments.page."


def test_the_kept_results_are_of_todays_settings():
    runs = results.kept().dropna(subset="row")
    for (preset, size), own in runs.groupby(["preset", "size"]):
        stored = (results.KEPT / f"{preset}.{size}.flags").read_text().splitlines()
        assert stored == results.as_flags(settings.fields(preset, size))
        known = methods.rows(preset, size)
        assert [" ".join(results.as_flags(known[row])) for row in own["row"]] == own[
            "flags"
        ].fillna("").tolist()


def test_the_kept_results_are_of_todays_revisions():
    runs = results.kept().dropna(subset="row").drop_duplicates(["preset", "row"])
    for preset, row, stored in runs[["preset", "row", "revisions"]].values:
        fields = settings.fields(preset, "tiny") | methods.rows(preset, "tiny")[row]
        simulation = fljax.Simulation(fljax.Experiment(**fields))
        assert results.revisions(identify(simulation)) == stored, f"Run {preset}, {row} again."


@pytest.mark.slow
def test_the_script_of_all_targets_fills_its_tables(tmp_path):
    def rows(*flags):
        command = [sys.executable, "-m", "experiments.all_targets", "--tiny", f"--out={tmp_path}"]
        text = subprocess.check_output([*command, *flags], cwd=ROOT, text=True)
        return [len(re.findall(r"\d / \d", line)) for line in text.splitlines() if " / " in line]

    assert rows("--seed=0", "--part=standard", "--part=lasting", "--row=dba") == [2, 2]


@pytest.mark.slow
def test_the_league_table_has_every_rule_and_defence_by_worst_case():
    """In a process of its own, as its flags have the names of the papers' scripts."""
    program = "from experiments import league; print(*league.rows(), sep='|')"
    rows = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    page = (ROOT / "docs/league.md").read_text(encoding="utf-8")
    found = re.findall(r"^\| `(.*?)` \| ([\d.]+) \|", page, re.M)
    assert sorted(name for name, _ in found) == sorted(rows.strip().split("|"))
    worst = [float(figure) for _, figure in found]
    assert worst == sorted(worst, reverse=True)
