"""Whole FLIP visits at the full budget, beside PyTorch's inverter alone on the same image-steps."""

import dataclasses
import resource
from collections.abc import Sequence

from absl import app, flags

import fljax
from benchmarks import common, visits

DATA = flags.DEFINE_string("data", "fashion_mnist", "Fashion-MNIST, by name or as a folder.")
VISITS = flags.DEFINE_integer("visits", 10, "Clients, each of which visits twice.", lower_bound=1)
SHARE = flags.DEFINE_float("peer_share", 1.0, "Of the steps that PyTorch runs; its time is scaled.")


def default_visit(trained: fljax.Result, clients: int) -> float:
    """The seconds of a visit of the default `flip`, on the same clients."""
    same = visits.counting(trained, clients, 1.0).experiment
    simulation = fljax.Simulation(
        dataclasses.replace(same, defense="flip(constants=fashion_mnist)")
    )
    return simulation.step(simulation.init())[1]["seconds"] / clients


def main(_: Sequence[str]) -> None:
    experiment, count = fljax.Experiment(data=DATA.value, clients=100, eval_every=30), VISITS.value
    trained = fljax.run(experiment, progress=False)
    with common.start_peer() as peer:
        timings = visits.time_rounds(peer, trained, count, SHARE.value)
        for kind, (work, ours, theirs) in zip(("First", "Second"), timings, strict=True):
            print(
                f"{kind} visits, {work // count:,} image-steps each: fljax {ours / count:.2f} s, "
                f"PyTorch {theirs / count:.2f} s, {theirs / ours:.2f}×",
                flush=True,
            )
        print(f"A visit of the default flip: {default_visit(trained, count):.2f} s")
        print(common.describe(peer, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


if __name__ == "__main__":
    app.run(main)
