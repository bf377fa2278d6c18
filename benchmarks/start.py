"""How long `fljax run` takes as a whole, with a cold cache and with a warm one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from absl import app

from benchmarks import common

_CASES = ("--rounds=1", "--rounds=1 --attack=dba --defense=all_targets", "--rounds=30")
_ONE_RULE = "--rounds=1 --aggregator=median"
_ANOTHER = "--rounds=1 --aggregator=multi_krum --attack=min_max --attackers=2"


def _seconds(case: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fljax", "run", f"--out={out}", *case.split()]
        environment, started = os.environ | {"FLJAX_CACHE": cache}, time.perf_counter()
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return time.perf_counter() - started


def main(_: Sequence[str]) -> None:
    print("| Flags | Cold | Warm |\n|---|---|---|")
    for case in _CASES:
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (_seconds(case, cache) for _ in range(1 + common.REPEATS.value))
        print(f"| `{case}` | {cold:.1f} s | {statistics.median(warm):.1f} s |", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        first, second = (_seconds(case, cache) for case in (_ONE_RULE, _ANOTHER))
    print(f"`{_ONE_RULE}`: {first:.1f} s cold. Then `{_ANOTHER}`: {second:.1f} s.")


if __name__ == "__main__":
    app.run(main)
