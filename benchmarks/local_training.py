"""A round through `fljax run` and `fljax.run`, beside PyTorch on the same clients."""

import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd
from absl import app, flags

import fljax
from benchmarks import common, rounds

DATA = flags.DEFINE_string("data", "mnist_5k", "As in fljax run.")
MODEL = flags.DEFINE_string("model", "cnn", "A built-in one, or benchmarks.own_model.Net.")
PARTITION = flags.DEFINE_string("partition", fljax.Experiment.partition, "As in fljax run.")
PER_ROUND = flags.DEFINE_integer("clients_per_round", 10, "As in fljax run.")
EVAL_EVERY = flags.DEFINE_integer("eval_every", 1, "As in fljax run.")
CLIENTS = flags.DEFINE_integer("clients", fljax.Experiment.clients, "As in fljax run.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", fljax.Experiment.batch_size, "As in fljax run.")
ROUNDS = flags.DEFINE_integer(
    "rounds", fljax.Experiment.rounds, "The first is warm-up.", lower_bound=2
)


def main(_: Sequence[str]) -> None:
    given = (DATA, MODEL, PARTITION, CLIENTS, PER_ROUND, BATCH_SIZE, ROUNDS, EVAL_EVERY)
    settings: dict[str, Any] = {flag.name: flag.value for flag in given}
    settings["normalize"] = False  # As the peer reads the data.
    experiment = fljax.Experiment(**settings)
    command = [sys.executable, "-m", "fljax", "run", *(f"--{k}={v}" for k, v in settings.items())]
    seconds, overheads = defaultdict(list), []
    with common.start_peer() as peer:
        rounds.check_same_work(peer, experiment)
        for repeat in range(common.REPEATS.value):
            out, started = peer.folder / str(repeat), time.perf_counter()
            subprocess.run([*command, f"--out={out}"], check=True, capture_output=True)
            metrics, clients = (pd.read_csv(out / f"{name}.csv") for name in ("metrics", "clients"))
            overheads.append(time.perf_counter() - started - metrics["seconds"].sum())
            seconds["fljax run"].append(metrics["seconds"][1:].mean())
            library = fljax.run(experiment, progress=False)
            seconds["fljax.run"].append(library.metrics["seconds"][1:].mean())
            drawn = clients.groupby("round")["client"].agg(list).tolist()[1:]
            for layout in common.LAYOUTS:
                answer = peer.ask("train", layout=layout, rounds=drawn, batch_size=BATCH_SIZE.value)
                seconds[f"PyTorch, {layout}"].append(answer["seconds"] / len(drawn))

        medians = {name: statistics.median(values) for name, values in seconds.items()}
        best = min(value for name, value in medians.items() if name.startswith("PyTorch"))
        print(f"Local training: {' '.join(command[4:])}")
        for name, value in medians.items():
            print(f"  {name:<24}{1000 * value:7.1f} ms a round {best / value:6.2f}×")
        print(
            f"  Start-up, compilation, evaluation and report: {statistics.median(overheads):.1f} s"
        )
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
        print(common.describe(peer, peak))


if __name__ == "__main__":
    app.run(main)
