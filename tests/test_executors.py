"""Sweeps whose runs train elsewhere."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent import futures

import pandas as pd
import psutil
import pytest
from helpers import listening

import fljax
from fljax.cli.main import main
from fljax.runtime import devices
from fljax.runtime.options import Options
from fljax.study.sweeps import planning, spare_cores, worker
from fljax.study.sweeps.grid import Grid

AXES = {"aggregator": ["fedavg", "median"], "seeds": 2, "devices": 2, "progress": False}


@pytest.mark.slow
def test_an_executor_gives_the_same_table_and_the_same_rows(tiny, tmp_path):
    def sweep(out, **options):
        seen = []

        def note(place, metrics):
            seen.append((*place.values(), metrics["round"], metrics["accuracy"]))

        experiment = tiny(pretrain_rounds=2)
        return fljax.sweep(experiment, **AXES, out=out, callback=note, **options), sorted(seen)

    with futures.ThreadPoolExecutor(2) as threads:
        table, rows = sweep(tmp_path / "a", executor=threads)
    expected, expected_rows = sweep(tmp_path / "b")
    pd.testing.assert_frame_equal(table, expected)
    assert rows == expected_rows and len(rows) == 12
    assert sweep(tmp_path / "a")[1] == []


class Altering(futures.ThreadPoolExecutor):
    """Stands for workers on which something is different."""

    def __init__(self, alter):
        super().__init__(1)
        self.alter = alter

    def submit(self, function, parcel, *more):
        return super().submit(lambda: function(worker.Parcel(self.alter(parcel.open())), *more))


def test_a_worker_that_cannot_see_the_folder_ends_the_sweep(tiny, tmp_path):
    elsewhere = Altering(lambda task: task._replace(sweep=tmp_path / "elsewhere"))
    with elsewhere, pytest.raises(ValueError, match="a disk that all machines share"):
        fljax.sweep(tiny(), **AXES, out=tmp_path / "a", executor=elsewhere)
    assert not (tmp_path / "elsewhere").exists()


def test_a_worker_with_other_data_trains_nothing(tiny, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(worker._PROCESS, "datasets", {})
    fewer = {"data": tuple(x[:-1] for x in digits)}
    with Altering(lambda task: task._replace(fields=task.fields | fewer)) as stale:
        table = fljax.sweep(tiny(), **AXES, executor=stale)
    assert table["failed"].tolist() == [2, 2]
    assert table["reason"].str.startswith("Data or code differ from the sweep's: data is").all()


def test_a_fault_of_the_executor_marks_the_run(tiny):
    with Altering(lambda task: 1 / 0) as broken:
        table = fljax.sweep(tiny(), **AXES, executor=broken)
    assert table["reason"].str.startswith("ZeroDivisionError").all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_are_refused_and_do_not_hang(tiny):
    forked = futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with forked, pytest.raises(ValueError, match="cannot run in a forked process"):
        fljax.sweep(tiny(), **AXES, executor=forked)


@pytest.mark.slow
def test_spawned_workers_share_one_pretraining(tiny, tmp_path):
    experiment = tiny(pretrain_rounds=3)
    table = fljax.sweep(experiment, **AXES | {"seeds": 1}, out=tmp_path, workers=2)
    pd.testing.assert_frame_equal(table, fljax.sweep(experiment, **AXES | {"seeds": 1}))
    assert len(list(tmp_path.glob("pretrained/*.npz"))) == 1


@pytest.mark.parametrize(
    ("cores", "gigabytes", "runs", "expected"),
    [
        (4, 100, 6, 1),
        (5, 100, 6, 2),
        (16, 100, 6, 4),
        (16, 100, 3, 3),
        (16, 5, 6, 2),
        (16, 1, 6, 1),
    ],
)
def test_workers_fill_the_cores_that_memory_allows(
    tiny, monkeypatch, cores, gigabytes, runs, expected
):
    monkeypatch.setattr(devices, "cores", lambda: cores)
    monkeypatch.setattr(devices, "_host_limits", lambda: [gigabytes * 10**9])
    builder = planning.Builder(Options(devices=4))
    _, jobs = planning.plan(Grid.of(vars(tiny()), None, {"seed": range(runs)}), builder)
    assert spare_cores.workers_for(jobs, builder) == expected


def test_workers_do_not_batch(tiny):
    with pytest.raises(ValueError, match="only one of runs_at_once, workers"):
        fljax.sweep(tiny(), seeds=2, workers=2, runs_at_once=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "after", "pretraining"),
    [
        (signal.SIGINT, "checkpoint.npz", 0),
        (signal.SIGKILL, "checkpoint.npz", 0),
        (signal.SIGKILL, "summary.json", 100000),  # One pre-trains, and the other waits for it.
    ],
)
def test_stopped_workers_save_their_runs_and_end(stop, after, pretraining, tmp_path):
    command = [sys.executable, "-m", "fljax", "sweep", "--model=logistic", "--seeds=1"]
    command += [f"--server_lr={rate}" for rate in (0.1, 0.2, 0.3, 0.4)]
    command += ["--workers=2", "--rounds=100000", f"--pretrain_rounds={pretraining}"]
    command += [f"--out={tmp_path}"]
    with psutil.Popen(command, start_new_session=True) as sweep:
        while sweep.poll() is None and len(list(tmp_path.glob(f"runs/*/{after}"))) < 2:
            time.sleep(0.2)
        workers = sweep.children()
        os.killpg(sweep.pid, stop)
    for process in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
    runs = [fljax.load(file.parent) for file in tmp_path.glob("runs/*/summary.json")]
    assert [run.summary["status"] for run in runs] == ["interrupted"] * 2
    assert [len(run.metrics) > 0 for run in runs] == [not pretraining] * 2


@pytest.mark.parametrize(
    ("value", "message"),
    [("", "is empty"), ("nowhere", "neither an address"), ("x://y:1", "Cannot reach")],
)
def test_a_wrong_scheduler_is_a_mistake(value, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["sweep", f"--dask={value}"])
    assert message in capsys.readouterr().err


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    place = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=None, **place) as cluster:
        yield cluster


@pytest.mark.optimised
@pytest.mark.slow
def test_a_dask_sweep_survives_the_loss_of_a_worker(cluster, tmp_path):
    flags = "--model=logistic --aggregator=fedavg --aggregator=median --seeds=2 --rounds=400"
    command = [sys.executable, "-m", "fljax", "sweep", *flags.split(), "--devices=1"]
    remote = [*command, "--out=remote", f"--dask={cluster.scheduler_address}"]
    with subprocess.Popen(remote, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as sweep:
        nanny, victim = cluster.workers[0], psutil.Process(cluster.workers[0].pid)
        nanny.auto_restart = False

        def is_in_a_run():
            held = [file.path for file in victim.open_files() if file.path.endswith("/.lock")]
            return any(os.path.exists(path.replace(".lock", "summary.json")) for path in held)  # noqa: PTH110

        while not is_in_a_run():
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.02)
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert {host for process in everyone for host in listening(process)} == {"127.0.0.1"}
        victim.send_signal(signal.SIGKILL)
        errors = sweep.communicate(timeout=300)[1]
    assert sweep.returncode == 0 and "failed" not in errors, errors
    subprocess.run([*command, "--out=here"], cwd=tmp_path, check=True, capture_output=True)
    ours, expected = ((tmp_path / name / "table.csv").read_text() for name in ("remote", "here"))
    assert ours == expected and pd.read_csv(tmp_path / "here/table.csv")["seeds"].tolist() == [2, 2]


SCRIPT = """
import sys, distributed, fljax

class Halved(fljax.aggregators.Aggregator):
    share: float = 0.5

    def apply(self, key, state, updates):
        return updates.combine(self.share * updates.normalized(updates.weights)), state

if __name__ == "__main__":
    with distributed.Client(sys.argv[1]) as client:
        for executor in (client.get_executor(), None):
            experiment = fljax.Experiment(model="logistic", rounds=2, aggregator=Halved())
            table = fljax.sweep(experiment, seeds=1, out="table", executor=executor)
            assert table["seeds"].tolist() == [1], table["reason"][0]
"""


@pytest.mark.slow
def test_a_class_of_the_main_script_travels_to_dask_and_keeps_its_identity(cluster, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    command = [sys.executable, "mine.py", cluster.scheduler_address]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "1 runs: 0 to train" in done.stderr, done.stderr
