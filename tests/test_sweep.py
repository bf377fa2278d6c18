import html
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import run
from scipy import stats

import fljax
from fljax import aggregators, attacks
from fljax.cli import flags
from fljax.cli.main import main

SORTING = Path(fljax.__file__).parent / "reports/templates/sort.js"
HOSTILE = ["=1+1", "<script>alert(1)</script>", "[a_b] 5% & $x^$ #{\\}~|* λΔ"]
ATTACKS = ["none", "dba(epochs=2)", "dba(epochs=2, scale=3)"]


def sweep(experiment, **options):
    return fljax.sweep(experiment, **{"progress": False, "devices": 2, **options})


class Broken(aggregators.Aggregator):
    def apply(self, key, state, updates):
        raise KeyError("misspelt")


@pytest.fixture(scope="module")
def swept(tiny, tmp_path_factory):
    """A finished sweep with each kind of cell, its arguments, and what it trained and compiled."""
    fields = [{}, {"server_lr": 0.5}, {"client_lr": 1e30}]
    rows = dict(zip(HOSTILE, fields, strict=True))
    rows |= {"Bulyan": {"aggregator": "bulyan(f=2)"}, "Broken": {"aggregator": Broken()}}
    arguments = {
        "rows": rows,
        "attack": ATTACKS,
        "seeds": 3,
        "out": tmp_path_factory.mktemp("sweep"),
    }
    rounds = []
    table = sweep(
        tiny(), **arguments, callback=lambda run, m: rounds.append((*run.values(), m["round"]))
    )
    return table.set_index(["row", "attack"]), arguments, rounds


def test_the_table_has_the_figures_of_single_runs(tiny, swept):
    table, attack = swept[0], ATTACKS[1]
    control, own = (
        pd.DataFrame([run(tiny(attack=attack, server_lr=lr, seed=s)).summary for s in range(3)])
        for lr in (1, 0.5)
    )
    cell = table.loc[HOSTILE[1], attack]
    for name in ("accuracy", "attack_success"):
        interval = stats.ttest_rel(own[name], control[name]).confidence_interval(0.95)
        expected = [np.mean(own[name]), np.std(own[name], ddof=1), np.mean(interval), *interval, 3]
        ends = ("", "_std", "_diff", "_diff_low", "_diff_high", "_diff_n")
        assert [cell[name + end] for end in ends] == pytest.approx(expected)
    attacked = table.loc[HOSTILE[1]].loc[ATTACKS[1:]]
    assert cell["worst_case_accuracy"] == attacked["accuracy"].min() and cell["seeds"] == 3
    assert cell["worst_case_attack_success"] == attacked["attack_success"].max()
    for name in ("table.md", "table.tex", "report.html"):
        text = (swept[1]["out"] / name).read_text(encoding="utf-8").replace("$\\pm$", "±")
        assert f"{100 * cell['accuracy']:.2f} ± {100 * cell['accuracy_std']:.2f} (3)" in text


def test_cells_that_cannot_finish_are_marked_and_have_no_figures(swept):
    table, markdown = swept[0], (swept[1]["out"] / "table.md").read_text(encoding="utf-8")
    for row, status, reason in [
        (HOSTILE[2], "diverged", "Diverged in round 1"),
        ("Bulyan", "refused", "bulyan"),
        ("Broken", "failed", r"KeyError: 'misspelt' \(test_sweep.py, line"),
    ]:
        cells = table.loc[row]
        assert (cells[status] == 3).all() and cells["reason"].str.contains(reason).all()
        assert cells[["accuracy", "attack_success", "worst_case_accuracy"]].isna().all().all()
        assert f"| {status} | {status} | {status} | {status} |" in markdown


def test_repeating_a_sweep_trains_nothing_and_a_new_seed_only_itself(tiny, swept, tmp_path):
    table, arguments, first = swept
    assert len(first) == len(set(first)) == 2 * 3 * 3 * 3 + 3 * 3
    arguments, rounds = arguments | {"out": shutil.copytree(arguments["out"], tmp_path / "t")}, []
    again = sweep(tiny(), **arguments, callback=lambda run, _: rounds.append(run["seed"]))
    pd.testing.assert_frame_equal(again.set_index(["row", "attack"]), table)
    assert rounds == []
    listed = sweep(tiny(), **arguments | {"seeds": 4}, dry_run=True).query("row == @HOSTILE[0]")
    assert listed["status"].tolist() == (["finished"] * 3 + ["pending"]) * 3


def test_another_sweep_or_a_second_process_is_refused(tiny, swept):
    _, arguments, _ = swept
    out = arguments["out"]
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    for experiment, changes, cause in [
        (tiny(batch_size=8), {}, "batch_size is 16 there and 8 here"),
        (tiny(), {"seeds": 2}, "leaves out 9 of its runs"),
        (tiny(rounds=2), {}, "would cut short"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sweep(experiment, **arguments | changes)
    with filelock.FileLock(out / ".lock"), pytest.raises(ValueError, match="Another run"):
        sweep(tiny(), **arguments)
    with pytest.raises(ValueError, match="holds a sweep"):
        run(tiny(), out=out)
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before


def test_names_stay_text_in_every_output(swept):
    out = swept[1]["out"]
    for name in ("table.csv", "runs.csv"):
        assert pd.read_csv(out / name)["row"].unique()[:3].tolist() == ["'=1+1", *HOSTILE[1:]]
    page, markdown = (
        (out / name).read_text(encoding="utf-8") for name in ("report.html", "table.md")
    )
    page = page.replace(f"<script>{SORTING.read_text().strip()}</script>", "")
    assert "<script" not in page + markdown and all(name in html.unescape(page) for name in HOSTILE)
    assert r"| \[a\_b\] 5% &amp; \$x^\$ \#{\\}\~\|\* λΔ |" in markdown
    assert (
        r"{[a\_b] 5\% \& \$x\textasciicircum{}\$ \#\{\textbackslash{}\}"
        in (out / "table.tex").read_text()
    )
    assert set(re.findall(r'(?:src|href)="([^;"]*)', page)) == {"data:image/svg+xml"}
    figures = sorted(file.name for file in (out / "figures").iterdir())
    names = "ablation_client_lr ablation_server_lr accepted classes curves table"
    assert figures == [f"{name}.pdf" for name in (*names.split(), "trade_off")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("name", ["table", "paper"])
def test_the_latex_table_compiles_with_no_package(swept, tmp_path, name):
    shutil.copy(swept[1]["out"] / f"{name}.tex", tmp_path)
    document = rf"\documentclass{{article}}\begin{{document}}\input{{{name}}}\end{{document}}"
    (tmp_path / "own.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "own"], cwd=tmp_path, check=True)


def test_a_half_finished_run_is_not_counted_and_goes_on(tiny, tmp_path):
    def stop_in_the_second_run(run, metrics):
        if (run["seed"], metrics["round"]) == (1, 2):
            tables.append(fljax.report(tmp_path))
            raise KeyboardInterrupt

    tables, rounds = [], []
    with pytest.raises(KeyboardInterrupt):
        sweep(tiny(), seeds=2, out=tmp_path, callback=stop_in_the_second_run)
    assert tables[0].loc[0, ["seeds", "pending"]].tolist() == [1, 1]
    assert "(1); 1 pending" in (tmp_path / "table.md").read_text(encoding="utf-8")
    table = sweep(
        tiny(rounds=4), seeds=2, out=tmp_path, callback=lambda _, m: rounds.append(m["round"])
    )
    assert rounds == [4, 3, 4]
    pd.testing.assert_frame_equal(table, sweep(tiny(rounds=4), seeds=2))


def test_pretraining_and_programs_are_shared(tiny, monkeypatch, caplog):
    pretraining, starts = fljax.Simulation.pretraining, []
    monkeypatch.setattr(
        fljax.Simulation,
        "pretraining",
        lambda self, start: starts.append(self.experiment.seed) or pretraining(self, start),
    )
    strengths = [attacks.IPM(epsilon=1), attacks.IPM(epsilon=2.5)]
    experiment = tiny(pretrain_rounds=2, batch_size=11)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        table = sweep(experiment, attack=strengths, server_lr=(1, 0.5), seed=[4, 7])
    assert starts == [4, 7]
    compiled = re.findall(r"XLA compilation of jit\((run_\w+)", caplog.text)
    assert compiled == ["run_round", "run_training", "run_closing"]
    assert table["attack"].iloc[-1] == "ipm(epsilon=2.5)" and table["accuracy"].nunique() == 4
    alone = [
        run(tiny(**vars(experiment) | {"attack": strengths[1], "server_lr": 0.5, "seed": s}))
        for s in (4, 7)
    ]
    assert table["accuracy"].iloc[-1] == np.mean([result.summary["accuracy"] for result in alone])


def test_the_control_is_the_undefended_cell_with_the_same_other_settings(tiny):
    table = sweep(tiny(), aggregator=["median", "fedavg"], server_lr=[1, 0.5], seeds=2)
    accuracy = table["accuracy"].to_numpy()
    np.testing.assert_allclose(
        table["accuracy_diff"], [*(accuracy[:2] - accuracy[2:]), np.nan, np.nan]
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"defense": ["none", "flp"]}, "Did you mean flip"),
        ({"model": ["logistic", "cnnn"]}, "Did you mean cnn"),
        ({"defence": ["none"]}, "Did you mean defense"),
        ({"client_lr": [0.1, -1]}, "client_lr must be"),
        ({"attack": []}, "has no values"),
        ({"data": ["mnist_5k", "./absent"]}, "is not a file"),
        ({"seeds": 10**9}, "The limit is 10,000"),
        ({"seeds": 2, "seed": [1]}, "either seed or seeds"),
        ({"rows": {"a": {"defense": "lin"}}, "defense": ["none"]}, "which is an axis"),
        ({"rows": ["krum"]}, "rows must map"),
        ({"clients": [1, 2]}, "Every run of the sweep is refused"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tiny, tmp_path, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        sweep(tiny(), out=tmp_path / "t", **arguments)
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize(
    "text",
    [
        "A: b: --attack=dba(row=1, col=2) --threshold=0.3",
        "A: b:attack=dba(row=1, col=2) threshold=0.3",
    ],
)
def test_a_row_is_read_from_its_flag(text):
    rows = flags.parse_sweep([f"--row={text}", "--row=Plain:"])[1]["rows"]
    assert rows == {"A: b": {"attack": "dba(row=1, col=2)", "threshold": 0.3}, "Plain": {}}


def test_the_commands(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = ["sweep", "--model=logistic", "--rounds=2", "--seeds=2", "--devices=2"]
    command += ["--server_lr=1", "--server_lr=0.5", "--server_lr=1.0"]
    main([*command, "--dry_run"])
    assert capsys.readouterr().out.endswith("4 pending.\n") and not list(tmp_path.iterdir())
    main(command)
    printed, (folder,) = capsys.readouterr().out, Path("runs").iterdir()
    assert re.search(r"server_lr=0\.5 +\d+\.\d\d ± \d+\.\d\d \(2\)", printed)
    (folder / "table.tex").unlink()
    main(["report", str(folder)])
    assert capsys.readouterr().out == printed and (folder / "table.tex").exists()
