"""Reading data, writing reports, and the command's first answers."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import fljax
from benchmarks import generate
from benchmarks.everything import doors
from benchmarks.everything.sizes import Size
from benchmarks.machine import seconds


def readers(size: Size, folder: Path) -> None:
    doors.show("Reader", *doors.HEAD, "MB", "MB/s")
    for kind in doors.chosen(list(generate.KINDS)):
        with tempfile.TemporaryDirectory(dir=folder) as name:
            place = Path(name)
            generate.KINDS[kind][0](path := place / kind, size.rows)
            megabytes = (
                sum(file.stat().st_size for file in place.rglob("*") if file.is_file()) / 1e6
            )
            with mock.patch.dict(os.environ, FLJAX_CACHE=str(place / "library")):
                library = [seconds(functools.partial(fljax.data.load, path)) for _ in range(2)]
            command = [doors.command(place, "data", path) for _ in range(2)]
            doors.show(kind, *library, *command, megabytes, megabytes / library[0])


def reports(size: Size, folder: Path) -> None:
    doors.show("Report", *doors.HEAD)
    out, names = folder / f"sweep-{size.runs}", ["fedavg", "median", "krum"]
    experiment = fljax.Experiment(model="logistic", attack="dba(epochs=1)", rounds=size.batch_size)
    fljax.sweep(experiment, aggregator=names, seeds=size.runs // 3, out=out, progress=False)
    for name, path in (("a run", next((out / "runs").iterdir())), (f"{size.runs} runs", out)):
        library = [seconds(functools.partial(fljax.report, path)) for _ in range(2)]
        doors.show(name, *library, *(doors.command(folder, "report", path) for _ in range(2)))


def start(folder: Path) -> None:
    doors.show("Start", "cold", "warm")
    mistake = functools.partial(
        subprocess.run, [sys.executable, "-m", "fljax", "run", "--rouns=1"], capture_output=True
    )
    doors.show("fljax --help", *(doors.command(folder, "--help") for _ in range(2)))
    doors.show("a mistyped flag", *(seconds(mistake) for _ in range(2)))
    for defense, attack in (("none", "none"), ("all_targets", "dba")):
        place, flags = folder / defense, [f"--attack={attack}", f"--defense={defense}"]
        outs = [f"--out={place / name}" for name in "ab"]
        times = [doors.command(place, "run", "--rounds=1", *flags, out) for out in outs]
        doors.show(f"one round, defence {defense}", *times)
