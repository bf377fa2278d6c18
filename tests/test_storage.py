"""No file is lost, and what is lost by accident is rebuilt."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import content, run, write_idx

import fljax
from fljax import aggregators
from fljax.cli import flags
from fljax.cli.main import main
from fljax.runtime import devices

QUICK = ["--model=logistic", "--rounds=1", "--devices=1"]


def sweep(experiment, out, **options):
    rows = {"Whole": {}, "Half": {"server_lr": 0.5}}
    return fljax.sweep(experiment, rows=rows, out=out, progress=False, devices=2, **options)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return sweep(tiny(), folder), folder


@pytest.fixture
def swept(finished, tmp_path):
    return finished[0], shutil.copytree(finished[1], tmp_path / "sweep")


def test_a_sweep_never_replaces_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    rows = np.c_[np.arange(400) % 2, np.random.default_rng(0).random((400, 3))]
    np.savetxt("table.csv", rows, delimiter=",", header="label,a,b,c", comments="", fmt="%g")
    before = content(tmp_path)
    with pytest.raises(SystemExit):
        main(["sweep", "--data=table.csv", "--out=.", *QUICK])
    assert "holds table.csv, which fljax did not write" in capsys.readouterr().err
    assert before.items() <= content(tmp_path).items() and not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *[("sweep", name) for name in ("report.html", "figures/curves.pdf", "runs.csv")],
        *[("sweep", name) for name in ("table.tex", "table.md", "sweep.json")],
        *[("run", name) for name in ("report.html", "classes.csv", "checkpoint.npz")],
        *[("run", name) for name in ("config.flags", "summary.json", "triggers.npz")],
    ],
)
def test_a_file_of_the_users_is_refused_before_training(tiny, tmp_path, command, name):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=name):
        {"sweep": sweep, "run": run}[command](tiny(), out=tmp_path, callback=pytest.fail)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_that_the_user_edited_is_kept(swept):
    _, folder = swept
    written = (folder / "table.tex").read_text()
    (folder / "table.tex").write_text("% For the paper.\n" + written)
    with pytest.warns(UserWarning, match=r"kept as table\.edited-1\.tex"):
        fljax.report(folder)
    assert (folder / "table.edited-1.tex").read_text() == "% For the paper.\n" + written
    assert (folder / "table.tex").read_text() == written


def test_a_new_revision_trains_only_that_methods_cells(tiny, tmp_path, monkeypatch, capsys):
    def trained():
        rules = set()
        options = {"out": tmp_path, "progress": False, "devices": 2}
        options["callback"] = lambda run, _: rules.add(run["aggregator"])
        fljax.sweep(tiny(rounds=1), aggregator=["fedavg", "chain(arc, median)"], **options)
        return rules

    assert len(trained()) == 2
    monkeypatch.setattr(aggregators.Median, "revision", 2)
    assert trained() == {"chain(arc, median)"}
    assert "(revision: 1 there and median 2 here)" in capsys.readouterr().err


def test_a_folder_keeps_every_version_and_device_that_wrote_to_it(tiny, tmp_path):
    for rounds, count in [(1, 2), (2, 2), (3, 1)]:
        run(tiny(rounds=rounds), out=tmp_path, devices=count)
    writers = fljax.load(tmp_path).summary["written_by"]
    assert [(x["from_round"], x["device"]["count"]) for x in writers] == [(1, 2), (3, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [("Whole", 5), ("Half", 5)])
def test_a_finished_table_outlives_an_interrupted_longer_sweep(tiny, swept, stop_at):
    def stop(run, metrics):
        if (run["row"], metrics["round"]) == stop_at:
            raise KeyboardInterrupt

    table, folder = swept
    with pytest.raises(KeyboardInterrupt):
        sweep(tiny(rounds=6), folder, callback=stop)
    pd.testing.assert_frame_equal(fljax.report(folder), table)
    pd.testing.assert_frame_equal(sweep(tiny(), folder, callback=pytest.fail), table)
    longer = sweep(tiny(rounds=6), folder)
    assert longer["accuracy"][0] == run(tiny(rounds=6)).summary["accuracy"] > table["accuracy"][0]


@pytest.mark.parametrize("keep", [None, 0, 0.5, 0.99])
@pytest.mark.parametrize(
    "name", ["metrics.csv", "clients.csv", "classes.csv", "config.flags", "summary.json"]
)
def test_a_lost_or_cut_file_is_rebuilt_from_the_checkpoint(swept, name, keep):
    file = next(swept[1].glob(f"runs/*/{name}"))
    expected, whole = fljax.load(file.parent), file.read_bytes()
    file.unlink() if keep is None else file.write_bytes(whole[: int(keep * len(whole))])
    got = fljax.load(file.parent)
    assert (got.summary, got.settings) == (expected.summary, expected.settings)
    for table in ("metrics", "clients", "classes"):
        pd.testing.assert_frame_equal(getattr(got, table), getattr(expected, table))


def test_the_same_command_writes_a_lost_table_again(tiny, swept, tmp_path):
    table, folder = swept
    run(tiny(), out=tmp_path / "run")
    lost = [tmp_path / "run/metrics.csv", next(folder.glob("runs/*/metrics.csv"))]
    before = [file.read_bytes() for file in lost]
    for file in lost:
        file.unlink()
    run(tiny(), out=tmp_path / "run", callback=pytest.fail)
    pd.testing.assert_frame_equal(sweep(tiny(), folder, callback=pytest.fail), table)
    assert [file.read_bytes() for file in lost] == before
    for name in ("metrics.csv", "checkpoint.npz"):
        (tmp_path / "run" / name).unlink()
    with pytest.raises(ValueError, match="no checkpoint to rebuild it from"):
        fljax.load(tmp_path / "run")


def test_several_presets_are_the_rows_of_a_sweep():
    shared, options = flags.parse_sweep(["--preset=demo", "--preset=standard", "--rounds=2"])
    assert [row["pretrain_rounds"] for row in options["rows"].values()] == [20, 30]
    assert shared == {"rounds": 2} and not any("rounds" in row for row in options["rows"].values())


def test_flags_as_people_write_them(tmp_path):
    (tmp_path / "a.flags").write_bytes(
        b"\xef\xbb\xbf--clients=30\r\n\r\n# Long.\r\n--rounds=1e9\r\n"
    )
    experiment, _ = flags.parse_run([f"--flagfile={tmp_path / 'a.flags'}"])
    assert (experiment.clients, experiment.rounds) == (30, 10**9)


def test_the_working_folder_serves_as_data_twice(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_idx(tmp_path, digits))
    for _ in range(2):
        main(["run", "--data=.", *QUICK])
    first, second = (x for x in capsys.readouterr().out.splitlines() if x.startswith("Report"))
    summary = json.loads(next(tmp_path.glob("runs/*/summary.json")).read_text())
    assert first == second and summary["status"] == "finished"


@pytest.mark.parametrize(
    ("groups", "files", "job"),
    [
        ("0::/a/b\n", {"a/memory.max": "1000000", "a/b/memory.max": "max"}, {}),
        ("4:memory:/a\n3:cpu:/a\n", {"memory/a/memory.limit_in_bytes": "1000000"}, {}),
        ("0::/\n", {}, {"SLURM_MEM_PER_NODE": "1"}),
        ("0::/\n", {}, {"SLURM_MEM_PER_CPU": "1", "SLURM_CPUS_ON_NODE": "1"}),
    ],
)
def test_the_memory_of_a_container_or_a_job_is_the_limit(
    tiny, tmp_path, monkeypatch, groups, files, job
):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_GROUPS", tmp_path)
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="needs about"):
        fljax.Simulation(tiny(model="cnn"))


def test_flip_with_10_000_classes_is_refused_at_once(tiny, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "16000")
    inputs, labels = np.zeros((20_000, 8, 8), np.uint8), np.arange(20_000) % 10_000
    with pytest.raises(ValueError, match="needs about"):
        fljax.Simulation(
            tiny(data=(inputs, labels, inputs[:9], labels[:9]), defense="flip(goals=pairs)")
        )
