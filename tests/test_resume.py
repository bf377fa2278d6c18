"""Checkpoints: a run goes on exactly where it stopped."""

import dataclasses
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plain
import pytest
from helpers import content, flat, run

import fljax
from fljax import archive
from fljax.study import save_timer


def rows(folder):
    """The tables as text, without the times."""
    metrics = pd.read_csv(folder / "metrics.csv", dtype=str).drop(columns="seconds")
    return metrics.to_csv(), (folder / "clients.csv").read_text()


@pytest.fixture
def stateful(tiny):
    changes = {"attack": "oblivion", "aggregator": "foolsgold", "server_optimizer": "adam"}
    return tiny(**changes, server_lr=0.01, pretrain_rounds=3, rounds=7, eval_every=2)


@pytest.mark.parametrize(
    "defense",
    ["none", pytest.param("flip(budget=0.01, epochs=2, cache=12)", marks=pytest.mark.slow)],
)
def test_more_rounds_continue_a_run_exactly(stateful, tmp_path, defense):
    stateful = dataclasses.replace(stateful, defense=defense)
    whole, trained = run(stateful, out=tmp_path / "whole"), []
    run(dataclasses.replace(stateful, rounds=3), out=tmp_path / "parts")
    resumed = run(stateful, out=tmp_path / "parts", callback=lambda m: trained.append(m["round"]))
    assert trained == [4, 5, 6, 7] and resumed.summary["resumed_from"] == 3
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    np.testing.assert_equal(archive.flatten(resumed.state), archive.flatten(whole.state))

    before = content(tmp_path / "parts")
    again = run(stateful, out=tmp_path / "parts", callback=trained.append)
    assert len(trained) == 4 and content(tmp_path / "parts") == before
    assert again.summary == resumed.summary
    times = {"columns": "seconds"}
    pd.testing.assert_frame_equal(again.metrics.drop(**times), whole.metrics.drop(**times))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_a_round_saves_that_round(stateful, tmp_path, monkeypatch, number, error):
    steps, handler = fljax.Simulation.steps, signal.getsignal(number)

    def signalled(self, state, most, **options):
        third = state.round == 2
        result = steps(self, state, most, **options)
        if third:
            os.kill(os.getpid(), number)
        return result

    monkeypatch.setattr(save_timer, "_LEAST_SECONDS", 1000)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(fljax.Simulation, "steps", signalled)
        run(stateful, out=tmp_path / "a")
    assert signal.getsignal(number) == handler
    stopped = fljax.load(tmp_path / "a")
    assert (stopped.summary["status"], stopped.summary["accuracy"]) == ("interrupted", None)
    assert run(stateful, out=tmp_path / "a").summary["resumed_from"] == 3
    run(stateful, out=tmp_path / "b")
    assert rows(tmp_path / "a") == rows(tmp_path / "b")


def test_pretraining_resumes_too(stateful, tmp_path, monkeypatch):
    pretraining, starts = fljax.Simulation.pretraining, []

    def stopped_once(self, start):
        starts.append(start and start.round)
        for latest in pretraining(self, start):
            if latest.round == 2 and not start:
                os.kill(os.getpid(), signal.SIGINT)
            yield latest

    expected = run(stateful)
    monkeypatch.setattr(save_timer, "_LEAST_SECONDS", 1000)
    monkeypatch.setattr(fljax.Simulation, "pretraining", stopped_once)
    with pytest.raises(KeyboardInterrupt):
        run(stateful, out=tmp_path)
    np.testing.assert_array_equal(flat(run(stateful, out=tmp_path).params), flat(expected.params))
    assert starts == [None, 2] and not list(tmp_path.glob("pretrained*"))


def test_a_damaged_checkpoint_is_named_and_nothing_is_lost(stateful, tmp_path):
    run(dataclasses.replace(stateful, rounds=2), out=tmp_path / "a")
    run(dataclasses.replace(stateful, rounds=2, seed=1), out=tmp_path / "other")
    file = tmp_path / "a/checkpoint.npz"
    good, middle = file.read_bytes(), file.stat().st_size // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    for damaged, cause in [
        (b"", "damaged"),
        (good[:middle], "damaged"),
        (flipped, "damaged"),
        ((tmp_path / "other/checkpoint.npz").read_bytes(), "seed is 1 there"),
    ]:
        file.write_bytes(damaged)
        before = content(tmp_path / "a")
        with pytest.raises(ValueError, match=cause):
            run(stateful, out=tmp_path / "a")
        assert content(tmp_path / "a") == before
    np.savez(file, format=3)
    with pytest.raises(ValueError, match=r"format 3\. Upgrade fljax"):
        run(stateful, out=tmp_path / "a")
    file.unlink()
    assert run(stateful, out=tmp_path / "a").summary["rounds"] == 7


def test_every_kind_of_leaf_is_restored(tmp_path):
    tree = {
        "key": jax.random.key(3),
        "half": jnp.full(3, 1.5, jnp.bfloat16),
        "flag": (jnp.ones(0, bool),),
    }
    with (tmp_path / "a.npz").open("wb") as stream:
        archive.write(stream, archive.flatten(tree))
    restored = archive.restore(jax.eval_shape(lambda: tree), archive.read(tmp_path / "a.npz"))
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), tree, restored)
    )


def test_a_loaded_run_has_its_tables_and_its_model(tiny, digits, tmp_path):
    result = run(tiny(attack="dba"), out=tmp_path)
    loaded = fljax.load(tmp_path)
    assert loaded.summary == result.summary and loaded.settings == result.settings
    pd.testing.assert_frame_equal(loaded.metrics, result.metrics, check_dtype=False)
    expected = plain.logits(jax.device_get(result.params), digits[2] / 255)
    np.testing.assert_allclose(loaded.predict(digits[2][..., 0]), expected, atol=1e-5)
    with pytest.raises(ValueError, match="which flags cannot spell"):
        _ = loaded.simulation
    state = fljax.load(tmp_path, data=digits).state
    np.testing.assert_equal(archive.flatten(state), archive.flatten(result.state))


def test_init_from_starts_with_an_earlier_model(tiny, tmp_path):
    first = run(tiny(), out=tmp_path / "first")
    for origin in (tmp_path / "first", first):
        state = fljax.Simulation(tiny(init_from=origin, seed=5), devices=2).init()
        np.testing.assert_array_equal(flat(state.params), flat(first.params))
    second = tiny(init_from=str(tmp_path / "first"), attack="dba")
    assert run(second, out=tmp_path / "second").summary["base_rate"] < 0.3
    run(tiny(rounds=4), out=tmp_path / "first")
    with pytest.raises(ValueError, match="init_from is content"):
        run(second, out=tmp_path / "second")
    with pytest.raises(ValueError, match="is not mlp"):
        run(dataclasses.replace(second, model="mlp"))
    with pytest.raises(ValueError, match="or the folder of a run"):
        run(tiny(init_from=tmp_path))


@pytest.mark.slow
def test_compiled_programs_are_kept_only_in_a_private_folder(tmp_path):
    def cache_folder():
        program = "import fljax, jax; fljax.keep_compiled_programs()\n"
        program += "print(jax.config.values['jax_compilation_cache_dir'])"
        environment = os.environ | {"FLJAX_CACHE": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    folder = Path(cache_folder().strip())
    assert folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert cache_folder() == "None\n"


SAVES_EVERY_ROUND = """
import sys, time
from fljax.cli.main import main
from fljax.study import save_timer
from fljax.study import progress
save_timer._LEAST_SECONDS, save_timer._SHARE_OF_TIME = 0, 1
progress.Progress.advance = lambda *_: print(flush=True) or time.sleep(0.01)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_run_that_is_killed_20_times_gives_the_same_rows(tmp_path):
    flags = ["--aggregator=afa", "--attack=oblivion"]
    common = ["--model=logistic", "--pretrain_rounds=4", "--rounds=70"]
    command = [sys.executable, "-c", SAVES_EVERY_ROUND, "run", *common, *flags, "--devices=2"]
    rng, folder, in_a_write = random.Random(0), tmp_path / "killed", 0
    subprocess.run([*command, f"--out={tmp_path / 'whole'}"], check=True, capture_output=True)
    for number in range(20):
        with subprocess.Popen([*command, f"--out={folder}"], stdout=subprocess.PIPE) as process:
            for _ in range(rng.randint(1, 3)):
                process.stdout.readline()
            started = time.time()
            time.sleep(0 if number % 2 else rng.uniform(0, 0.05))
            while number % 2 and process.poll() is None and not drafts(folder, started):
                time.sleep(0)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_a_write += bool(drafts(folder, started))
    subprocess.run([*command, f"--out={folder}"], check=True, capture_output=True)
    assert in_a_write >= 3 and fljax.load(folder).summary["resumed_from"] >= 10
    assert rows(folder) == rows(tmp_path / "whole")


def drafts(folder, since):
    try:
        return [file for file in folder.glob(".*.npz.draft") if file.stat().st_mtime >= since]
    except FileNotFoundError:
        return []


@pytest.mark.slow
def test_the_command_saves_and_exits_on_sigterm(tmp_path):
    flags = ["--model=logistic", "--rounds=100000", f"--out={tmp_path}"]
    command = [sys.executable, "-m", "fljax", "run", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not process.stderr.readline().startswith("Round"):
            assert process.poll() is None
        process.terminate()
        assert "The same command goes on" in process.stderr.read()
    stopped = fljax.load(tmp_path)
    assert process.returncode == 143 and stopped.summary["status"] == "interrupted"
    assert stopped.state.round == len(stopped.metrics) > 0
