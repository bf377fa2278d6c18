import contextlib
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pandas as pd
import pytest
from helpers import IDX_NAMES, idx_bytes, write_idx

from fljax.cli.catalog import FAMILIES
from fljax.cli.main import main

QUICK = ["--model=logistic", "--rounds=2", "--devices=2"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    printed = capsys.readouterr()
    assert stopped.value.code == 2 and not printed.out
    assert printed.err.startswith("fljax: ") and printed.err.count("\n") == 1
    assert not os.path.exists("runs")  # noqa: PTH110
    return printed.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--defence=lin", "Did you mean defense"),
        ("--client-lr=1", "Did you mean client_lr"),
        ("--rounds", "Missing value"),
        ("dba", "Unexpected argument 'dba'"),
        ("--flagfile=absent", "absent"),
        ("--preset=usual", "Unknown preset"),
        ("--out=", "--out is empty"),
        ("--rounds=0", "rounds must be a whole number from 1"),
        ("--rounds=2.5", "rounds must be a whole number"),
        ("--rounds=many", "not 'many'"),
        ("--rounds=99999999999", "rounds must be"),
        ("--client_lr=nan", "client_lr must be"),
        ("--client_lr=1e999", "client_lr must be"),
        ("--client_lr=0,05", "client_lr must be"),
        ("--server_lr=-1", "server_lr must be a number above 0"),
        ("--threshold=30", "threshold must be a number from 0 to 1"),
        ("--extra_thresholds=0.3,4", "extra_thresholds must be"),
        ("--weighting=size", "'uniform' or 'samples'"),
        ("--seed=-1", "seed must be"),
        ("--batch_size=1000000", "65,536"),
        ("--clients=5", "clients_per_round=10 is more than clients=5"),
        ("--clients=2000000", "1,000,000"),
        (
            "--clients=100 --partition=dirichlet(1e-9) --clients_per_round=11",
            "of 100 clients get data",
        ),
        ("--attackers=1.5", "a share below 1"),
        ("--attackers=21", "attackers=21 is more than clients=20"),
        ("--attackers=11", "puts 11 attackers in a round"),
        ("--attackers=0.001", "rounds to nobody"),
        ("--devices=0", "devices must be"),
        ("--devices=5", "JAX has 4"),
        ("--chunk_size=0", "chunk_size must be"),
        ("--attack=dab", "Unknown attack 'dab'"),
        ("--attack=", "Cannot read the attack"),
        ("--attack=dba(", "Cannot read the attack"),
        ("--attack=dba(target=1,target=2)", "Cannot read the attack"),
        ("--attack=dba(1,target=2)", "multiple values"),
        ("--attack=dba(targt=1)", "Did you mean target"),
        ("--attack=dba(target=10)", "use 0 to 9"),
        ("--attack=dba(target=-1)", "dba: target must be"),
        ("--attack=dba(target='2')", "dba: target must be"),
        ("--attack=dba(poison=20)", "poison must be a number from 0 to 1"),
        ("--attack=dba(row=25)", "Use a row up to 24 and a col up to 18"),
        ("--attack=absent.Attack", "No module named 'absent'"),
        ("--attack=json.loads", "is no attack"),
        ("--attack=dba --schedule=continuous(start=9)", "after the last of rounds=2"),
        ("--schedule=continuous(start=2,stop=1)", "before its start"),
        ("--defense=none(3)", "too many positional"),
        ("--defense=lin(epsilon=2)", "epsilon must be"),
        ("--aggregator=jax.numpy.sum", "must map updates (10, 7850) to (7850,)"),
        ("--partition=dirichlet(alpha=0)", "alpha must be a number above 0"),
        ("--model=cnnn", "Did you mean cnn"),
        ("--model=cnn(num_classes=3)", "The data have 10 classes"),
        ("--model=flax.linen.Dense", "missing a required argument: 'features'"),
        ("--client_optimizer=adam(lr=1)", "no argument 'lr'"),
        ("--client_optimizer=adam(learning_rate=1)", "client_lr or server_lr"),
        ("--server_optimizer=adam(b1=high)", "adam(b1='high') fails"),
        ("--data=absent", "'absent' is not a file, a folder or a name"),
        ("--data=", "is not a file, a folder or a name"),
        ("--data=.", "holds no IDX files"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause(capsys, flags, cause):
    assert cause in refusal(capsys, "run", *QUICK, *flags.split())


@pytest.mark.parametrize(
    ("index", "damage", "cause"),
    [
        (0, lambda b: b[:-1], "is shorter than the shape (600, 28, 28)"),
        (0, lambda b: b + b"\0", "is longer"),
        (0, lambda b: b"", "Cannot read"),
        (0, lambda b: b[:9], "Cannot read"),
        (0, lambda b: b"<html>404</html>", "does not start with an IDX header"),
        (0, lambda b: b[:4] + struct.pack(">I", 2**31) + b[8:], "above the limit"),
        (0, lambda b: idx_bytes([1, 2]), "holds no training images"),
        (1, lambda b: idx_bytes([1, 2]), "600 inputs but 2 labels"),
        (2, lambda b: idx_bytes([[[7] * 20] * 20] * 125), "must be the same"),
        (3, None, "no IDX file of test labels"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(capsys, tmp_path, digits, index, damage, cause):
    file = write_idx(tmp_path / "digits", digits) / IDX_NAMES[index]
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    message = refusal(capsys, "run", "--data=digits")
    assert cause in message and "digits" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "no default model for inputs of shape (8, 8, 1)"),
        ("--model=cnn", "at least 16×16"),
        ("--model=logistic --attack=dba", "does not fit in 8×8 images"),
    ],
)
def test_a_bad_shape_is_refused_with_its_cause(capsys, tmp_path, digits, flags, cause):
    write_idx(tmp_path, [a[:, 10:18, 10:18] if a.ndim > 1 else a for a in digits])
    assert cause in refusal(capsys, "run", "--data=.", *flags.split())


def test_a_bad_command_or_folder_is_refused(capsys, tmp_path):
    (tmp_path / "file").write_bytes(b"\xff\xfe\0")
    assert "Did you mean run" in refusal(capsys, "rum")
    assert "takes no arguments" in refusal(capsys, "list", "attacks")
    assert "Cannot write" in refusal(capsys, "run", *QUICK, "--out=file/run")
    assert "Cannot read the flags" in refusal(capsys, "run", "--flagfile=file")


@pytest.mark.slow
def test_config_flags_repeats_the_run_with_a_users_own_class(tmp_path, capsys):
    (tmp_path / "my_ideas.py").write_text(
        "from fljax import attacks\n"
        "class Flip(attacks.Attack):\n"
        "    strength: float = 1.0\n"
        "    def craft(self, key, state, view):\n"
        "        return -self.strength * view.updates, state\n"
    )
    flags = ["--attack=my_ideas.Flip(strength=3)", "--attackers=0.2", "--extra_thresholds=0.3"]
    main(["run", "--preset=standard", "--pretrain_rounds=1", *QUICK, *flags])
    (first,) = (tmp_path / "runs").iterdir()
    assert re.search(r"accuracy \d+\.\d\d %", capsys.readouterr().out)
    config = (first / "config.flags").read_text().splitlines()
    assert {"--attack=my_ideas.Flip(strength=3.0)", "--clients=100", "--rounds=2"} <= set(config)

    main(["run", f"--flagfile={first}/config.flags", "--out=again", "--devices=2"])
    assert (tmp_path / "again/config.flags").read_text().splitlines() == config
    assert (tmp_path / "again/clients.csv").read_text() == (first / "clients.csv").read_text()


def test_list_and_help_name_everything(capsys):
    main(["list"])
    listed = capsys.readouterr().out
    assert all(f"  {name} " in listed for family in FAMILIES for name in family.named)
    main(["run", "--help"])
    assert "--clients_per_round" in capsys.readouterr().out


@pytest.mark.slow
def test_divergence_is_a_result(tmp_path, capsys):
    main(["run", "--rounds=5", "--client_lr=1000", "--devices=2", "--out=a"])
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert summary["status"] == "diverged" and summary["accuracy"] is None
    assert f"Diverged in round {summary['diverged_at']}" in capsys.readouterr().out
    assert len(pd.read_csv(tmp_path / "a/metrics.csv")) == summary["diverged_at"]


@pytest.mark.slow
def test_progress_is_plain_lines_in_a_log(capsys):
    main(["run", *QUICK, "--attack=dba"])
    log = capsys.readouterr().err
    assert "\r" not in log
    assert re.search(r"^Round 2/2, accuracy [\d.]+ %, attack success [\d.]+ %$", log, re.MULTILINE)


@pytest.mark.slow
def test_progress_is_a_live_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, "-m", "fljax", "run", *QUICK, "--attack=dba", "--rounds=40"]
    with subprocess.Popen(command, stderr=terminal, stdout=subprocess.DEVNULL) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(screen, 4096):
                shown += chunk
    assert process.returncode == 0
    assert re.search(
        r"\rRound \|.*\| \d+/40, .*attack success [\d.]+ %, \d\d:\d\d left", shown.decode()
    )
