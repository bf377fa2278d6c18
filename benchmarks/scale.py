"""How a round's time and memory depend on the clients of a round and on the population."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
from absl import app, flags

import fljax

MODEL = flags.DEFINE_string("model", "cnn", "As in fljax run.")
AGGREGATOR = flags.DEFINE_string("aggregator", "fedavg", "As in fljax run.")
SAMPLES = flags.DEFINE_integer("samples", 8, "Of each client; they are one batch.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 200, "Of the run whose memory is watched.", lower_bound=4)

_SIZES = [(10_000, 125), (10_000, 500), (10_000, 2000), (2000, 1000), (50_000, 1000)]


def _run(clients: int, per_round: int, rounds: int, **options: Any) -> None:
    digits = fljax.data.load("mnist_5k")
    rows = np.arange(clients * SAMPLES.value + 100) % len(digits.train.labels)  # And a root set.
    experiment = fljax.Experiment(
        data=(*digits.train.take(rows), *digits.test),
        model=MODEL.value,
        aggregator=AGGREGATOR.value,
        partition="iid",
        clients=clients,
        clients_per_round=per_round,
        batch_size=SAMPLES.value,
        rounds=rounds,
    )
    seconds = statistics.median(
        fljax.run(experiment, progress=False, **options).metrics["seconds"][1:]
    )
    print(
        f"{per_round:>5,} of {clients:>6,} clients: {seconds:.3f} s a round, "
        f"{1000 * seconds / per_round:.3f} ms a client",
        flush=True,
    )


def main(_: Sequence[str]) -> None:
    used: list[int] = []
    _run(
        10_000,
        1000,
        ROUNDS.value,
        callback=lambda _: used.append(psutil.Process().memory_info().rss),
    )
    quarters = ", ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(used, 4))
    print(f"  The most memory in each quarter of its {ROUNDS.value} rounds: {quarters} MB")
    for clients, per_round in _SIZES:
        _run(clients, per_round, 6)


if __name__ == "__main__":
    app.run(main)
