"""What a defended round costs in the standard setting, beside an undefended one and FLIP's."""

from collections.abc import Sequence

import numpy as np
from absl import app, flags

import fljax
from benchmarks import machine
from fljax.study.presets import PRESETS, Fields

DATA = flags.DEFINE_string("data", "mnist", "MNIST, by name or as a folder.")
SEEDS = flags.DEFINE_integer("seeds", 3, "From 0. The attackers' sizes differ.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 8, "For each seed. FLIP gets one, once.", lower_bound=1)


def mean_seconds(seed: int, defenses: Sequence[str], rounds: int) -> np.ndarray:
    """Of a round with each defence. They take turns, on the same clients."""
    fields: Fields = {"data": DATA.value, "seed": seed, "eval_every": 10**6}
    fields = PRESETS["standard"] | fields
    simulations = [fljax.Simulation(fljax.Experiment(**fields, defense=d)) for d in defenses]
    weights = simulations[0].init().weights
    states = [simulation.start(weights) for simulation in simulations]
    totals = np.zeros(len(defenses))
    for _ in range(rounds):
        for number, simulation in enumerate(simulations):
            states[number], metrics = simulation.step(states[number])
            totals[number] += metrics["seconds"]
    return totals / rounds


def main(_: Sequence[str]) -> None:
    fljax.keep_compiled_programs()
    for seed in range(SEEDS.value):
        plain, ours = mean_seconds(seed, ["none", "all_targets"], ROUNDS.value)
        print(f"Seed {seed}: none {plain:.3f} s, all_targets {ours:.3f} s, {ours / plain:.2f}×")
    ours, flip = mean_seconds(0, ["all_targets", "flip(goals=pairs)"], 1)
    print(f"Round 1: flip {flip:.1f} s, all_targets {ours:.3f} s, {ours / flip:.1%}")
    print(machine.describe())


if __name__ == "__main__":
    app.run(main)
