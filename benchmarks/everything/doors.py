"""Times one piece of work through the library and through the command, cold and then warm."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd
from absl import flags

import fljax
from benchmarks.machine import seconds
from fljax.study.presets import Fields

_DOORS = ["library", "command"]
DOORS = flags.DEFINE_multi_enum("door", _DOORS, _DOORS, "Give it once for each.")
ONLY = flags.DEFINE_multi_string("only", None, "Only the features with these names.")
HEAD = ("library cold", "warm", "command cold", "warm")


class Timing(NamedTuple):
    whole: list[float | None]  # As in `HEAD`, in seconds. None was not asked for.
    round: float  # Without the first one, and without evaluation.


def chosen(names: Sequence[str]) -> Iterator[str]:
    return (name for name in names if not ONLY.value or name.partition("(")[0] in ONLY.value)


def show(name: str, *cells: Any) -> None:
    texts = ("" if x is None else f"{x:.2f}" if isinstance(x, float) else x for x in cells)
    print(f"  {name[:34]:34}", *(f"{text:>12}" for text in texts), flush=True)


def command(folder: Path, *arguments: Any) -> float:
    """The seconds of `fljax ARGUMENTS`, with its cache in this folder."""
    line = [sys.executable, "-m", "fljax", *map(str, arguments)]
    environment = os.environ | {"FLJAX_CACHE": str(folder / "cache")}
    return seconds(lambda: subprocess.run(line, env=environment, check=True, capture_output=True))


def run(fields: Fields) -> Timing:
    """A whole run. The command also starts Python, and writes its folder and its report."""
    whole: list[float | None] = [None] * len(HEAD)
    tables = []
    if "library" in DOORS.value:
        jax.clear_caches()
        experiment = fljax.Experiment(**fields)
        whole[:2] = (
            seconds(lambda: tables.append(fljax.run(experiment, progress=False).metrics))
            for _ in range(2)
        )
    if "command" in DOORS.value:
        given = [f"--{name}={value}" for name, value in fields.items()]
        with tempfile.TemporaryDirectory() as name:
            outs = [Path(name, str(number)) for number in range(2)]
            whole[2:] = (command(Path(name), "run", *given, f"--out={out}") for out in outs)
            tables += [pd.read_csv(out / "metrics.csv") for out in outs]
    return Timing(whole, pd.concat(table[1:] for table in tables)["seconds"].median())
