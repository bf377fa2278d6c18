"""Real processes on the loopback address that run one experiment together."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import flat, listening

import fljax
from fljax.cli.main import main
from fljax.runtime import hosts

FLAGS = [
    *("--model=logistic", "--clients=9", "--clients_per_round=7", "--attackers=2", "--devices=2"),
    *("--attack=min_max", "--aggregator=median", "--pretrain_rounds=2", "--client_lr=0.01"),
]


@pytest.fixture
def start(tmp_path):
    """Starts a process for each list of further flags, each in a working folder of its own."""
    # Gloo listens on the address of the machine's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this machine's name is not a loopback address")
    started = []

    def start(*own_flags, slurm=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for number, flags in enumerate(own_flags):
            place = [f"--coordinator=127.0.0.1:{port}", f"--processes={len(own_flags)}"]
            place += [f"--process_id={number}"]
            job = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": len(own_flags)}
            job |= {"PROCID": number, "LOCALID": number}
            env = {f"SLURM_{name}": str(value) for name, value in job.items()}
            env |= {"JAX_COORDINATOR_PORT": str(port)}
            env |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
            (folder := tmp_path / f"host{number}").mkdir(exist_ok=True)
            command = [sys.executable, "-m", "fljax", "run", *FLAGS, "--out=run", *flags]
            command += ["--coordinator=slurm"] if slurm else place
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            env = os.environ | (env if slurm else {}) | {"FLJAX_CACHE": str(tmp_path / "cache")}
            started.append(subprocess.Popen(command, cwd=folder, env=env, **pipes))
        return started[-len(own_flags) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    return [(*process.communicate(timeout=200), process.returncode) for process in processes]


def assert_same_as_alone(folder, *flags):
    main(["run", *FLAGS, *flags, f"--out={folder.parents[1] / 'alone'}"])
    ours, alone = fljax.load(folder), fljax.load(folder.parents[1] / "alone")
    assert ours.summary["device"]["count"] == 4 and ours.summary["status"] == "finished"
    np.testing.assert_allclose(flat(ours.params), flat(alone.params), atol=1e-5)
    pd.testing.assert_frame_equal(ours.clients[:35], alone.clients[:35], rtol=1e-3)
    np.testing.assert_allclose(ours.metrics["loss"], alone.metrics["loss"], rtol=1e-4)
    return ours


@pytest.mark.slow
def test_two_processes_give_what_one_gives_and_only_the_first_writes(start, tmp_path):
    flags = ["--attack=dba(epochs=1)", "--defense=all_targets(steps=2)", "--rounds=3"]
    flags += ["--rounds_per_dispatch=2"]
    first, second = finish(start(flags, flags, slurm=True))
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert "Mean of the last 3 rounds" in first[0] and "Mean of" not in second[0]
    assert not list((tmp_path / "host1").iterdir())
    assert (tmp_path / "host0/run/report.html").exists()
    assert_same_as_alone(tmp_path / "host0/run", *flags)

    assert list(tmp_path.glob("cache/compiled-*"))
    # Else only the first would find its programs at a second start, and the other would wait.
    assert not list(tmp_path.glob("cache/compiled-*/*"))
    again = finish(start(flags, flags))
    assert [status for *_, status in again] == [0, 0] and "Round" not in again[0][1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_fails_and_the_run_resumes(start, tmp_path, victim):
    processes, folder = start(*2 * [["--rounds=100000"]]), tmp_path / "host0/run"
    while not (folder / "checkpoint.npz").exists():
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.05)
    assert {host for p in processes for host in listening(psutil.Process(p.pid))} == {"127.0.0.1"}
    processes[victim].kill()
    _, errors, status = finish(processes)[1 - victim]
    assert status != 0 and ("lost another" in errors or "Terminating process" in errors)

    saved = int(np.load(folder / "checkpoint.npz")["state/round"])
    rounds = f"--rounds={max(saved, len(pd.read_csv(folder / 'metrics.csv'))) + 3}"
    assert [status for *_, status in finish(start([rounds], [rounds]))] == [0, 0]
    assert assert_same_as_alone(folder, rounds).summary["resumed_from"] == saved > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed=1"], "In process 0, seed is 0; in process 1, seed is 1."),
        (["--data=missing/folder"], "Process 1: The data 'missing/folder' is not"),
    ],
)
def test_a_mistake_on_one_host_is_reported_by_all(start, flags, message):
    for _, errors, status in finish(start([], flags)):
        assert status == 2 and message in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes=2", "need --coordinator"),
        ("--coordinator=127.0.0.1", "must be HOST:PORT or slurm"),
        ("--coordinator=127.0.0.1:99999 --processes=2 --process_id=0", "must be HOST:PORT"),
        ("--coordinator=127.0.0.1:1", "needs processes and process_id"),
        ("--coordinator=127.0.0.1:1 --processes=2 --process_id=2", "is not below processes=2"),
        ("--coordinator=127.0.0.1:1 --processes=2 --process_id=1", "JAX has started already"),
        ("--coordinator=slurm", "SLURM_JOB_ID.* not set"),
        ("--coordinator=slurm --processes=2", "takes no processes"),
    ],
)
def test_a_wrong_set_up_is_refused_before_anything_listens(
    flags, message, capsys, monkeypatch, tiny
):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    fljax.Simulation(tiny())
    with contextlib.suppress(SystemExit):
        main(["run", *flags.split()])
    assert pd.Series(capsys.readouterr().err).str.contains(message).all()
    assert not listening(psutil.Process())


@pytest.mark.parametrize(("visible", "expected"), [("0", [0]), ("0,1,2,3", None), ("", None)])
def test_a_slurm_task_that_sees_one_gpu_takes_that_one(monkeypatch, visible, expected):
    given = {}
    for name in hosts._SLURM:
        monkeypatch.setenv(name, "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(hosts, "hardware", mock.Mock(has_started=lambda: False))
    monkeypatch.setattr(hosts, "jax", mock.Mock(**{"distributed.initialize": given.update}))
    fljax.connect("slurm")
    assert given.get("local_device_ids") == expected
